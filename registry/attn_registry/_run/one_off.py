"""Calls without a layer. Each reads its spec off its arguments, and the choice for that spec is cached."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._batch.integers import Ints, SpansLike, Table, TreeLike
from .._select.parsing import RequestLike
from ..toolkit import Call
from .binding.inferred import layers_in_force
from .calling.attend import attend, attend_cached
from .one_off_layer import inferred_layer as inferred_layer
from .one_off_layer import layer_in_force, plan_of
from .one_off_op import can_trace, traced_one_off

P = ParamSpec("P")
WindowLike = Sequence[int | None] | None

_WHY_UNTRACED = "this attention call reads the settings in force, and no op can carry its arguments"


def untraced(function: Callable[P, Any]) -> Callable[P, Any]:
    """A graph would keep the settings of its first call for ever, so a call that has no op breaks it instead."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(function, reason=_WHY_UNTRACED)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    spans: SpansLike | None = None,
    key_indices: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over a batch of sequences of equal lengths.

    Query `i` sits at position `p = i + Lk - Lq` among the keys. A query that sees no key gives 0.

    Args:
        q: (B, Lq, H, D) queries. Strided views are fine, here and for `k` and `v`.
        k: (B, Lk, Hkv, D) keys. Query head `h` reads KV head `h // (H / Hkv)`.
        v: (B, Lk, Hkv, Dv) values.
        mask: Boolean (True attends) or additive, broadcastable to (B, H, Lq, Lk), on top of the other rules.
        spans: Each sequence's half-open (start, end) ranges of keys whose tokens see each other both ways.
        key_indices: (B, Lq, n) positions that each query may see, without repeats, and padded with -1.
        dropout: The share of attention weights to drop.
        causal: A query sees no key after `p`. By default, False.
        scale: The factor for `q . k`; by default `1 / sqrt(D)`.
        window: `(left, right)` keeps keys `p - left` to `p + right`, both included. A side of None is unbounded.
        chunk: A query sees key `j` only if `j // chunk == p // chunk`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: (H,) logits that join the softmax's denominator.
        alibi_slopes: (H,) slopes; the score for key `j` falls by `slope * abs(p - j)`.
        return_lse: Also return the log-sum-exp of the scores.
        backend: A name, or a chain such as "triton/auto". By default, the settings in force decide.

    Returns:
        The (B, Lq, H, Dv) output; or `(out, lse)`, with a float32 (B, Lq, H) LSE in natural log.

    Raises:
        NoBackendError: No backend that the request accepts can serve this call.
        AttentionError: An argument has the wrong shape, dtype, device or value.
    """
    options = ("causal", "scale", "window", "chunk", "softcap"), (causal, scale, window, chunk, softcap)
    # The way through `_attend` would cost any other call a microsecond.
    if spans is not None or is_dynamo_compiling():
        call = Call(q, k, v, mask, sinks, alibi_slopes, return_lse, dropout, key_indices=key_indices)
        return _attend(call, dict(zip(*options, strict=True)), backend, **({} if spans is None else {"spans": spans}))
    tensors, scalars = (mask, sinks, alibi_slopes, key_indices, None, None), (return_lse, dropout, 1.0, 1.0)
    return attend_cached(layers_in_force(backend), q, k, v, tensors, scalars, options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Ints,
    cu_seqlens_k: Ints,
    *,
    spans: SpansLike | None = None,
    dropout: float = 0.0,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over sequences of any lengths, packed end to end. Each sequence is attended as by `attention`.

    Args:
        q: (T, H, D) queries.
        k: (Tk, Hkv, D) keys.
        v: (Tk, Hkv, Dv) values.
        cu_seqlens_q: (B + 1,) offsets of the sequences' queries, from 0 to T: a list, or an int32 or int64 tensor.
        cu_seqlens_k: (B + 1,) offsets of their keys, from 0 to Tk.
        spans: Each sequence's half-open (start, end) ranges of keys whose tokens see each other both ways.
        dropout: The share of attention weights to drop.
        causal: A query sees no key after its own position. By default, False.
        scale: The factor for `q . k`; by default `1 / sqrt(D)`.
        window: `(left, right)`: how many keys a query sees on each side of its position.
        chunk: A query sees only the keys in its own run of this many positions.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: (H,) logits that join the softmax's denominator.
        alibi_slopes: (H,) slopes of the ALiBi bias.
        return_lse: Also return the log-sum-exp of the scores.
        backend: A name, or a chain such as "triton/auto". By default, the settings in force decide.

    Returns:
        The (T, H, Dv) output; or `(out, lse)`, with a float32 (T, H) LSE in natural log.

    Raises:
        NoBackendError: No backend that the request accepts can serve this call.
        AttentionError: An argument has the wrong shape, dtype, device or value.
    """
    call = Call(q, k, v, None, sinks, alibi_slopes, return_lse, dropout)
    options = {"form": "varlen", "causal": causal, "scale": scale, "window": window, "chunk": chunk, "softcap": softcap}
    return _attend(call, options, backend, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, spans=spans)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Table,
    kv_lens: Ints,
    cu_seqlens_q: Ints | None = None,
    *,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    delimiters: Table | None = None,
    spans: SpansLike | None = None,
    tree: TreeLike | None = None,
    key_indices: Tensor | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over a paged cache, which already holds the new tokens. Each request is attended as by `attention`.

    Args:
        q: (T, H, D) queries of the new tokens.
        k_cache: (pages, page_size, Hkv, D) keys, in q's dtype or in fp8.
        v_cache: (pages, page_size, Hkv, Dv) values. A view of the first columns of `k_cache` makes it a latent
            cache, which takes a `scale`.
        page_table: (B, max_pages) page ids, as a tensor or as lists of any lengths. Unused entries are never read.
        kv_lens: (B,) keys of each request, with the new tokens counted.
        cu_seqlens_q: (B + 1,) offsets of the requests' queries, from 0 to T. Without it, each has one query.
        k_scale: For an fp8 cache: a stored key times this is the real one. It may be a tensor of one value or (Hkv,).
        v_scale: The same for the values. With a latent cache, the default stands for `k_scale`.
        delimiters: For multi-item scoring: each request's positions of the tokens that start an item. An item sees
            the prefix and itself, and a delimiter sees the prefix alone.
        spans: Each request's half-open (start, end) ranges of keys whose tokens see each other both ways.
        tree: For each request, each new token's parent among the new tokens, or -1; None is a plain chain.
        key_indices: (T, n) positions in its request that each query may see, without repeats, and padded with -1.
        causal: A query sees no key after its own position. By default, True.
        scale: The factor for `q . k`; by default `1 / sqrt(D)`.
        window: `(left, right)`: how many keys a query sees on each side of its position.
        chunk: A query sees only the keys in its own run of this many positions.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: (H,) logits that join the softmax's denominator.
        alibi_slopes: (H,) slopes of the ALiBi bias.
        return_lse: Also return the log-sum-exp of the scores.
        backend: A name, or a chain such as "triton/auto". By default, the settings in force decide.

    Returns:
        The (T, H, Dv) output; or `(out, lse)`, with a float32 (T, H) LSE in natural log.

    Raises:
        NoBackendError: No backend that the request accepts can serve this call.
        AttentionError: An argument has the wrong shape, dtype, device or value, such as a page id past the cache.
    """
    scales: tuple[Any, Any] = (k_scale, v_scale)
    call = Call(q, k_cache, v_cache, None, sinks, alibi_slopes, return_lse, 0.0, *scales, key_indices=key_indices)
    form = "decode" if cu_seqlens_q is None and delimiters is None and spans is None and tree is None else "prefill"
    options = {"form": form, "causal": causal, "scale": scale, "window": window, "chunk": chunk, "softcap": softcap}
    step = {"page_table": page_table, "kv_lens": kv_lens, "cu_seqlens_q": cu_seqlens_q}
    return _attend(call, options, backend, **step, delimiters=delimiters, spans=spans, tree=tree)


def _attend(call: Call, options: dict[str, Any], backend: RequestLike, **step: Any) -> Any:
    if not is_dynamo_compiling():
        layer = layer_in_force(call, options, backend, step)
        return attend(layer, call, plan_of(layer, step))
    if can_trace([backend, *options.values(), *step.values()]):
        return traced_one_off(call, options, backend, step)
    return untraced(_attend)(call, options, backend, **step)
