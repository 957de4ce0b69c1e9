"""torch's `scaled_dot_product_attention`, put into our layout and conventions."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from .sdpa_checks import SdpaError, batch_axes, check_arguments, check_mask, is_causal_bias

#: Takes q, k and v as `attention` does, and then its mask, causal, dropout and scale.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float, float | None], Tensor]


def why_only_torch_can(*tensors: object) -> str | None:
    """Kernels take plain memory, and have no rules for transforms."""
    for each in tensors:
        if isinstance(each, Tensor) and each.is_nested:
            return "it has nested tensors"
        if type(each) is not Tensor and hasattr(each, "__tensor_flatten__"):
            return f"it has tensors of the class {type(each).__name__}"
    return "it runs under a torch.func transform" if torch._C._are_functorch_transforms_active() else None


def sdpa(
    attend: Attend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With the meaning of torch's function."""
    check_arguments(query, key, value, dropout_p, is_causal, enable_gqa)
    mask, top_left, bottom_right = attn_mask, is_causal, False
    if is_causal_bias(mask):
        if is_causal:
            raise SdpaError("A causal bias says that the call is causal. Leave is_causal False.")
        mask, top_left, bottom_right = _read_bias(mask, query, key)
    if dropout_p == 1 or not (query.numel() and key.numel() and value.numel()):
        # No score counts, so there is no kernel to choose.
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, top_left, scale=scale, enable_gqa=enable_gqa
        )
    plain = query.ndim == 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    scores, batch = (query.shape[:-2],) * 2 if plain else batch_axes(query, key, value, enable_gqa)
    if mask is not None:
        check_mask(mask, query, key, scores)
    q, k, v = query, key, value
    if not plain:
        q, k, v, mask = _with_four_axes(q, k, v, mask, batch, enable_gqa)
    elif mask is not None and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    dropout, scale = float(dropout_p), None if scale is None else float(scale)
    if top_left and q.shape[1] != k.shape[1]:
        out = _attend_top_left(attend, q, k, v, mask, dropout, scale)
    else:
        out = attend(q, k, v, mask, top_left or bottom_right, dropout, scale)

    # torch's output has its axes in the query's order, and callers take views of it.
    if query.ndim == 4 and len(batch) == 2 and query.stride(1) < query.stride(2):
        return out.contiguous().transpose(1, 2)
    out = out.transpose(1, 2).contiguous()
    return out if plain else out.view(*batch, *out.shape[2:])


def _read_bias(bias: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor | None, bool, bool]:
    """As a mask, or as causal from the top left or from the bottom right."""
    rows, columns, variant = bias.seq_len_q, bias.seq_len_kv, bias.variant  # type: ignore[attr-defined]
    if rows == columns or variant.name == "UPPER_LEFT":
        return None, True, False
    if rows == query.shape[-2] and columns == key.shape[-2]:
        return None, False, True
    return torch.ones(rows, columns, dtype=torch.bool, device=query.device).tril(columns - rows), False, False


def _with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, batch: tuple[int, ...], grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """(batch, heads, length, size). Broadcasting copies only where several batch axes cannot be viewed as one."""
    if len(batch) < 2 and not grouped:
        # A lone leading axis is taken for the batch: as heads, each new size would be a new kind of layer.
        q, k, v = q.unsqueeze(-3), k.unsqueeze(-3), v.unsqueeze(-3)
        mask, batch = mask.unsqueeze(-3) if mask is not None and mask.ndim == 3 else mask, (*batch, 1)
    outer, heads = batch[:-1], batch[-1]

    def ranked(tensor: Tensor) -> Tensor:
        return tensor[(None,) * (len(batch) + 2 - tensor.ndim)]

    def flat(tensor: Tensor, heads: int) -> Tensor:
        if tensor.shape[-3] not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        return tensor.expand(*outer, heads, -1, -1).reshape(math.prod(outer), heads, *tensor.shape[-2:])

    q, k, v = ranked(q), ranked(k), ranked(v)
    kv_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    if mask is not None:
        mask = ranked(mask)
        shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(1, *mask.shape[-3:]) if shared else flat(mask, mask.shape[-3])
    return flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), mask


def _attend_top_left(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """No query sees a key past the square, and the queries past it see every key. So no mask is built."""
    side = min(q.shape[1], k.shape[1])
    square = None if mask is None else mask[..., :side, :side]
    out = attend(q[:, :side], k[:, :side], v[:, :side], square, True, dropout, scale)
    if side == q.shape[1]:
        return out
    below = mask if mask is None or mask.shape[2] == 1 else mask[:, :, side:]
    return torch.cat([out, attend(q[:, side:], k, v, below, False, dropout, scale)], 1)
