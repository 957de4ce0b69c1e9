"""Calls without a layer. Each reads its spec off its arguments, and the choice for that spec is cached."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.frozen import freeze
from .._data.spec import FP8_DTYPES, Spec
from .._select.config import environment
from .._select.parsing import RequestLike
from .._select.request import capture_request
from .._select.scope import current_scope
from ..toolkit import Call
from .binder import Binder, binder_for
from .call import attend
from .checks import check_query_dtype, check_ranks
from .dtypes import TORCH_DTYPES
from .plan import Plan
from .sequences import Ints, Table, read_sequences
from .shortcuts import signature

P = ParamSpec("P")
WindowLike = Sequence[int | None] | None

_FP8 = {TORCH_DTYPES[name]: name for name in FP8_DTYPES}


def untraced(function: Callable[P, Any]) -> Callable[P, Any]:
    """A graph would keep the settings of its first call for ever, so these calls break it instead."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():
            reason = "one-off attention calls read the settings in force; use attn_registry.Attention"
            return torch.compiler.disable(function, reason=reason)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over (batch, length, heads, head size) tensors. Returns the output, or `(out, lse)`."""
    key = None
    if mask is sinks is alibi_slopes is None and not (return_lse or dropout) and (shapes := signature(q, k, v)):
        scope = current_scope()
        key = (shapes, causal, scale, window, softcap, backend, scope.registry._catalog(), environment())
        try:
            if (known := scope.shortcuts.get(key)) is not None:
                return known.run(q, k, v)
        except TypeError:
            key = None  # A list is no key.
    call = Call(q, k, v, mask, sinks, alibi_slopes, return_lse, dropout)
    return _dense(call, key, causal, scale, window, softcap, backend)


@untraced
def _dense(call: Call, key: tuple[Any, ...] | None, *options: Any) -> Any:
    binder = binder_of_call("dense", call, *options)
    result = attend(binder, call, None)
    if key is not None and (known := binder.shortcuts.get(key[0])) is not None:
        current_scope().shortcuts.put(key, known)
    return result


@untraced
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Ints,
    cu_seqlens_k: Ints,
    *,
    dropout: float = 0.0,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over sequences packed as (tokens, heads, head size). The offsets run from 0 to the total."""
    call = Call(q, k, v, None, sinks, alibi_slopes, return_lse, dropout)
    binder = binder_of_call("varlen", call, causal, scale, window, softcap, backend)
    sequences = read_sequences(binder.spec, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return attend(binder, call, Plan(binder, sequences, None, None))


@untraced
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Table,
    kv_lens: Ints,
    cu_seqlens_q: Ints | None = None,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    delimiters: Table | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention over caches of (pages, page size, heads, head size). `kv_lens` counts the new tokens too.

    Without `cu_seqlens_q`, each request has one query.

    `delimiters` scores several items after one prefix. It lists, for each request, the positions of the tokens
    that start an item. An item sees the prefix and itself; a delimiter sees the prefix alone.
    """
    call = Call(q, k_cache, v_cache, None, sinks, alibi_slopes, return_lse, 0.0, k_scale, v_scale)
    form = "decode" if cu_seqlens_q is None and delimiters is None else "prefill"
    binder = binder_of_call(form, call, causal, scale, window, softcap, backend, delimiters is not None)
    sequences = read_sequences(
        binder.spec, delimiters, page_table=page_table, kv_lens=kv_lens, cu_seqlens_q=cu_seqlens_q
    )
    return attend(binder, call, Plan(binder, sequences, None, None))


def binder_of_call(
    form: str,
    call: Call,
    causal: bool | None,
    scale: float | None,
    window: WindowLike,
    softcap: float | None,
    backend: RequestLike,
    multi_item: bool = False,
) -> Binder:
    q, k, v = call.q, call.k, call.v
    check_ranks(form, q, k, v)
    scope = current_scope()
    catalog = scope.registry._catalog()
    paged = form in ("prefill", "decode")
    needs = (*needs_of(call), "multi_item") if multi_item else needs_of(call)
    sizes = (q.shape[-2], q.shape[-1], k.shape[-2], v.shape[-1], k.shape[1] if paged else None)
    options = (causal, scale, window, softcap, call.dropout, backend)
    if isinstance(window, list) or isinstance(backend, list):
        options = freeze(options)
    key = (catalog, environment(), form, q.dtype, k.dtype, sizes, needs, options)
    try:
        binder: Binder | None = scope.memo.get(key)
    except TypeError:
        binder = None  # Something is not hashable, and the checks below will say what.
    if binder is not None:
        return binder

    check_query_dtype(q.dtype)
    if 0 in sizes or sizes[0] % sizes[2]:
        raise AttentionError(
            f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}. The last two axes are (heads, head size): none "
            "may be 0, and q's heads must be a multiple of k's. If heads come before length, transpose them."
        )
    spec = Spec(
        form=form,
        dtype=q.dtype,
        num_heads=sizes[0],
        head_size=sizes[1],
        num_kv_heads=sizes[2],
        head_size_v=sizes[3],
        page_size=sizes[4],
        kv_dtype=_FP8.get(k.dtype) if paged else None,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        dropout=call.dropout,
        needs=needs,
    )
    binder = binder_for(scope.registry, spec, capture_request(catalog, backend))
    scope.memo.setdefault(key, binder)
    return binder


def needs_of(call: Call) -> tuple[str, ...]:
    needs: tuple[str, ...] = ("lse",) if call.return_lse else ()
    tracking = torch.is_grad_enabled()
    if tracking and (call.q.requires_grad or call.k.requires_grad or call.v.requires_grad):
        needs += ("grad",)
    for need, tensor in (("mask", call.mask), ("sinks", call.sinks), ("alibi", call.alibi_slopes)):
        if tensor is not None:
            needs += (need,)
            if tracking and getattr(tensor, "requires_grad", False):
                needs += ("grad" if need == "sinks" else "bias_grad",)
    return needs
