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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: RequestLike = None,
) -> Any:
    """Attention by an all-to-all between sequence and heads. The ranks' slices follow each other in order."""
    call = Call(q, k, v, None, sinks, alibi_slopes, return_lse)
    options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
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
    """Attention in which keys and values travel. The "zigzag" layout of `shard` balances causal work."""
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
