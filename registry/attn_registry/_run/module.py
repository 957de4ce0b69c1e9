"""The bound layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._data.errors import AttentionError
from .._data.measurements import SizesLike
from .._data.selection import Selection
from .._data.spec import Spec, require_spec, whole
from .._machine.resolve import PlatformLike
from .._registry.registry import Registry
from .._select.parsing import OptionsLike, RequestLike
from .._select.request import capture_request
from .._select.scope import registry_in_force
from .._select.select import announced
from .._select.walk import Decision
from ..toolkit import Call
from .binder import binder_for
from .binding import Binding
from .call import attend
from .checks import check_ranks
from .dtypes import QUERY_DTYPES, TORCH_DTYPES
from .graph_plan import Bounds, GraphPlan
from .plan import Plan
from .sequences import Ints, Table, read_sequences
from .shortcuts import signature
from .trial import warm_up

DeviceLike = torch.device | str | int


class Bindable(nn.Module):
    """What `bind` looks for."""

    def _bind(self, device: torch.device) -> None:
        raise NotImplementedError


class Attention(Bindable):
    """One attention layer. It has no parameters, and takes the options of `select`.

    It captures its request when built. It selects at once if given `device`, else at `bind` or its first
    call, and again only for another device or dtype. With `verify`, a backend is chosen only once one small
    call through it has matched the reference. `typical` says which measurements apply.
    """

    def __init__(
        self,
        spec: Spec,
        backend: RequestLike = None,
        device: DeviceLike | None = None,
        *,
        component: str | None = None,
        role: str = "self",
        allowed: Iterable[str] | None = None,
        default: RequestLike = None,
        backend_options: OptionsLike = None,
        registry: Registry | None = None,
        verify: bool | None = None,
        typical: SizesLike = None,
    ) -> None:
        super().__init__()
        registry = registry_in_force(registry)
        catalog = registry._catalog()
        request = capture_request(catalog, backend, component, role, allowed, default, backend_options, verify, typical)
        self._binder = binder_for(registry, require_spec(spec), request)
        self._device: torch.device | None = None
        self._dtype = TORCH_DTYPES[spec.dtype]
        if device is not None:
            bind(self, device)

    @property
    def spec(self) -> Spec:
        """As it was given. `selection.spec` has the dtype that the layer runs in now."""
        return self._binder.spec

    @property
    def selection(self) -> Selection | None:
        """The choice for the layer's present device and dtype, or None while it has no device."""
        return None if self._device is None else self._binding().selection

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: Plan | None = None,
        *,
        mask: Tensor | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        return_lse: bool = False,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        out: Tensor | None = None,
    ) -> Any:
        """The output, or `(out, lse)`. `mask`, `sinks`, `alibi_slopes` and `return_lse` must be in the needs."""
        binder = self._binder
        if (
            plan is None
            and mask is sinks is alibi_slopes is out is None
            and k_scale == v_scale == 1.0
            and not (return_lse or (self.training and binder.spec.dropout))
            and (key := signature(q, k, v)) is not None
            and (known := binder.shortcuts.get(key)) is not None
            and known.dtype is self._dtype
            and known.device == self._device
        ):
            return known.run(q, k, v)

        check_ranks(binder.spec.form, q, k, v)
        if plan is not None and not isinstance(plan, Plan):
            raise AttentionError(
                f"plan must come from attn.plan(...), not be a {type(plan).__name__}. A mask is mask=."
            )
        dropout = binder.spec.dropout if self.training else 0.0
        call = Call(q, k, v, mask, sinks, alibi_slopes, return_lse, dropout, k_scale, v_scale, out)
        result = attend(binder, call, plan)
        if not torch.compiler.is_compiling():
            self._move(q.device, call.q.dtype)
        return result

    def plan(
        self,
        *,
        cu_seqlens_q: Ints | None = None,
        cu_seqlens_k: Ints | None = None,
        page_table: Table | None = None,
        kv_lens: Ints | None = None,
        num_pages: int | None = None,
        delimiters: Table | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Plan:
        """Check and prepare one step, for every layer of this spec.

        From lists or CPU tensors, nothing is read back from the device. `num_pages` checks the page ids now;
        the call checks them against its cache in any case. `delimiters` is for the need 'multi_item'.
        """
        sequences = read_sequences(
            self.spec,
            delimiters,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            page_table=page_table,
            kv_lens=kv_lens,
        )
        plan = Plan(self._binder, sequences, metadata, self._checked_pages(num_pages))
        plan._start(self._binding_if_placed())
        return plan

    def graph_plan(
        self,
        batch_size: int,
        max_kv_len: int,
        max_tokens: int | None = None,
        *,
        num_pages: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> GraphPlan:
        """A plan with fixed buffers, for a CUDA graph. `max_tokens` is the number of rows that q will have."""
        form, batch_size = self.spec.form, whole("batch_size", batch_size)
        if form == "dense":
            raise AttentionError("The dense form needs no graph plan. Capture the call as it is.")
        if form == "decode" and max_tokens not in (None, batch_size):
            raise AttentionError(
                f"max_tokens is {max_tokens}, but decode has one query for each request. Leave it out."
            )
        if form != "decode" and max_tokens is None:
            raise AttentionError(f"A graph plan for the {form} form needs max_tokens: the number of rows of q.")
        tokens = batch_size if max_tokens is None else whole("max_tokens", max_tokens)
        bounds = Bounds(batch_size, whole("max_kv_len", max_kv_len), tokens)
        plan = GraphPlan(self._binder, bounds, metadata, self._checked_pages(num_pages))
        plan._start(self._binding_if_placed())
        return plan

    def warmup(self) -> None:
        """Run the kernels once on a small input, so that they compile and allocate now and not on a request."""
        for route in self._binding().routes:
            warm_up(route)

    def extra_repr(self) -> str:
        binding = self._binder.bound(self._device, self._dtype)
        return f"{self.spec}; {binding.selection.pin if binding else 'not bound yet'}"

    def _bind(self, device: torch.device) -> None:
        if device.type != "meta":
            self._binder.bind(device, self._dtype)
        self._move(device, self._dtype)

    def _binding(self) -> Binding:
        if self._device is None:
            raise AttentionError("The layer has no device yet. Build it with device=, or call bind(model, device).")
        return self._binder.bind(self._device, self._dtype)

    def _decision(self, platform: PlatformLike = None) -> Decision:
        if platform is None and self._device is not None:
            return self._binding().decision
        binder = self._binder
        return announced(binder.registry._catalog(), self.spec.replace(dtype=self._dtype), platform, binder.request)

    def _checked_pages(self, num_pages: int | None) -> int | None:
        if num_pages is not None and not self.spec.paged:
            raise AttentionError(f"num_pages has no meaning in the {self.spec.form} form, which has no cache.")
        return None if num_pages is None else whole("num_pages", num_pages, least=0)

    def _binding_if_placed(self) -> Binding | None:
        return None if self._device is None else self._binding()

    def _move(self, device: torch.device | None, dtype: torch.dtype) -> None:
        if device != self._device or dtype != self._dtype:
            self._device, self._dtype = None if device is None or device.type == "meta" else device, dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # With no tensors of its own, the layer learns of .to() and .half() from an empty one.
        before = torch.empty(0, dtype=self._dtype, device=self._device or "cpu")
        after = fn(before)
        device = self._device if after.device == before.device else after.device
        self._move(device, after.dtype if after.dtype in QUERY_DTYPES else self._dtype)
        return self


def bind(model: nn.Module, device: DeviceLike) -> None:
    """Select now, for every `Attention` inside `model`, so that failures come at start-up."""
    if not isinstance(model, nn.Module):
        raise AttentionError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    place = _device(device)
    for layer in model.modules():
        if isinstance(layer, Bindable):
            layer._bind(place)


def _device(device: DeviceLike) -> torch.device:
    """The device as its tensors will name it."""
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise AttentionError(f"device must be as in 'cpu', 'cuda:1' or 'mps', not {device!r}.") from error
    if place.type in ("cpu", "meta"):
        return torch.device(place.type)
    if place.index is not None:
        return place
    return torch.device(place.type, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
