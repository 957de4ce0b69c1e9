"""Index arguments, from lists or tensors."""

import contextlib
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._data.errors import AttentionError

Ints: TypeAlias = Tensor | Sequence[int]
Table: TypeAlias = Tensor | Sequence[Sequence[int]]
SpansLike: TypeAlias = Tensor | Sequence[Table | None]
TreeLike: TypeAlias = Tensor | Sequence[Ints | None]


def integers(name: str, values: object, ndim: int) -> Tensor:
    """A tensor as it is, or a list as a CPU tensor. No value is read."""
    try:
        tensor = values if isinstance(values, Tensor) else _from_list(values)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise AttentionError(f"{name} must be a tensor or a list of whole numbers ({error}).") from None
    if tensor.ndim != ndim or (tensor.dtype not in (torch.int32, torch.int64) and tensor.numel()):
        raise AttentionError(
            f"{name} must be {ndim}-D, of int32 or int64, but has shape {tuple(tensor.shape)} and {tensor.dtype}."
        )
    if tensor.is_meta:
        raise AttentionError(f"{name} is on the meta device, and has no values to plan with. Pass a list.")
    return tensor


def _from_list(values: Any) -> Tensor:
    # An array reads a list ten times as fast as torch does. It takes whole numbers only.
    if type(values) is list and values and type(values[0]) is int:
        with contextlib.suppress(TypeError):
            return torch.frombuffer(array("q", values), dtype=torch.int64)
    return torch.as_tensor(values, device="cpu")


def sent_to(device: torch.device, values: Tensor) -> Tensor:
    """CUDA stages a copy from ordinary memory before it returns, so the host's tensor may go at once."""
    return values.to(device, non_blocking=device.type == "cuda")
