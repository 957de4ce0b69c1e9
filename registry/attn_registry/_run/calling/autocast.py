"""The autocast rule."""

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    """The dtype that autocast wants on this tensor's device, if it is on there."""
    kind = "cpu" if q.is_cpu else "cuda" if q.is_cuda else "mps"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's autocast, which leaves float64 alone."""
    return tensor.to(dtype) if tensor.dtype in _CASTABLE else tensor


def autocast_inputs(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not paged:
        return cast(q, dtype), cast(k, dtype), cast(v, dtype)
    # Casting the cache would copy all of it, so the query goes to the cache's dtype and the output comes back.
    return cast(q, k.dtype if k.dtype in _CASTABLE else dtype), k, v
