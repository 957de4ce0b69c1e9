"""Dense calls of torch's own functions. A mask that only pads becomes a structure, which needs no masked kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._run.planning.plan import capturing
from ..toolkit import Call
from .component import Component, refuse_jit_tracing
from .structure import Structure
from .structured import attend_structured

# Every layer is given a view of the same mask, so what was worked out from it lasts as long as the mask does.
_known = WeakTensorKeyDictionary()


def attend_dense(
    component: Component,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """As `attention`, with a mask of four axes."""
    call, options = Call(q, k, v, mask, dropout=dropout), {"causal": causal, "scale": scale}
    if torch.compiler.is_compiling():
        return component.attend(call, options)
    refuse_jit_tracing()
    # The module around this one may be routed too, and a backend's own calls are none of its business.
    with torch._C.DisableTorchFunction():
        over_keys = mask is not None and mask.shape == (q.shape[0], 1, 1, k.shape[1])
        if mask is None or not over_keys or (structure := _padding(mask, causal, q.shape[1])) is None:
            return component.attend(call, options)
        call.mask = None
        return attend_structured(component, call, structure, {"scale": scale})


def _padding(mask: Tensor, causal: bool, q_len: int) -> Structure | None:
    if type(mask) is not Tensor or mask.requires_grad or mask.is_meta or capturing(mask.device):
        return None
    if mask.is_inference():
        return _read(mask, causal, q_len)
    owner = mask if mask._base is None else mask._base
    state = (mask.shape, mask.stride(), mask.storage_offset(), mask._version, torch.is_inference_mode_enabled())
    seen, known = _known.get(owner, (None, None))
    if seen != state:
        _known[owner] = state, (known := dict[tuple[Any, ...], Structure | None]())
    if (causal, q_len) not in known:
        known[causal, q_len] = _read(mask, causal, q_len)
    structure: Structure | None = known[causal, q_len]
    return structure


def _read(mask: Tensor, causal: bool, q_len: int) -> Structure | None:
    """torch's Transformer layers turn a boolean mask into one of 0 and -inf."""
    row = mask[:, 0, 0]
    keep = row.clone() if mask.dtype == torch.bool else row == 0
    pads = mask.dtype == torch.bool or bool((keep | row.isneginf()).all())
    return Structure(causal, None, q_len, row.shape[1], keep) if pads else None
