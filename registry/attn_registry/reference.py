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
    spans: Sequence[Any] | None = None,
    key_indices: Tensor | None = None,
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
        spans: Each sequence's ranges of keys whose tokens see each other.
        key_indices: (B, Lq, n) positions that each query may see.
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
    apart = torch.ones(batch, 1, q_len, len(key), dtype=torch.bool)
    for row, own in enumerate(() if spans is None else spans):
        for start, end in () if own is None else own:
            apart[row] &= ~((start <= position) & (position < end) & (start <= key) & (key < end))
    if causal:
        scores = scores.masked_fill((key > position) & apart, -math.inf)
    if left is not None:
        scores = scores.masked_fill((key < position - left) & apart, -math.inf)
    if right is not None:
        scores = scores.masked_fill((key > position + right) & apart, -math.inf)
    if key_indices is not None:
        selected = torch.zeros_like(apart)
        for row, query in itertools.product(range(batch), range(q_len)):
            selected[row, 0, query] = torch.isin(key, key_indices[row, query].cpu())
        scores = scores.masked_fill(~selected, -math.inf)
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
    spans: Sequence[Any] | None = None,
    tree: Sequence[Any] | None = None,
    key_indices: Tensor | None = None,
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
        spans: Each sequence's ranges of keys whose tokens see each other.
        tree: For each sequence, its queries' parents, or None.
        key_indices: (T, n) positions in its sequence that each query may see.
        **options: Those of `attention`.

    Returns:
        `(out, lse)` of (T, H, Dv) and (T, H), in float64 on the CPU.
    """
    results = []
    for at, (queries, keys) in enumerate(zip(_slices(cu_seqlens_q), _slices(cu_seqlens_k), strict=True)):
        if delimiters is not None:
            options["mask"] = _items(delimiters[at], len(q[queries]), len(k[keys]))
        own = q[None, queries], k[None, keys], v[None, keys]
        selected = None if key_indices is None else key_indices[None, queries]
        if tree is not None and tree[at] is not None and len(tree[at]):
            results += _paths(*own, tree[at], selected, options)
        else:
            results.append(
                attention(*own, spans=None if spans is None else [spans[at]], key_indices=selected, **options)
            )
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
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    latent: bool = False,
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
        k_scale: A stored key times this is the real one. A tensor has one value, or one for each KV head.
        v_scale: The same for the values.
        latent: The values are the first Dv columns of `k_cache`, and a `v_scale` of 1 stands for `k_scale`.
        delimiters: As in `varlen_attention`.
        causal: By default, True.
        **options: The others of `varlen_attention`.

    Returns:
        `(out, lse)` of (T, H, Dv) and (T, H), in float64 on the CPU.
    """
    size = k_cache.shape[1]
    lengths = [int(length) for length in kv_lens]
    pages = [int(page_table[row][token // size]) for row, length in enumerate(lengths) for token in range(length)]
    slots = [token % size for length in lengths for token in range(length)]
    if latent:
        v_cache = k_cache[..., : v_cache.shape[-1]]
        v_scale = v_scale if isinstance(v_scale, Tensor) or v_scale != 1 else k_scale
    k_scale, v_scale = (
        _exact(each).reshape(-1, 1) if isinstance(each, Tensor) else each for each in (k_scale, v_scale)
    )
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


def _paths(
    q: Tensor, k: Tensor, v: Tensor, parents: Sequence[int], key_indices: Tensor | None, options: dict[str, Any]
) -> list[tuple[Tensor, Tensor]]:
    """Each token of a tree by itself, as the last of a sequence whose only new tokens are its path."""
    prefix, results = k.shape[1] - q.shape[1], []
    for token in range(q.shape[1]):
        path = [token]
        while parents[path[0]] >= 0:
            path.insert(0, int(parents[path[0]]))
        keys = [*range(prefix), *(prefix + each for each in path)]
        mask = None if key_indices is None else torch.isin(torch.tensor(keys), key_indices[0, token].cpu())
        results.append(attention(q[:, [token]], k[:, keys], v[:, keys], **options, mask=mask))
    return results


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


def _slices(offsets: Tensor | Sequence[int]) -> list[slice]:
    return [slice(int(start), int(end)) for start, end in itertools.pairwise(offsets)]
