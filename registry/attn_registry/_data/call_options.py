"""The options of a call: their checks, and the kit's samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .errors import AttentionError
from .option_kinds import Sampler
from .values import DTYPES, finite

if TYPE_CHECKING:
    from torch import Tensor

    from .spec import Spec

_FLOATS = {f"torch.{name}" for name in DTYPES}
# More than one tile of a small kernel, and no multiple of one.
_SAMPLE_KEYS = 37


def check_mask(name: str, mask: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    """Also gives the mask its four axes."""
    if spec.form != "dense":
        raise AttentionError(f"mask is for the dense form, and this layer's is {spec.form}.")
    if str(mask.dtype) not in (*_FLOATS, "torch.bool"):
        raise AttentionError(
            f"mask must be boolean (True attends) or floating (added to the scores), not {mask.dtype}. "
            "For ones and zeros, pass mask.bool()."
        )
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > 4 or any(size not in (1, whole) for size, whole in pairs):
        raise AttentionError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to (batch, heads, queries, keys) = {full}. "
            "For a (batch, keys) padding mask, pass mask[:, None, None, :]."
        )
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]


def sample_mask_shape(spec: Spec, q_lens: Sequence[int], kv_lens: Sequence[int], additive: bool) -> tuple[int, ...]:
    return len(q_lens), spec.num_heads if additive else 1, q_lens[0], kv_lens[0]


def sample_mask(sampler: Sampler) -> Tensor:
    keep = sampler.normal(*sample_mask_shape(sampler.spec, sampler.q_lens, sampler.kv_lens, sampler.additive_mask))
    keep = keep > -0.5
    keep[:, :, 1:2] = False
    bias = sampler.tensor(sampler.normal(*keep.shape).masked_fill(~keep, -math.inf), sampler.spec.dtype)
    return bias if sampler.additive_mask else keep


def check_each_head(name: str, values: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    if values.shape != (spec.num_heads,) or str(values.dtype) not in _FLOATS:
        raise AttentionError(
            f"{name} must hold one float for each query head, shape ({spec.num_heads},), "
            f"but is {tuple(values.shape)} of {values.dtype}."
        )
    return values


def sample_slopes(sampler: Sampler) -> Tensor:
    """Those of the ALiBi paper, which are the only ones that some kernels have."""
    heads = sampler.spec.num_heads
    return sampler.tensor([2 ** (-8 * head / heads) for head in range(1, heads + 1)], "float32")


def cache_scale(name: str, value: object, fp8: bool) -> float:
    if (scale := finite(name, value)) <= 0:
        raise AttentionError(f"{name} must be above 0, not {scale}.")
    if scale != 1 and not fp8:
        raise AttentionError(f"{name} is {scale}, but only an fp8 cache has scales. Leave it at 1.0.")
    return scale


def cache_scales(name: str, values: Tensor, fp8: bool, kv_heads: int) -> Tensor:
    """As (kv_heads,) float32."""
    if not fp8:
        raise AttentionError(f"{name} is a tensor, but only an fp8 cache has scales. Leave it at 1.0.")
    if values.shape not in ((), (1,), (kv_heads,)) or str(values.dtype) not in _FLOATS:
        raise AttentionError(
            f"{name} must hold one float, or one for each KV head, shape ({kv_heads},), "
            f"but is {tuple(values.shape)} of {values.dtype}."
        )
    return values.detach().float().expand(kv_heads)


def check_scale(name: str, value: object, spec: Spec, q: Tensor, k: Tensor) -> float:
    return cache_scale(name, value, spec.kv_dtype is not None)


def check_scales(name: str, values: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    return cache_scales(name, values, spec.kv_dtype is not None, spec.num_kv_heads)


def check_key_indices(name: str, indices: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    if indices.shape[:-1] != q.shape[:-2] or str(indices.dtype) not in ("torch.int32", "torch.int64"):
        raise AttentionError(
            f"key_indices must have a row of int32 or int64 positions for each query, shape "
            f"({', '.join(map(str, q.shape[:-2]))}, n), but is {tuple(indices.shape)} of {indices.dtype}."
        )
    return indices


def sample_key_indices(sampler: Sampler) -> Tensor:
    """Shuffled, with padding in between. Keys near the query are the likelier, so that a small window keeps some."""
    q_lens, kv_lens, width = sampler.q_lens, sampler.kv_lens, _SAMPLE_KEYS
    rows = [(kv_len - q_len + at, kv_len) for q_len, kv_len in zip(q_lens, kv_lens, strict=True) for at in range(q_len)]
    position, kv_len = sampler.tensor([each for row in rows for each in row], "float64").view(-1, 2, 1).unbind(1)
    keys = sampler.tensor(range(max(width, *kv_lens)), "float64")
    luck = sampler.normal(len(rows), len(keys)) + ((keys - position).abs() < 4)
    best, chosen = luck.masked_fill(keys >= kv_len, -math.inf).topk(width)
    chosen = chosen.masked_fill(best < 0, -1).gather(1, sampler.normal(len(rows), width).argsort()).int()
    chosen[2::7] = -1
    return chosen.view(len(q_lens), q_lens[0], width) if sampler.spec.form == "dense" else chosen
