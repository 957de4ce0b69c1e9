"""The bound layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._batch.integers import Ints, SpansLike, Table, TreeLike
from .._batch.sequences import read_sequences
from .._data.errors import AttentionError
from .._data.measurements import SizesLike
from .._data.selection import Selection
from .._data.spec import Spec, require_spec
from .._data.text import shown
from .._data.values import whole
from .._machine.resolve import PlatformLike
from .._registry.registry import Registry
from .._select.parsing import OptionsLike, RequestLike
from .._select.request import capture_request
from .._select.scope import registry_in_force
from .._select.select import announced
from .._select.walk import Decision
from ..toolkit import Call
from ..toolkit._dtypes import QUERY_DTYPES, TORCH_DTYPES
from .binding.backends import BoundLayer
from .binding.layer import shared_layer
from .binding.startup import warm_up
from .calling.attend import attend, attend_cached
from .planning.graph_plan import Bounds, GraphPlan
from .planning.plan import Plan

DeviceLike = torch.device | str | int


class Bindable(nn.Module):
    """What `bind` looks for."""

    def _bind(self, device: torch.device) -> None:
        raise NotImplementedError


class Attention(Bindable):
    """One attention layer: an `nn.Module` without parameters or `state_dict` entries.

    It captures the settings in force when it is built. It selects at once if given `device`, else at `bind` or its
    first call, and again only for another device or dtype.

    Args:
        spec: What the layer needs.
        backend: This layer's own request: a name, or a chain such as "triton/auto". It beats every other setting.
        device: Where it will run.
        component: The part of the model that it is in; by default, that of the `component` block around it.
        role: "self" or "cross".
        allowed: The only backends that the model can use.
        default: The model's suggestion, which any request of the user's beats.
        backend_options: Options by backend name, which that backend checks.
        registry: A private registry to choose from.
        verify: Choose a backend only once one small call through it has matched the reference.
        typical: The layer's usual sizes, which say which measurements apply.

    Raises:
        NoBackendError: `device` is given, and no backend that the request accepts can serve the spec there.
        AttentionError: An argument is invalid, or names an unknown backend.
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
        self._layer = shared_layer(registry, require_spec(spec), request)
        self._device: torch.device | None = None
        self._dtype = TORCH_DTYPES[spec.dtype]
        if device is not None:
            bind(self, device)

    @property
    def spec(self) -> Spec:
        """The spec as it was given. `selection.spec` has the dtype that the layer runs in now."""
        return self._layer.spec

    @property
    def selection(self) -> Selection | None:
        """The choice for the layer's present device and dtype, or None while it has no device."""
        return None if self._device is None else self._bound().selection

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
        key_indices: Tensor | None = None,
        k_scale: float | Tensor = 1.0,
        v_scale: float | Tensor = 1.0,
        out: Tensor | None = None,
    ) -> Any:
        """Attend. `mask`, `sinks`, `alibi_slopes`, `return_lse` and `key_indices` must be among the spec's needs.

        Args:
            q: Queries: (B, Lq, H, D) on the dense form, and otherwise (T, H, D).
            k: Keys: (B, Lk, Hkv, D) if dense, (Tk, Hkv, D) if varlen, or the cache, (pages, page_size, Hkv, D).
            v: Values, like `k` but with the V head size. In a latent layer, the view of `k`.
            plan: From `plan` or `graph_plan`. The dense form needs one only for spans or metadata.
            mask: Boolean (True attends) or additive, broadcastable to (B, H, Lq, Lk). Dense only.
            sinks: (H,) logits that join the softmax's denominator.
            alibi_slopes: (H,) slopes of the ALiBi bias.
            return_lse: Also return the log-sum-exp of the scores.
            key_indices: With the need "selected_keys": (T, n), or (B, Lq, n) if dense. The positions in its request
                that each query may see, in any order, without repeats, and padded with -1.
            k_scale: For an fp8 cache: a stored key times this is the real one. With the need "tensor_scales", it
                may be a tensor of one value or (Hkv,).
            v_scale: The same for the values. In a latent layer, the default stands for `k_scale`.
            out: A buffer for the output.

        Returns:
            The output, with q's shape and the V head size; or `(out, lse)`, with a float32 LSE in natural log that
            lacks the last axis.

        Raises:
            NoBackendError: This call binds the layer, and no backend can serve it.
            AttentionError: An argument does not fit the spec or the plan, or needs gradients that the backend lacks.
        """
        layer = self._layer
        dropout = layer.spec.dropout if self.training else 0.0
        # Only the checks turn a scale of another type into the float that kernels are promised.
        plain = out is None and type(k_scale) is type(v_scale) is float and not is_compiling()
        if plain and (plan is None or (type(plan) is Plan and plan._layer is layer)):
            tensors = (mask, sinks, alibi_slopes, key_indices, None, None)
            result = attend_cached(layer, q, k, v, tensors, (return_lse, dropout, k_scale, v_scale), ((), ()), plan)
            dtype = (result[0] if return_lse else result).dtype
        else:
            if plan is not None and not isinstance(plan, Plan):
                raise AttentionError(
                    f"plan must come from attn.plan(...), not be a {type(plan).__name__}. A mask is mask=."
                )
            scales: tuple[Any, Any] = (k_scale, v_scale)
            call = Call(q, k, v, mask, sinks, alibi_slopes, return_lse, dropout, *scales, out, key_indices=key_indices)
            result = attend(layer, call, plan)
            if is_compiling():
                return result
            dtype = call.q.dtype
        if dtype is not self._dtype or q.device != self._device:
            self._move(q.device, dtype)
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
        spans: SpansLike | None = None,
        tree: TreeLike | None = None,
        metadata: Mapping[str, Any] | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
    ) -> Plan:
        """Prepare one step, for every layer of this spec.

        Indices are lists, or int32 or int64 tensors. An ordinary plan copies and checks them on the host. With
        the two bounds it is a device plan: tensors are used where they lie, none is read back or checked by value,
        and they must not change until the step's calls have run.

        Args:
            cu_seqlens_q: (B + 1,) offsets of the queries. On the paged forms it defaults to one query each.
            cu_seqlens_k: (B + 1,) offsets of the keys, on the varlen form.
            page_table: (B, max_pages) page ids, on the paged forms. Rows that are lists may differ in length.
            kv_lens: (B,) keys of each request with the new tokens counted, on the paged forms.
            num_pages: The size of the cache, to check the page ids now. The call checks them in any case.
            delimiters: With the need "multi_item": each request's positions of the tokens that start an item.
            spans: With the need "spans": each request's half-open (start, end) ranges of key positions, which do not
                overlap. Tokens in one span see each other, whatever causality and the window say.
            tree: With the need "tree": for each request, each new token's parent among the new tokens, or -1; None
                is a plain chain. A token is attended as if its path were the request's only new tokens.
            metadata: Per-step facts that the backend declares.
            max_q_len: A bound on the queries of one sequence. It may be left out where each has one.
            max_kv_len: A bound on the keys of one sequence.

        Returns:
            The plan, to pass to each layer's call.

        Raises:
            AttentionError: The indices are malformed or beyond the backend's limits; or this is a device plan,
                and the backend needs lengths on the host that are on the device.
        """
        indices = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "page_table": page_table}
        options = {"delimiters": delimiters, "spans": spans, "tree": tree}
        sequences = read_sequences(self.spec, max_q_len, max_kv_len, **indices, kv_lens=kv_lens, **options)
        plan = Plan(self._layer, sequences, metadata, self._checked_pages(num_pages))
        plan._start(self._bound_if_placed())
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
        """Make a plan with fixed buffers, for a CUDA graph. Every request is empty until its first `update`.

        Args:
            batch_size: The most requests in a step.
            max_kv_len: The most keys in a request.
            max_tokens: The number of rows that q will always have. In decode it is `batch_size`.
            num_pages: The size of the cache, to check each update's page ids against.
            metadata: Per-step facts that the backend declares.

        Returns:
            The plan.

        Raises:
            AttentionError: The form is dense, a bound is missing or invalid, or the backend cannot be captured.
        """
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
        plan = GraphPlan(self._layer, bounds, metadata, self._checked_pages(num_pages))
        plan._start(self._bound_if_placed())
        return plan

    def warmup(self) -> None:
        """Run the kernels once on a small input, so that they compile and allocate now and not on a request.

        Raises:
            AttentionError: The layer has no device yet.
        """
        for backend in self._bound().backends:
            warm_up(backend)

    def extra_repr(self) -> str:
        bound = self._device and self._layer.bound.get((self._device, self._dtype))
        return f"{self.spec}; {bound.selection.pin if bound else 'not bound yet'}"

    def _bind(self, device: torch.device) -> None:
        if device.type != "meta":
            self._layer.bind(device, self._dtype)
        self._move(device, self._dtype)

    def _bound(self) -> BoundLayer:
        if self._device is None:
            raise AttentionError("The layer has no device yet. Build it with device=, or call bind(model, device).")
        return self._layer.bind(self._device, self._dtype)

    def _decision(self, platform: PlatformLike = None) -> Decision:
        if platform is None and self._device is not None:
            return self._bound().decision
        layer = self._layer
        return announced(layer.registry._catalog(), self.spec.replace(dtype=self._dtype), platform, layer.request)

    def _checked_pages(self, num_pages: int | None) -> int | None:
        if num_pages is not None and not self.spec.paged:
            raise AttentionError(f"num_pages has no meaning in the {self.spec.form} form, which has no cache.")
        return None if num_pages is None else whole("num_pages", num_pages, least=0)

    def _bound_if_placed(self) -> BoundLayer | None:
        return None if self._device is None else self._bound()

    def _move(self, device: torch.device | None, dtype: torch.dtype) -> None:
        self._device, self._dtype = None if device is None or device.type == "meta" else device, dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # With no tensors of its own, the layer learns of .to() and .half() from an empty one.
        before = torch.empty(0, dtype=self._dtype, device=self._device or "cpu")
        after = fn(before)
        device = self._device if after.device == before.device else after.device
        self._move(device, after.dtype if after.dtype in QUERY_DTYPES else self._dtype)
        return self


def bind(model: nn.Module, device: DeviceLike) -> None:
    """Select now, for every `Attention` inside a model, so that failures come at start-up.

    Args:
        model: Any module.
        device: Where it will run, as in "cpu" or "cuda:1".

    Raises:
        NoBackendError: No backend can serve one of the layers.
        AttentionError: The device is not here.
    """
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
        raise AttentionError(f"device must be as in 'cpu', 'cuda:1' or 'mps', not {shown(device)}.") from error
    if place.type in ("cpu", "meta"):
        return torch.device(place.type)
    if place.index is not None:
        return place
    return torch.device(place.type, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
