"""What a backend's constructor returns, and what the host hands to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._data.contract import Setup
from .._data.errors import PluginError
from .._data.options import TENSOR_OPTIONS
from .._data.pattern import Spans

#: The output, and the log-sum-exp if the call asks for it.
Result: TypeAlias = tuple[Tensor, Tensor | None]
#: A function from q, k and v to the output.
Shortcut: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


class _OnDevice:
    """Stands for values that a device plan leaves on the device. Any use of it is an error."""

    def _refuse(self, *_: object) -> Any:
        raise PluginError(
            "This kernel read values on the host that a device plan keeps on the device. Read batch.device; or, for "
            "the lengths, declare Capability(needs_host_lengths=True)."
        )

    __len__ = __iter__ = __getitem__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else self._refuse()

    def __repr__(self) -> str:
        return "<on the device>"


ON_DEVICE: Any = _OnDevice()


@dataclass(frozen=True, kw_only=True)
class Indices:
    """A batch's index tensors: int32, contiguous and checked, except as `Batch.device_plan` says.

    Attributes:
        cu_seqlens_q: (B + 1,) offsets of the queries.
        cu_seqlens_k: (B + 1,) offsets of the keys. It sums tokens, on the paged forms too.
        kv_lens: (B,) keys of each sequence.
        page_table: (B, pages) page ids, with 0 in the entries that no query reaches. Without a cache it has no
            columns.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    kv_lens: Tensor
    page_table: Tensor


class RequestTable(NamedTuple):
    """Any number of rows for each request, in contiguous int32 tensors on the kernel's device.

    Attributes:
        offsets: (B + 1,) offsets of the requests' rows.
        rows: (N, columns). In a fixed batch, those past the last offset mean nothing.
    """

    offsets: Tensor
    rows: Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's sequences. On the dense form it has none, and carries only `metadata` and the spans.

    Attributes:
        q_lens: The queries of each sequence.
        kv_lens: The keys of each sequence.
        max_q_len: The largest of `q_lens`. In a fixed batch or a device plan it may be only a bound.
        max_kv_len: The same for `kv_lens`.
        page_size: The tokens in a page, or None without a cache.
        host: The index tensors on the CPU.
        device: The index tensors on the kernel's device.
        fixed: It is from a graph plan: the `device` tensors keep their shapes and addresses, and `run` must read
            lengths from them alone. Only backends that declare "cuda_graph" get such a batch.
        metadata: The entries that the backend declares, checked, and with defaults filled in.
        delimiters: With "multi_item": the rising positions of each request's delimiters, or None for a step
            without any.
        device_plan: It is from a device plan, which only backends of contract 3 and later get. Values are then
            unchecked, and `host.page_table` must not be used. Nor must `q_lens`, `kv_lens` and `host`, unless the
            capability has `needs_host_lengths`. `device.page_table` is the caller's: int32 or int64, with any
            strides, and anything in unreached entries; a capability with `needs_zeroed` gets a clean copy instead.
        spans: With "spans": each request's rising, half-open (start, end) pairs, or None for a step without any.
        span_table: The same pairs on the device. A fixed batch has it whenever the spec needs "spans".
        tree: With "tree": each request's parents, which are empty for a chain; or None for a step of chains.
        tree_table: A row (depth, start, end) for each token of a tree, on the device. Token `j` is `i` or an
            ancestor of it exactly if `start[j] <= start[i] < end[j]`. A request whose number of rows is not its
            number of queries is a chain, and one with a tree has no query in a span. A fixed batch has it
            whenever the spec needs "tree".
    """

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    max_q_len: int
    max_kv_len: int
    page_size: int | None
    host: Indices
    device: Indices
    fixed: bool
    metadata: Mapping[str, Any]
    delimiters: tuple[tuple[int, ...], ...] | None = None
    device_plan: bool = False
    spans: tuple[Spans, ...] | None = None
    span_table: RequestTable | None = None
    tree: tuple[tuple[int, ...], ...] | None = None
    tree_table: RequestTable | None = None

    @property
    def size(self) -> int:
        """The number of sequences."""
        return self.device.kv_lens.shape[0]

    @property
    def has_host_lengths(self) -> bool:
        """Whether `q_lens`, `kv_lens` and the lengths in `host` may be used."""
        return self.kv_lens is not ON_DEVICE


@dataclass(slots=True)
class Call:
    """One call's inputs. The host has checked them, and passes only what the backend declares.

    A call with no query or no key at all never gets here, but single sequences may be empty.

    Attributes:
        q: (B, Lq, H, D) if dense, and otherwise (T, H, D). It may be a strided view, as may `k` and `v`.
        k: (B, Lk, Hkv, D) if dense, (Tk, Hkv, D) if varlen, or the cache, (pages, page_size, Hkv, D).
        v: Like `k`, with the V head size. In a latent cache it is a view of the first columns of `k`.
        mask: 4-D, broadcastable to (B, H, Lq, Lk). Boolean (True attends) or additive, in any float dtype.
        sinks: (H,) sink logits.
        alibi_slopes: (H,) ALiBi slopes.
        return_lse: Whether the result must have the log-sum-exp.
        dropout: The spec's dropout while the layer trains, and otherwise 0.
        k_scale: An fp8 cache's stored key times this is the real one.
        v_scale: The same for the values.
        out: A contiguous buffer that the kernel may fill and return. If it does not, the host copies.
        batch: The step. It is None only on the dense form, for a backend that declares no metadata.
        state: What `Kernel.plan` returned for this batch.
        key_indices: With "selected_keys": (T, n) or (B, Lq, n) places in each query's request, int32 or int64, with
            any strides. A value outside the request's keys is padding: on a device nothing has checked them.
        k_scales: With "tensor_scales": (Hkv,) float32 with any stride, in place of `k_scale`, which is then 1.
        v_scales: The same for `v_scale`. Either may come without the other.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    return_lse: bool = False
    dropout: float = 0.0
    k_scale: float = 1.0
    v_scale: float = 1.0
    out: Tensor | None = None
    batch: Batch | None = None
    state: Any = None
    key_indices: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None

    def __post_init__(self) -> None:
        # A caller has one keyword for both kinds of scale.
        k_scale: object = self.k_scale
        v_scale: object = self.v_scale
        if type(k_scale) is not float and isinstance(k_scale, Tensor):
            self.k_scale, self.k_scales = 1.0, k_scale
        if type(v_scale) is not float and isinstance(v_scale, Tensor):
            self.v_scale, self.v_scales = 1.0, v_scale

    @property
    def needs_grad(self) -> bool:
        """Whether autograd is recording any input."""
        if not torch.is_grad_enabled():
            return False
        tensors = (self.q, self.k, self.v, *(getattr(self, each.name) for each in TENSOR_OPTIONS))
        return any(each is not None and each.requires_grad for each in tensors)


