"""Where every call enters: the fast path, and then autocast, tracing, the meta device and the output buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._data.options import SCALAR_OPTIONS, TENSOR_OPTIONS
from ...toolkit import Call, Result
from ..binding.backends import LoadedBackend
from ..binding.layer import LayerSource, SharedLayer
from ..planning.plan import Plan, capturing
from .autocast import autocast_dtype, autocast_inputs, cast
from .checks import check_call, check_out
from .compiled import empty_result, traced
from .dispatch import dispatch
from .kernel_cache import cache_key, remember, scalars_of, tensors_of

_NO_OPTIONS: Mapping[str, Any] = {}
_NAMES = [each.name for each in (*TENSOR_OPTIONS, *SCALAR_OPTIONS)]


def attend(source: LayerSource, call: Call, plan: Plan | None = None, options: Mapping[str, Any] = _NO_OPTIONS) -> Any:
    """The output, or `(out, lse)`. `options` are keywords of `Spec`, for a source that infers its layers."""
    if plan is None and call.out is None and not torch.compiler.is_compiling():
        names, values = tuple(options), tuple(options.values())
        return attend_cached(source, call.q, call.k, call.v, tensors_of(call), scalars_of(call), (names, values))
    result, _ = attend_uncached(source.layer_for(call, options), call, plan)
    return result if call.return_lse else result[0]


def attend_cached(
    source: LayerSource,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: tuple[Tensor | None, ...],
    scalars: tuple[Any, ...],
    options: tuple[tuple[str, ...], tuple[Any, ...]] = ((), ()),
    plan: Plan | None = None,
) -> Any:
    """`attend` without a buffer. It takes tuples, as a `Call` and a dict would add a tenth to a small call.

    `tensors` and `scalars` are the call's options in the order of their table, and `options` is (names, values).
    A plan must be one that `source` made, and not a graph plan.
    """
    key, kernels = cache_key(q, k, v, tensors, scalars, options), source.kernels if plan is None else plan._kernels
    try:
        shortcut, launch = kernels.get(key, (None, None))
    except TypeError:
        shortcut = launch = key = None  # A list is no key.
    if plan is not None and launch and capturing(q.device):
        shortcut = launch = None  # The full way refuses it.
    if shortcut:
        return shortcut(q, k, v)

    given: dict[str, Any] = dict(zip(_NAMES, tensors + scalars, strict=True))
    call = Call(q, k, v, **given)
    if launch:
        result = launch(call)
    else:
        result, backend = attend_uncached(source.layer_for(call, dict(zip(*options, strict=True))), call, plan)
        # If the checks have changed the call, as by giving a mask its axes, a later one needs them too.
        if key and backend and key == cache_key(call.q, call.k, call.v, tensors_of(call), scalars_of(call), options):
            remember(kernels, key, backend, call, plan)
    return result if call.return_lse else result[0]


def attend_uncached(layer: SharedLayer, call: Call, plan: Plan | None) -> tuple[Result, LoadedBackend | None]:
    """The result, and the backend that gave it unless the call was only traced."""
    autocast = autocast_dtype(call.q)
    if autocast is not None:
        call.q, call.k, call.v = autocast_inputs(call.q, call.k, call.v, autocast, layer.spec.paged)
    buffer, backend = call.out, None
    if buffer is not None:
        check_out(buffer, call.q, call.v, (call.q if autocast is None else cast(call.q[:0], autocast)).dtype)

    if torch.compiler.is_compiling():
        if layer.spec.latent:
            # A compiler may copy a view, so the op makes its own.
            call.v = call.v.new_empty((0, 0, 0, call.v.shape[-1]))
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
    return (out, lse), backend


def _kernel_may_fill(buffer: Tensor, call: Call) -> bool:
    memory = buffer.untyped_storage().data_ptr()
    shared = any(tensor.untyped_storage().data_ptr() == memory for tensor in (call.q, call.k, call.v))
    return buffer.is_contiguous() and buffer.dtype == call.q.dtype and not shared
