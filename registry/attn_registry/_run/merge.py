"""Joining attention results that were computed over separate keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._data.errors import AttentionError
from ..toolkit import merge_stacked
from .binding.shapes import require_tensor


def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Join attention results over disjoint sets of keys. Pass sinks to one of the parts only.

    Args:
        outs: The parts' outputs, each of (..., H, Dv): a list, or one tensor with the parts on its first axis.
        lses: Their LSEs, each of (..., H), in natural log.

    Returns:
        `(out, lse)` over all the keys. It is differentiable.

    Raises:
        AttentionError: The parts differ in number, shape, dtype or device.
    """
    out, lse = _stacked("outs", outs), _stacked("lses", lses)
    if out.shape[:-1] != lse.shape or out.device != lse.device:
        raise AttentionError(
            f"lses must hold one tensor for each of outs, with its shape less the last axis, on its device. Found "
            f"{len(out)} of {tuple(out.shape[1:])} on {out.device}, and {len(lse)} of {tuple(lse.shape[1:])} on "
            f"{lse.device}."
        )
    # A part without keys counts for nothing, whatever a kernel left in its output.
    out = out.masked_fill((lse == -torch.inf).unsqueeze(-1), 0)
    out, lse = merge_stacked(out, lse.to(torch.promote_types(out.dtype, torch.float32)))
    return out, lse.float()


def _stacked(name: str, parts: Sequence[Tensor] | Tensor) -> Tensor:
    if not isinstance(parts, list | tuple | Tensor) or getattr(parts, "ndim", 1) == 0 or not len(parts):
        raise AttentionError(f"{name} must be a list with at least one tensor.")
    kinds = {(tuple(require_tensor(f"Each of {name}", part).shape), part.dtype, part.device) for part in parts}
    if len(kinds) > 1 or not parts[0].is_floating_point():
        raise AttentionError(f"{name} must be floats of one shape, dtype and device, not {sorted(kinds, key=str)}.")
    return parts if isinstance(parts, Tensor) else torch.stack(list(parts))
