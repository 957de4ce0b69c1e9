"""Ulysses and ring attention as single calls. A slice of the sequence goes in, and that slice comes out."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._data.spec import Spec
from .._data.text import one_of
from .._registry.registry import Registry
from .._run.binding.inferred import layers_in_force
from .._run.one_off import WindowLike, untraced
from .._select.parsing import RequestLike
from .._select.request import Request
from ..toolkit import Call
from ._layout import LAYOUTS
from ._mesh import Axis, Mesh
from ._sequence import Scheme, ShardedCall


@untraced
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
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
    """Attention by an all-to-all between sequence and heads. The ranks' slices follow each other in order.

    Args:
        q: (B, this rank's Lq, H, D) queries. The ranks' lengths may differ.
        k: (B, this rank's Lk, Hkv, D) keys.
        v: (B, this rank's Lk, Hkv, Dv) values.
        group: The process group; by default, the world.
        causal: As in `attn_registry.attention`, with positions in the whole sequence; so are all that follow.
        scale: The factor for `q . k`.
        window: How many keys a query sees to its (left, right).
        chunk: A query sees only its own run of this many positions.
        softcap: The bound on the scores.
        sinks: (H,) sink logits.
        alibi_slopes: (H,) ALiBi slopes.
        return_lse: Also return the log-sum-exp.
        backend: The request. The ranks agree on a backend that suits them all.

    Returns:
        The output for this rank's q; or `(out, lse)`. It is differentiable.

    Raises:
        AttentionError: On every rank, if one's call is malformed or differs from the others', or no backend suits all.
    """
    call = Call(q, k, v, None, sinks, alibi_slopes, return_lse)
    options = {"causal": causal, "scale": scale, "window": window, "chunk": chunk, "softcap": softcap}
    return _attend(Scheme(Mesh(ulysses=Axis.of(group)), "contiguous"), call, options, backend)


@untraced
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: str = "contiguous",
    causal: bool | None = None,
    scale: float | None = None,
    window: WindowLike = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention in which keys and values travel between the ranks.

    Args:
        q: (B, this rank's Lq, H, D) queries. The ranks' lengths may differ.
        k: (B, this rank's Lk, Hkv, D) keys.
        v: (B, this rank's Lk, Hkv, Dv) values.
        group: The process group; by default, the world.
        layout: How `shard` cut the sequence: "contiguous", or "zigzag", which balances causal work.
        causal: As in `attn_registry.attention`, with positions in the whole sequence; so are all that follow.
        scale: The factor for `q . k`.
        window: How many keys a query sees to its (left, right).
        softcap: The bound on the scores.
        sinks: (H,) sink logits.
        alibi_slopes: Refused on more than one rank.
        return_lse: Also return the log-sum-exp.
        backend: The request. The ranks agree on a backend that suits them all.

    Returns:
        The output for this rank's q; or `(out, lse)`. It is differentiable.

    Raises:
        AttentionError: On every rank, if one's call is malformed or differs from the others', or no backend suits all.
    """
    scheme = Scheme(Mesh(ring=Axis.of(group)), one_of("layout", layout, LAYOUTS))
    options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    return _attend(scheme, Call(q, k, v, None, sinks, alibi_slopes, return_lse), options, backend)


def _attend(scheme: Scheme, call: Call, options: dict[str, Any], backend: RequestLike) -> Tensor | tuple[Tensor, ...]:
    def describe(call: Call) -> tuple[Registry, Request, Spec]:
        layer = layers_in_force(backend).layer_for(call, options)
        return layer.registry, layer.request, layer.spec

    # A malformed q is this rank's own fault, which the others are told of later.
    if getattr(call.q, "ndim", 0) == 4:
        scheme.refuse(call.q.shape[2], [] if call.alibi_slopes is None else ["alibi"])
    results, _ = ShardedCall(scheme, call).run(describe)
    return tuple(results) if call.return_lse else results[0]
