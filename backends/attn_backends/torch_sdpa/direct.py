"""The commonest CPU calls, straight to the kernel. In decode, choosing a path would cost as much as attending."""

from functools import partial

import torch
from torch import Tensor
from torch import _scaled_dot_product_flash_attention_for_cpu as flash
from torch.nn.functional import scaled_dot_product_attention

from attn_registry import Spec
from attn_registry.toolkit import Call, Shortcut

from .dense import streams

_HANDLED = {"causal", "gqa", "mask", "grad", "bias_grad", "deterministic", "cuda_graph"}


def suits_direct(spec: Spec) -> bool:
    return spec.features <= _HANDLED


def direct_way(spec: Spec, call: Call) -> Shortcut | None:
    """For calls like this one. None where the general path is needed."""
    q, k, v, mask, scale, causal = call.q, call.k, call.v, call.mask, spec.scale, spec.causal
    (batch, q_len, heads, size), (_, kv_len, kv_heads, _) = q.shape, k.shape
    # The kernel would misread any other stride, with no error.
    if not q.is_cpu or q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    if min(q.stride(1), q.stride(2), k.stride(1), v.stride(1)) < size:
        return None
    if q_len == 1:
        if (mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1)) or streams(
            kv_len, kv_heads * size, k.dtype
        ):
            return None
        shape, folded = q.shape, (batch, kv_heads, heads // kv_heads, size)

        def one_query(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = q.reshape(folded), k.transpose(1, 2), v.transpose(1, 2)
            if mask is None:
                return flash(q, k, v, scale=scale)[0].reshape(shape)
            return scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(shape)

        return one_query
    if mask is not None or (q_len != kv_len and (causal or heads != kv_heads)):
        return None

    # Parsing arguments that only repeat their defaults would be a fiftieth of a small call.
    kernel = partial(flash, is_causal=causal, scale=scale) if causal or scale is not None else flash

    def several_queries(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))[0].transpose(1, 2)

    return several_queries
