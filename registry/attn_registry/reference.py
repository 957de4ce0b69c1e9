"""Attention as its definition says, in float64: slow, plain, and sharing no code with any backend.

The functions take the arguments of the one-off calls, and always return `(out, lse)` in float64 on the CPU.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["attention", "paged_attention", "varlen_attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense attention by its definition.

    Args:
        q: (B, Lq, H, D) queries.
        k: (B, Lk, Hkv, D) keys.
        v: (B, Lk, Hkv, Dv) values.
        mask: As in `attn_registry.attention`, like all that follow.
        causal: A query sees no key after its position.
        scale: The factor for `q . k`.
        window: How many keys a query sees to its (left, right).
        chunk: A query sees only its own run of this many positions.
        softcap: The bound on the scores.
        sinks: (H,) sink logits.
        alibi_slopes: (H,) ALiBi slopes.

    Returns:
        `(out, lse)` of (B, Lq, H, Dv) and (B, Lq, H), in float64 on the CPU. Both are differentiable.
    """
    q, k, v = _exact(q), _exact(k), _exact(v)
    batch, q_len, heads, head_size = q.shape
    kv_head = torch.arange(heads) // (heads // k.shape[2])
    position = torch.arange(q_len)[:, None] + k.shape[1] - q_len
    key = torch.arange(k.shape[1])

    scores = torch.einsum("bihd,bjhd->bhij", q, k[:, :, kv_head])
    scores = scores * (1 / math.sqrt(head_size) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - _exact(alibi_slopes)[:, None, None] * (position - key).abs()
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask.cpu(), -math.inf)
    elif mask is not None:
        scores = scores + _exact(mask)
    left, right = window or (None, None)
    if causal:
        scores = scores.masked_fill(key > position, -math.inf)
    if left is not None:
        scores = scores.masked_fill(key < position - left, -math.inf)
    if right is not None:
        scores = scores.masked_fill(key > position + right, -math.inf)
    if chunk is not None:
        scores = scores.masked_fill(key // chunk != position // chunk, -math.inf)

    # A sink is one more key, whose value is zero.
    sink = torch.full((heads,), -math.inf, dtype=torch.float64) if sinks is None else _exact(sinks)
    scores = torch.cat([scores, sink[:, None, None].expand(batch, heads, q_len, 1)], dim=-1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :-1]
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v[:, :, kv_head]), lse.transpose(1, 2)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int],
    *,
    delimiters: Tensor | Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Packed attention, one sequence at a time.

    Args:
        q: (T, H, D) queries.
        k: (Tk, Hkv, D) keys.
        v: (Tk, Hkv, Dv) values.
        cu_seqlens_q: (B + 1,) offsets of the queries.
        cu_seqlens_k: (B + 1,) offsets of the keys.
        delimiters: For multi-item scoring, each sequence's positions of the tokens that start an item.
        **options: Those of `attention`.

    Returns:
        `(out, lse)` of (T, H, Dv) and (T, H), in float64 on the CPU.
    """
    results = []
    for at, (queries, keys) in enumerate(zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True)):
        if delimiters is not None:
            options["mask"] = _items(delimiters[at], len(q[queries]), len(k[keys]))
        results.append(attention(q[None, queries], k[None, keys], v[None, keys], **options))
    results = results or [attention(q[None], k[None], v[None], **options)]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results])


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | Sequence[Sequence[int]],
    kv_lens: Tensor | Sequence[int],
    cu_seqlens_q: Tensor | Sequence[int] | None = None,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    delimiters: Tensor | Sequence[Sequence[int]] | None = None,
    causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Paged attention, by gathering each request's keys.

    Args:
        q: (T, H, D) queries.
        k_cache: (pages, page_size, Hkv, D) keys.
        v_cache: (pages, page_size, Hkv, Dv) values.
        page_table: (B, max_pages) page ids.
        kv_lens: (B,) keys of each request.
        cu_seqlens_q: (B + 1,) offsets of the queries. Without it, each request has one.
        k_scale: A stored key times this is the real one.
        v_scale: The same for the values.
        delimiters: As in `varlen_attention`.
        causal: By default, True.
        **options: The others of `attention`.

    Returns:
        `(out, lse)` of (T, H, Dv) and (T, H), in float64 on the CPU.
    """
    size = k_cache.shape[1]
    lengths = [int(length) for length in kv_lens]
    pages = [int(page_table[row][token // size]) for row, length in enumerate(lengths) for token in range(length)]
    slots = [token % size for length in lengths for token in range(length)]
    return varlen_attention(
        q,
        _exact(k_cache)[pages, slots] * k_scale,
        _exact(v_cache)[pages, slots] * v_scale,
        range(len(lengths) + 1) if cu_seqlens_q is None else cu_seqlens_q,
        [0, *itertools.accumulate(lengths)],
        causal=causal is not False,
        delimiters=delimiters,
        **options,
    )


def _items(delimiters: Tensor | Sequence[int], q_len: int, kv_len: int) -> Tensor:
    """Every token sees the prefix, and those of an item see each other. A delimiter belongs to no item."""
    starts = [int(each) for each in delimiters]
    item = [sum(start <= token for start in starts) for token in range(kv_len)]
    mask = torch.zeros(q_len, kv_len, dtype=torch.bool)
    for row, position in enumerate(range(kv_len - q_len, kv_len)):
        for key in range(position + 1):
            mask[row, key] = item[key] == 0 or (item[key] == item[position] and key not in starts)
    return mask


def _exact(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def _spans(offsets: Tensor | Sequence[int]) -> list[slice]:
    return [slice(int(start), int(end)) for start, end in itertools.pairwise(offsets)]
