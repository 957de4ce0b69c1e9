"""Caches a call's kernel by shape, stride, dtype and device, in its plan or its layer. This is the only fast path.

Every check of such a call reads only what its key holds, so a key that has passed once would pass again.
"""

from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import profiler
from torch.compiler import is_compiling

from ..._data.options import SCALAR_OPTIONS, TENSOR_OPTIONS
from ...toolkit import Call, Result
from ..binding.backends import CachedKernels, LoadedBackend
from ..planning.plan import Plan
from ..planning.step import Step
from .dispatch import has_keys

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


def remember(kernels: CachedKernels, key: Hashable, backend: LoadedBackend, call: Call, plan: Plan | None) -> None:
    """For a call that has just run. `kernels` are those of its plan, or without one, of its layer."""
    q = call.q
    # Only the full way notices autocast on other devices, or without a plan, that a graph is being captured.
    plain = type(q) is Tensor and (q.is_cpu or (q.is_cuda and (plan or not backend.lacks("cuda_graph"))))
    if not (plain and (plan or call.batch is None) and has_keys(call)) or _checked_beyond_key(backend, call):
        return
    if len(kernels) >= MOST_ENTRIES:
        kernels.clear()
    launch: Callable[[Call], Result] = backend.launch
    if plan:
        # A kernel may have changed the call's own batch or state.
        step = plan._steps[backend, call.k.shape[1] if backend.assessment.setup.spec.paged else None]
        launch = partial(_launch_in, step)
    shortcut = None
    if all(each is None for each in tensors_of(call)) and scalars_of(call) == _ALL_OFF:
        # A kernel's own function would miss the switch to its device.
        own = backend.kernel.shortcut(call) if not plan and (q.is_cpu or torch.cuda.device_count() == 1) else None
        shortcut = own or partial(_launch_without_options, launch)
    kernels[key] = shortcut, launch


def _checked_beyond_key(backend: LoadedBackend, call: Call) -> bool:
    """Selected keys are checked by their values, and latent and stacked caches by their addresses."""
    capability, latent = backend.assessment.capability, backend.assessment.setup.spec.latent
    return call.key_indices is not None or latent or bool(capability and capability.cache_orders)


def _launch_in(step: Step, call: Call) -> Result:
    call.batch, call.state = step.batch, step.state
    return step.backend.launch(call)


def _launch_without_options(launch: Callable[[Call], Result], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return launch(Call(q, k, v))[0]
