"""What surrounds every call: autocast, tracing, the meta device and the caller's output buffer."""

import torch
from torch import Tensor

from ..toolkit import Call
from .binder import Binder
from .checks import check_call, check_out
from .compiled import empty_result, traced
from .dispatch import dispatch
from .dtypes import autocast_dtype, autocast_inputs, cast
from .plan import Plan


def attend(binder: Binder, call: Call, plan: Plan | None) -> Tensor | tuple[Tensor, Tensor]:
    autocast = autocast_dtype(call.q)
    if autocast is not None:
        call.q, call.k, call.v = autocast_inputs(call.q, call.k, call.v, autocast, binder.spec.paged)
    buffer = call.out
    if buffer is not None:
        check_out(buffer, call.q, call.v, (call.q if autocast is None else cast(call.q[:0], autocast)).dtype)

    if torch.compiler.is_compiling():
        out, lse = traced(binder.token, call, plan)
    elif call.q.is_meta:
        check_call(binder.spec.replace(dtype=call.q.dtype), call)
        out, lse = empty_result(call.q, call.v, call.return_lse)
    else:
        if buffer is not None and not _kernel_may_fill(buffer, call):
            call.out = None
        if autocast is None:
            out, lse = dispatch(binder, call, plan)
        else:
            with torch.autocast(call.q.device.type, enabled=False):
                out, lse = dispatch(binder, call, plan)

    if autocast is not None:
        out = cast(out, autocast)
    if buffer is not None and out is not buffer:
        out = buffer.copy_(out)
    if not call.return_lse:
        return out
    assert lse is not None, "the backend declares 'lse' but returned none"
    return out, lse


def _kernel_may_fill(buffer: Tensor, call: Call) -> bool:
    memory = buffer.untyped_storage().data_ptr()
    shared = any(tensor.untyped_storage().data_ptr() == memory for tensor in (call.q, call.k, call.v))
    return buffer.is_contiguous() and buffer.dtype == call.q.dtype and not shared
