"""The drop-in for torch's SDPA."""

import warnings

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .._data.errors import AttentionWarning
from .._run.one_off import attention
from .sdpa import sdpa, why_only_torch_can
from .sdpa_checks import check_mask_with_causal
from .sdpa_mode import attend_in_force


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for torch's function of this name, on the backend that the settings in force choose.

    Unlike `attention`, it has torch's layout and torch's causal rule. Nested and distributed tensors, and calls under a
    `torch.func` transform, go to torch's own function with an `AttentionWarning`. In an enabled model, it follows
    the handle.

    Args:
        query: (..., H, L, D). All but the last two axes broadcast, here and for `key` and `value`.
        key: (..., H, S, D).
        value: (..., H, S, Dv).
        attn_mask: Boolean (True attends) or additive, broadcastable to (..., H, L, S); or a bias from
            `torch.nn.attention.bias`.
        dropout_p: The share of attention weights to drop, whether or not a model is training.
        is_causal: Query `i` sees keys 0 to `i`: aligned top-left.
        scale: The factor for `query . key`; by default `1 / sqrt(D)`.
        enable_gqa: The heads of `key` and `value` may be divisors of the query's.

    Returns:
        The (..., H, L, Dv) output.

    Raises:
        NoBackendError: No backend that the settings accept can serve this call.
        AttentionError: torch's function would refuse the arguments. It is a `RuntimeError` too.
    """
    if cause := why_only_torch_can(query, key, value):
        if not is_compiling():
            warnings.warn(f"This call goes to torch's own attention: {cause}.", AttentionWarning, stacklevel=2)
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if is_causal is True and type(attn_mask) is Tensor and attn_mask.ndim > 1:
        check_mask_with_causal(query, key, value, attn_mask, dropout_p, enable_gqa)
    attend = attend_in_force() or _one_off
    return sdpa(attend, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _one_off(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float, scale: float | None
) -> Tensor:
    out: Tensor = attention(q, k, v, mask=mask, causal=causal, dropout=dropout, scale=scale)
    return out
