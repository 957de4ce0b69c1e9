"""The commonest CPU calls, straight to SDPA. In a decode step, choosing a path would cost as much as attending."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_registry import Spec
from attn_registry.toolkit import Call

from .dense import streams

_BEYOND_SDPA = {"window", "softcap", "alibi", "sinks", "lse", "dropout", "head_size_v", "nonpositive_scale"}


def suits_direct(spec: Spec) -> bool:
    return spec.features.isdisjoint(_BEYOND_SDPA)


def attend_directly(spec: Spec, call: Call) -> Tensor | None:
    """None where the general path is needed."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    (batch, q_len, heads, size), (_, kv_len, kv_heads, _) = q.shape, k.shape
    # With any other stride, SDPA would fall to its math kernel.
    if not q.is_cpu or q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    if q_len == 1:
        if (mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1)) or streams(
            kv_len, kv_heads * size, k.dtype
        ):
            return None
        folded = q.reshape(batch, kv_heads, heads // kv_heads, size)
        return scaled_dot_product_attention(
            folded, k.transpose(1, 2), v.transpose(1, 2), mask, scale=spec.scale
        ).reshape(q.shape)
    if mask is not None or (q_len != kv_len and (spec.causal or heads != kv_heads)):
        return None
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, is_causal=spec.causal, scale=spec.scale, enable_gqa=heads != kv_heads)
    return out.transpose(1, 2)
