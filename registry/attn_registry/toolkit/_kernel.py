"""What a backend's constructor returns, and what the host hands to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._data.contract import Setup
from .._data.errors import PluginError

#: The output, and the log-sum-exp if the call asks for it.
Result: TypeAlias = tuple[Tensor, Tensor | None]
Shortcut: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Indices:
    """A batch's index tensors: int32, contiguous and checked."""

    cu_seqlens_q: Tensor
    #: Sums tokens, on the paged forms too.
    cu_seqlens_k: Tensor
    kv_lens: Tensor
    #: (B, pages), with 0 in the entries that no query reaches. It has no columns on the other forms.
    page_table: Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's sequences. On the dense form it has none, and carries only `metadata`."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    #: In a fixed batch these two are the graph plan's bounds, and hold for every replay.
    max_q_len: int
    max_kv_len: int
    page_size: int | None
    host: Indices
    device: Indices
    #: From a graph plan: the `device` tensors keep their shapes and addresses, and `run` must read lengths
    #: from them alone. Only backends that declare "cuda_graph" get such a batch.
    fixed: bool
    #: The entries that the backend declares, checked, and with defaults filled in.
    metadata: Mapping[str, Any]
    #: With "multi_item": the rising positions of each request's delimiters, or None for a step without any.
    delimiters: tuple[tuple[int, ...], ...] | None = None


@dataclass(slots=True)
class Call:
    """One call's inputs. The host has checked them, and passes only what the backend declares.

    Dense tensors are (B, L, H, D), packed ones (T, H, D), and caches (pages, page_size, H, D). Any of
    them may be a strided view. A call with no query or no key at all never gets here.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    #: 4-D, broadcastable to (B, H, Lq, Lk). Boolean (True attends) or additive, in any float dtype.
    mask: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    return_lse: bool = False
    #: The spec's dropout while the layer trains, and otherwise 0.
    dropout: float = 0.0
    k_scale: float = 1.0
    v_scale: float = 1.0
    #: A contiguous buffer that the kernel may fill and return. If it does not, the host copies.
    out: Tensor | None = None
    #: None only on the dense form, for a backend that declares no metadata.
    batch: Batch | None = None
    #: What `Kernel.plan` returned for this batch.
    state: Any = None

    @property
    def needs_grad(self) -> bool:
        tensors = (self.q, self.k, self.v, self.mask, self.sinks, self.alibi_slopes)
        return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class Kernel(ABC):
    """One backend, set up for one spec on one device. Layers of that spec share it, across threads too.

    The constructor imports and looks things up. Compiling and allocating belong to the first `plan` or `run`.
    While any method runs, the kernel's device is torch's current one.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.spec = setup.spec
        self.device = torch.device(setup.platform.device)

    def plan(self, batch: Batch) -> Any:
        """Do a step's host work. Several plans may be live at once, so return it all and keep none."""
        return None

    def update(self, state: Any, batch: Batch) -> None:
        """Refresh, in place, what `plan` returned for a fixed batch. A captured graph holds its addresses."""
        if state is not None:
            raise PluginError(f"{type(self).__name__} keeps a plan and declares 'cuda_graph', so it needs update().")

    def warmup(self) -> None:  # noqa: B027
        """Prepare whatever one small call would not: other compiled shapes, or larger workspaces."""

    def shortcut(self, call: Call) -> Shortcut | None:
        """A function of q, k and v that does what `run` just did with this dense call, with less ado.

        The host uses it for calls of the same shapes, strides, dtype and device, that pass nothing else and
        need no gradients. It must not hold on to the call's tensors.
        """
        return None

    @abstractmethod
    def run(self, call: Call) -> Result:
        """Attend. With "grad" declared, this is differentiable whenever an input requires it."""