class Kernel(ABC):
    """One backend, set up for one spec on one device. Layers of that spec share it, across threads too.

    The constructor imports and looks things up. Compiling and allocating belong to the first `plan` or `run`.
    While any method runs, the kernel's device is torch's current one.

    Args:
        setup: The spec, platform, variant and options. It is kept as `self.setup`, beside `self.spec` and
            `self.device`.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.spec = setup.spec
        self.device = torch.device(setup.platform.device)

    def plan(self, batch: Batch) -> Any:
        """Do a step's host work. Several plans may be live at once, so return it all and keep none.

        Args:
            batch: The step.

        Returns:
            Anything. Each of the step's calls has it as `call.state`.
        """
        return None

    def update(self, state: Any, batch: Batch) -> None:
        """Refresh, in place, what `plan` returned for a fixed batch. A captured graph holds its addresses.

        Args:
            state: What `plan` returned.
            batch: The next step, whose `device` tensors are the same ones with new values.

        Raises:
            PluginError: The kernel keeps a state and does not override this method.
        """
        if state is not None:
            raise PluginError(f"{type(self).__name__} keeps a plan and declares 'cuda_graph', so it needs update().")

    def warmup(self) -> None:  # noqa: B027
        """Prepare whatever one small call would not: other compiled shapes, or larger workspaces."""

    def shortcut(self, call: Call) -> Shortcut | None:
        """Offer a faster function for dense calls like one that has just run.

        The host uses it for calls of the same shapes, strides, dtype and device, that pass nothing else and
        need no gradients.

        Args:
            call: The call that has run. The function must not hold on to its tensors.

        Returns:
            A function from q, k and v to the output; or None, to go on with `run`.
        """
        return None

    @abstractmethod
    def run(self, call: Call) -> Result:
        """Attend. With "grad" declared, this is differentiable whenever an input requires it.

        Args:
            call: The checked inputs.

        Returns:
            `(out, lse)`. The output has q's dtype and shape, with the V head size. The LSE is float32 and lacks
            the last axis; it may be None unless the call asks for it.
        """
