"""The short way for a dense call that looks like an earlier one.

Every check of such a call reads only what its signature holds, so a signature that has passed once passes again.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from ..toolkit import Call, Shortcut
from .binding import Route

# While decoding, each step has new lengths and all its layers share them. Old entries are of no use then.
_MOST_ENTRIES = 64


class Known(NamedTuple):
    run: Shortcut
    device: torch.device
    dtype: torch.dtype


def signature(q: Any, k: Any, v: Any) -> Hashable:
    """None where the long way is needed, whatever the tensors look like."""
    if is_compiling() or _is_any_autocast_enabled():
        return None
    try:
        if (q.requires_grad or k.requires_grad or v.requires_grad) and is_grad_enabled():
            return None
        return (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(),
            q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
        )  # fmt: skip
    except (AttributeError, RuntimeError):
        return None


def may_repeat(route: Route, call: Call) -> bool:
    """Only the long way notices that a graph is being captured, autocast on other devices, or that a call is empty."""
    q = call.q
    plain = type(q) is Tensor and (q.is_cpu or (q.is_cuda and not route.lacks("cuda_graph")))
    return plain and call.batch is None and bool(q.numel() and call.k.numel())


def remember(known: dict[Hashable, Known], route: Route, call: Call) -> None:
    """For a dense call that has just run."""
    q = call.q
    bare = call.mask is call.sinks is call.alibi_slopes is None and not (call.return_lse or call.dropout)
    if bare and may_repeat(route, call) and (key := signature(q, call.k, call.v)) is not None:
        if len(known) >= _MOST_ENTRIES:
            known.clear()
        # A kernel's own function would miss the switch to its device.
        run = route.kernel.shortcut(call) if q.is_cpu or torch.cuda.device_count() == 1 else None
        known[key] = Known(run or (lambda q, k, v: route.run(Call(q, k, v))[0]), q.device, q.dtype)
