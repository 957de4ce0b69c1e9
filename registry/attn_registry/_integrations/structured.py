"""Runs a call whose mask is known by its structure: as options, as varlen, or with a mask after all."""

import dataclasses
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from .._run.sequences import Sequences
from .._run.shortcuts import may_repeat, signature
from .._run.step import dense_extent
from ..toolkit import Call
from .site import Kind, Site
from .structure import Packing, Structure

# With so few queries, gathering the keys costs more than attending to them.
_FEW_QUERIES = 16
# Where one backend has both forms, packing pays from about this many scores in a sequence.
_MANY_SCORES = 256 * 256


def attend_structured(
    site: Site,
    call: Call,
    structure: Structure,
    scale: float | None,
    softcap: float | None,
    dense_mask: Callable[[], Tensor],
) -> Tensor:
    whole, keys = call, structure.keys
    if keys != slice(0, call.k.shape[1]):
        call = dataclasses.replace(call, k=call.k[:, keys], v=call.v[:, keys])
    shapes = None if call.sinks is not None or call.dropout else signature(call.q, call.k, call.v)
    if (route := structure.routes.get(key := (site, shapes, scale, softcap))) is not None:
        call.mask = structure.key_mask
        out: Tensor = route.run(call)[0]
        return out

    kind = Kind.of(call, structure.causal, scale, softcap, structure.cutting_window)
    if structure.sequences is not None:
        if site.choice(kind._replace(form="varlen"), call.q.device) or not site.choice(_masked(kind), call.q.device):
            assert structure.packing is not None
            return _attend_packed(site, kind, call, structure, structure.packing)
        whole.mask = dense_mask()
        return site.attend(Kind.of(whole, False, scale, softcap), whole)
    if structure.key_mask is None:
        return site.attend(kind, call)
    if _prefers_packing(site, kind, call) and structure.packing is not None:
        return _attend_packed(site, kind, call, structure, structure.packing)
    call.mask = structure.key_mask
    out = site.attend(kind := _masked(kind), call)
    if shapes is not None and not call.q.is_meta:
        route = site.binder(kind).bind(call.q.device, call.q.dtype).route(dense_extent(call.q, call.k, call.mask))
        structure.routes[key] = route if may_repeat(route, call) else None
    return out


def _masked(kind: Kind) -> Kind:
    return kind._replace(needs=(*kind.needs, "mask"))


def _prefers_packing(site: Site, kind: Kind, call: Call) -> bool:
    masked, packed = (site.choice(each, call.q.device) for each in (_masked(kind), kind._replace(form="varlen")))
    if masked is None or packed is None:
        return masked is None
    q_len, kv_len = call.q.shape[1], call.k.shape[1]
    if packed.pin == masked.pin:
        return q_len > _FEW_QUERIES and q_len * kv_len >= _MANY_SCORES
    # Another backend has the packed form: one that ranks higher, or that the user put first.
    return q_len > _FEW_QUERIES or packed.source != "automatic"


def _attend_packed(site: Site, kind: Kind, call: Call, structure: Structure, packing: Packing) -> Tensor:
    q = call.q.flatten(0, 1)
    k, v = (each.flatten(0, 1) if packing.keys is None else each[packing.keys] for each in (call.k, call.v))
    out = None
    for at, part in enumerate(packing.parts):
        own = kind._replace(form="varlen", causal=part.causal)
        if (key := (site, own, at)) not in structure.plans:
            q_lens, kv_lens = (
                tuple(b - a for a, b in pairwise(each)) for each in (part.cu_seqlens_q, packing.cu_seqlens_k)
            )
            structure.plans[key] = site.plan(own, Sequences(q_lens, kv_lens), q.device)
        rows = q if part.rows is None else q.index_select(0, part.rows)
        result = site.attend(own, dataclasses.replace(call, q=rows, k=k, v=v), structure.plans[key])
        if part.rows is not None:
            out = result.new_zeros((len(q), *result.shape[1:])) if out is None else out
            result = out.index_copy_(0, part.rows, result)
    return result.reshape(*call.q.shape[:2], *result.shape[1:])
