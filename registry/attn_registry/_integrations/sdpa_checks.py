"""What torch's SDPA refuses, said in the names and the layout of its arguments."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .._data.errors import AttentionError
from .._run.calling.autocast import autocast_dtype


class SdpaError(AttentionError, RuntimeError):
    """Code that was written for torch's function catches a `RuntimeError`."""


def is_causal_bias(mask: object) -> TypeGuard[Tensor]:
    """Importing that class would import the compiler."""
    return mask is not None and type(mask) is not Tensor and hasattr(mask, "seq_len_kv")


def check_arguments(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> None:
    for name, each in (("query", query), ("key", key), ("value", value)):
        if not isinstance(each, Tensor):
            raise SdpaError(f"{name} must be a tensor, not {type(each).__name__}.")
        if each.ndim < 2:
            raise SdpaError(f"{name} must be (..., length, size), but has shape {tuple(each.shape)}.")
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        raise SdpaError(f"is_causal and enable_gqa must be True or False, not {is_causal!r} and {enable_gqa!r}.")
    if not 0 <= dropout_p <= 1:
        raise SdpaError(f"dropout_p must be from 0 to 1, not {dropout_p}.")
    same = query.dtype is key.dtype is value.dtype or _dtype(query) == _dtype(key) == _dtype(value)
    if not same or not query.dtype.is_floating_point:
        raise SdpaError(
            f"query, key and value must have one floating dtype, but have {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Cast them, or use autocast."
        )
    if not query.device == key.device == value.device:
        raise SdpaError(
            f"query, key and value are on {query.device}, {key.device} and {value.device}. Move them to one device."
        )
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise SdpaError(
            f"query, key and value must be (..., L, D), (..., S, D) and (..., S, Dv), but {_shapes(query, key, value)}."
        )


def batch_axes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """All but the last two axes: of the scores, and of the output."""
    of_q, of_k, of_v = (tuple(each.shape[:-2]) for each in (query, key, value))
    if grouped:
        if not (of_q and of_k and of_v) or of_q[-1] % of_k[-1] or of_q[-1] % of_v[-1]:
            raise SdpaError(
                "With enable_gqa, the third axis from the end has the heads, and those of key and value must divide "
                f"the query's, but they {_shapes(query, key, value)}."
            )
        of_k, of_v = (*of_k[:-1], of_q[-1]), (*of_v[:-1], of_q[-1])
    scores = _broadcast(of_q, of_k)
    if scores is None or (batch := _broadcast(scores, of_v)) is None:
        hint = "" if grouped else " For fewer heads in key and value, pass enable_gqa=True."
        raise SdpaError(
            f"All but the last two axes of query, key and value must broadcast, but they {_shapes(query, key, value)}."
            f"{hint}"
        )
    return scores, batch


def check_mask(mask: Tensor, query: Tensor, key: Tensor, batch: Sequence[int]) -> None:
    """`batch` has the scores' leading axes."""
    if not isinstance(mask, Tensor):
        raise SdpaError(f"attn_mask must be a tensor or None, not {type(mask).__name__}.")
    if mask.dtype not in (torch.bool, torch.float32) and _dtype(mask) != _dtype(query):
        raise SdpaError(
            f"attn_mask must be boolean, float32 or of the query's dtype ({query.dtype}), not {mask.dtype}. "
            "For ones and zeros, pass attn_mask.bool()."
        )
    scores = (*batch, query.shape[-2], key.shape[-2])
    if _broadcast(mask.shape, scores) != scores:
        raise SdpaError(f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to the scores' {scores}.")


def check_mask_with_causal(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, gqa: bool) -> None:
    """torch's fused kernels apply both rules, and its plain one refuses to."""
    if torch.compiler.is_compiling() or not (query.is_cpu or query.is_cuda):
        return
    if torch._fused_sdp_choice(query, key, value, mask, dropout, True, enable_gqa=gqa) == SDPBackend.MATH.value:
        raise SdpaError("attn_mask cannot be set together with is_causal here. Put the causal rule into the mask.")


def _dtype(tensor: Tensor) -> torch.dtype:
    """After autocast."""
    return (
        autocast_dtype(tensor) if tensor.is_floating_point() and tensor.element_size() < 8 else None
    ) or tensor.dtype


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    return tuple(b if a == 1 else a for a, b in pairs) if all(a == b or a == 1 or b == 1 for a, b in pairs) else None


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"have the shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
