"""Caches the kernel for dense calls by shape, stride, dtype and device. This is the only fast path.

Every check of such a call reads only what its key holds, so a key that has passed once would pass again.
Calls with selected keys, whose values are checked, are never cached.
"""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import profiler
from torch.compiler import is_compiling

from ..._data.options import SCALAR_OPTIONS, TENSOR_OPTIONS
from ...toolkit import Call
from ..binding.backends import LoadedBackend
from ..binding.layer import LayerSource

# While decoding, each step has new lengths and all its layers share them. Old entries are of no use then.
MOST_ENTRIES = 256

tensors_of = attrgetter(*(each.name for each in TENSOR_OPTIONS))
scalars_of = attrgetter(*(each.name for each in SCALAR_OPTIONS))
_ALL_OFF = tuple(each.off for each in SCALAR_OPTIONS)


def cache_key(
    q: Tensor, k: Tensor, v: Tensor, tensors: tuple[Tensor | None, ...], scalars: Any, options: Any
) -> Hashable:
    """None for a call that must take the full way, whatever its tensors look like."""
    # Only the full way names a call for the profiler.
    if is_compiling() or _is_any_autocast_enabled() or profiler._is_profiler_enabled:
        return None
    try:
        if is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return None
        kinds = None
        for each in tensors:
            if each is not None:
                if is_grad_enabled() and each.requires_grad:
                    return None
                kinds = kinds or tuple(map(_kind, tensors))
        return (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
            (q.is_cpu and k.is_cpu and v.is_cpu) or (q.device, k.device, v.device),
            kinds, scalars, options,
        )  # fmt: skip
    except (AttributeError, RuntimeError):
        return None


def _kind(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def remember(source: LayerSource, key: Hashable, backend: LoadedBackend, call: Call) -> None:
    """For a dense call that has just run."""
    q = call.q
    # Only the full way notices that a graph is being captured, autocast on other devices, or that a call is empty.
    plain = type(q) is Tensor and (q.is_cpu or (q.is_cuda and not backend.lacks("cuda_graph")))
    if not (plain and call.batch is None and call.key_indices is None and q.numel() and call.k.numel()):
        return
    if len(source.kernels) >= MOST_ENTRIES:
        source.kernels.clear()
    shortcut = None
    if all(each is None for each in tensors_of(call)) and scalars_of(call) == _ALL_OFF:
        # A kernel's own function would miss the switch to its device.
        own = backend.kernel.shortcut(call) if q.is_cpu or torch.cuda.device_count() == 1 else None
        shortcut = own or (lambda q, k, v: backend.launch(Call(q, k, v))[0])
    source.kernels[key] = shortcut, backend
