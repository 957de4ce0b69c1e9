"""Runs a call whose mask is known by its structure: as options, as varlen, or with a mask after all."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from .._batch.sequences import HostSequences, read_on_host
from .._data.selection import Selection
from .._data.spec import Spec
from .._run.binding.inferred import SpecKey
from .._run.planning.plan import Plan
from ..toolkit import Call
from .component import Component
from .spans import among
from .structure import Packing, Part, Structure

# With so few queries, gathering the keys costs more than attending to them.
_FEW_QUERIES = 16
# Where one backend has both forms, packing pays from about this many scores in a sequence.
_MANY_SCORES = 256 * 256


def attend_structured(
    component: Component,
    call: Call,
    structure: Structure,
    scoring: Mapping[str, Any],
) -> Tensor:
    """`scoring` has the options that a mask does not hold, such as the scale."""
    whole, keys, spans = call, structure.keys, structure.spans
    if spans is None:
        return _attend_masked(component, whole, structure, scoring)
    if keys != slice(0, call.k.shape[1]):
        call = dataclasses.replace(call, k=call.k[:, keys], v=call.v[:, keys])
    options = {**scoring, **structure.options, **({"needs": ("spans",)} if spans else {})}

    if structure.needs_varlen:
        masked, packed = _choices(component, call, options)
        if (packed or not masked) and structure.packing is not None:
            return _attend_packed(component, call, options, structure, structure.packing)
        return _attend_masked(component, whole, structure, scoring)
    if structure.key_mask is not None:
        masked, packed = _choices(component, call, options)
        if (packed or not spans) and _prefers_packing(call, masked, packed) and structure.packing is not None:
            return _attend_packed(component, call, options, structure, structure.packing)
        call.mask = structure.key_mask
    if not spans:
        return component.attend(call, options)
    if not component.can(call, options):
        return _attend_masked(component, whole, structure, scoring)
    sequences = partial(read_on_host, spans=among(spans, keys.start))
    return component.attend(call, options, _plan(component, call, options, structure, sequences))


def _attend_masked(component: Component, call: Call, structure: Structure, scoring: Mapping[str, Any]) -> Tensor:
    if "mask" not in structure.plans:
        structure.plans["mask"] = structure.mask(call.q.device, len(call.q))
    call.mask = structure.plans["mask"]
    return component.attend(call, {"causal": False, **scoring})


def _plan(
    component: Component,
    call: Call,
    options: Mapping[str, Any],
    structure: Structure,
    sequences: Callable[[Spec], HostSequences],
    part: int = 0,
) -> Plan:
    """One for all layers of a kind."""
    layer = component.layer_for(call, options)
    # A structure may outlast a step, and a plan holds that step's metadata.
    metadata, plan = structure.plans.get((layer, part), (None, None))
    if metadata is not component.metadata:
        plan = component.plan(call, options, sequences(layer.spec))
        structure.plans[layer, part] = component.metadata, plan
    found: Plan = plan
    return found


def _choices(component: Component, call: Call, options: Mapping[str, Any]) -> tuple[Selection | None, Selection | None]:
    """For the call with a mask, and for it packed."""
    # Under autocast, the rotary embedding may have widened q.
    key = SpecKey.of(call, options)._replace(dtype=call.v.dtype)
    masked = key._replace(needs=(*key.needs, "mask"))
    packed = key._replace(options=(*key.options, ("form", "varlen")))
    return component.choice(masked, call.q.device), component.choice(packed, call.q.device)


def _prefers_packing(call: Call, masked: Selection | None, packed: Selection | None) -> bool:
    if masked is None or packed is None:
        return masked is None
    q_len, kv_len = call.q.shape[1], call.k.shape[1]
    if packed.pin == masked.pin:
        return q_len > _FEW_QUERIES and q_len * kv_len >= _MANY_SCORES
    # Another backend has the packed form: one that ranks higher, or that the user put first.
    return q_len > _FEW_QUERIES or packed.source != "automatic"


def _attend_packed(
    component: Component, call: Call, options: Mapping[str, Any], structure: Structure, packing: Packing
) -> Tensor:
    q = call.q.flatten(0, 1)
    k, v = (each.flatten(0, 1) if packing.keys is None else each[packing.keys] for each in (call.k, call.v))
    out = None
    for at, part in enumerate(packing.parts):
        own = {**options, "form": "varlen", "causal": part.causal}
        packed = dataclasses.replace(call, q=q if part.rows is None else q.index_select(0, part.rows), k=k, v=v)
        plan = _plan(component, packed, own, structure, partial(_packed_sequences, structure, packing, part), at)
        result = component.attend(packed, own, plan)
        if part.rows is not None:
            out = result.new_zeros((len(q), *result.shape[1:])) if out is None else out
            result = out.index_copy_(0, part.rows, result)
    return result.reshape(*call.q.shape[:2], *result.shape[1:])


def _packed_sequences(structure: Structure, packing: Packing, part: Part, spec: Spec) -> HostSequences:
    spans, keep = structure.spans, structure.key_mask
    spans = among(spans, structure.keys.start, keep[:, 0, 0]) if spans and keep is not None else None
    return read_on_host(spec, cu_seqlens_q=list(part.cu_seqlens_q), cu_seqlens_k=packing.cu_seqlens_k, spans=spans)
