"""Where every call enters: the fast path, and then autocast, tracing, the meta device and the output buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...toolkit import Call, Result
from ..binding.backends import LoadedBackend
from ..binding.layer import LayerSource, SharedLayer
from ..planning.plan import Plan
from .autocast import autocast_dtype, autocast_inputs, cast
from .checks import check_call, check_out
from .compiled import empty_result, traced
from .dispatch import dispatch
from .kernel_cache import cache_key, remember

_NO_OPTIONS: Mapping[str, Any] = {}


def attend(source: LayerSource, call: Call, plan: Plan | None = None, options: Mapping[str, Any] = _NO_OPTIONS) -> Any:
    """The output, or `(out, lse)`. `options` are keywords of `Spec`, for a source that infers its layers."""
    key = cache_key(call, options) if plan is None else None
    try:
        cached = None if key is None else source.kernels.get(key)
    except TypeError:
        cached = key = None  # A list is no key.
    if cached:
        shortcut, backend = cached
        if shortcut:
            return shortcut(call.q, call.k, call.v)
        return backend.run(call) if call.return_lse else backend.run(call)[0]

    (out, lse), used = attend_uncached(source.layer_for(call, options), call, plan)
    # If the checks have changed the call, as by giving a mask its axes, a later one needs them too.
    if key is not None and used is not None and key == cache_key(call, options):
        remember(source, key, used, call)
    return (out, lse) if call.return_lse else out


def attend_uncached(layer: SharedLayer, call: Call, plan: Plan | None) -> tuple[Result, LoadedBackend | None]:
    """The result, and the backend that gave it unless the call was only traced."""
    autocast = autocast_dtype(call.q)
    if autocast is not None:
        call.q, call.k, call.v = autocast_inputs(call.q, call.k, call.v, autocast, layer.spec.paged)
    buffer, backend = call.out, None
    if buffer is not None:
        check_out(buffer, call.q, call.v, (call.q if autocast is None else cast(call.q[:0], autocast)).dtype)

    if torch.compiler.is_compiling():
        out, lse = traced(layer.token, call, plan)
    elif call.q.is_meta:
        check_call(layer.spec.replace(dtype=call.q.dtype), call)
        out, lse = empty_result(call.q, call.v, call.return_lse)
    else:
        if buffer is not None and not _kernel_may_fill(buffer, call):
            call.out = None
        if autocast is None:
            (out, lse), backend = dispatch(layer, call, plan)
        else:
            with torch.autocast(call.q.device.type, enabled=False):
                (out, lse), backend = dispatch(layer, call, plan)

    if autocast is not None:
        out = cast(out, autocast)
    if buffer is not None and out is not buffer:
        out = buffer.copy_(out)
    assert lse is not None or not call.return_lse, "the backend declares 'lse' but returned none"
    return (out, lse), backend


def _kernel_may_fill(buffer: Tensor, call: Call) -> bool:
    memory = buffer.untyped_storage().data_ptr()
    shared = any(tensor.untyped_storage().data_ptr() == memory for tensor in (call.q, call.k, call.v))
    return buffer.is_contiguous() and buffer.dtype == call.q.dtype and not shared
