"""The two functions that Transformers calls, under the name that they are registered by."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from .._data.errors import AttentionError
from .._select.config import environment
from .._select.request import capture_request
from .._select.scope import current_scope
from ..toolkit import Call
from .component import Component, refuse_jit_tracing
from .mask_tensors import dense, structure_of
from .offsets import same_document, with_offsets
from .structure import Structure
from .structured import attend_structured
from .structured_op import traced_structured
from .transformers_layers import COMPONENT, FACTS, IMPLEMENTATION, LayerFacts, why_unreachable
from .transformers_masks import make_mask

# Transformers forwards many keywords that mean nothing to attention. These do, and we cannot honour them.
_REFUSED = frozenset({"head_mask", "indices", "block_indices", "block_table", "output_attentions"})
_UNSEEN = LayerFacts()
_REMEDY = "Disable the handle for this call, or use attn_implementation='eager'."


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    # Without a mask function of the same name, Transformers drops padding in silence.
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def _mask(**given: Any) -> Tensor | None:
    if cause := why_name_is_refused(config := given.get("config")):
        raise AttentionError(
            f"attn_implementation='{IMPLEMENTATION}' cannot serve a {type(config).__name__}: {cause}. Use 'eager'."
        )
    refuse_jit_tracing()
    return make_mask(**given)


def why_name_is_refused(config: object) -> str | None:
    """Loading accepts our name for any model. One that never calls us would read our mask wrongly, in silence."""
    cause: str | None = _why_at_trace_time(type(config).__module__)
    return cause


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_at_trace_time(config_module: str) -> str | None:
    return _why_no_model_of(config_module.replace(".configuration_", ".modeling_"))


@cache
def _why_no_model_of(module: str) -> str | None:
    found = vars(sys.modules[module]).values() if module in sys.modules else ()
    kinds = [
        each
        for each in found
        if isinstance(each, type) and issubclass(each, PreTrainedModel) and each.__module__ == module
    ]
    causes = [why_unreachable(kind) for kind in kinds]
    return causes[0] if causes and all(causes) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _component_in_force() -> Component:
    """For a model that was loaded under our name. It follows the settings, as a one-off call does."""
    scope = current_scope()
    catalog = scope.registry._catalog()
    component: Component = scope.memo.fetch(
        ("by name", catalog, environment()), lambda: Component(scope.registry, capture_request(catalog))
    )
    return component


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    attn_registry_paged: Callable[..., Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, size), and returns (batch, length, heads, size)."""
    refuse_jit_tracing()
    facts: LayerFacts = getattr(module, FACTS, _UNSEEN)
    for name, given in others.items():
        if name in _REFUSED and given is not None and given is not False:
            _refuse(module, name, facts)
    component: Component = getattr(module, COMPONENT, None) or _component_in_force()
    q, k, v, mask = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attention_mask
    call = Call(q, k, v, sinks=sinks if s_aux is None else s_aux, dropout=dropout)
    scoring = {"scale": scaling, "softcap": softcap}
    if attn_registry_paged is not None:
        call.mask = position_bias
        return attn_registry_paged((key, value), component, call, scoring), None
    if (indices := others.get("indices")) is not None and position_bias is None and indices.ndim == 3:
        # They say all that the mask does, causality, padding and packing included.
        call.key_indices, options = indices, {"causal": False, **scoring}
        if component.can(call, options):
            call.key_indices = _each_key_once(indices, k.shape[1])
            return component.attend(call, options).contiguous(), None
        call.key_indices = None
    offsets = None if cu_seq_lens_q is None else _offsets(module, facts, cu_seq_lens_q, cu_seq_lens_k)

    structure, certain = (None, True) if mask is None else structure_of(mask)
    plain = structure if certain and structure is not None and structure.is_plain() else None
    # A mask that hides nothing may have been sized for another layer's keys.
    if plain is not None and (not plain.causal or plain.q_len == q.shape[1] == k.shape[1] == plain.kv_len):
        mask, causal = None, plain.causal
    elif mask is None:
        causal = _causal_without_mask(module, facts, is_causal, q.shape[1])
    if mask is None:
        if offsets is None:
            uneven = causal and q.shape[1] > 1 and q.shape[1] != k.shape[1]
            call.mask = _drop_unwritten_slots(module, call, position_bias) if uneven else position_bias
            return component.attend(call, {"causal": causal, **scoring}).contiguous(), None
        mask, structure = None, Structure(causal, None, q.shape[1], k.shape[1])
    elif structure is not None and not _fits(structure, mask, q, k):
        structure = None
    return _attend_masked(component, call, scoring, mask, structure, certain, offsets, position_bias).contiguous(), None


def _each_key_once(indices: Tensor, kv_len: int) -> Tensor:
    """In Transformers' mask a repeat counts once, and an index past the keys is padding."""
    rows = indices.sort().values
    repeated = torch.nn.functional.pad(rows[..., 1:] == rows[..., :-1], (1, 0))
    return rows.masked_fill(repeated | (rows < 0) | (rows >= kv_len), -1)


def _fits(structure: Structure, mask: Tensor, q: Tensor, k: Tensor) -> bool:
    """A mask may be meant to broadcast."""
    lengths = structure.q_len == q.shape[1] and structure.kv_len == k.shape[1]
    return lengths and (structure.is_plain() or mask.shape[0] == q.shape[0])


def _attend_masked(
    component: Component,
    call: Call,
    scoring: dict[str, Any],
    mask: Tensor | None,
    structure: Structure | None,
    certain: bool,
    offsets: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
) -> Tensor:
    """By the mask's structure where that can say it all. Without `mask`, there is a structure."""
    compiling, exact = torch.compiler.is_compiling(), structure if certain else None
    if offsets is not None and exact is not None:
        exact = with_offsets(exact, *offsets, len(call.q))
    if exact is not None and exact.is_plain():
        call.mask = bias
        return component.attend(call, {"causal": exact.causal, **scoring})
    if bias is None and not compiling and exact is not None:
        return attend_structured(component, call, exact, scoring)
    # A mask from a compiled graph may also reach a layer that runs uncompiled, as under checkpointing.
    if bias is None and not torch.compiler.is_exporting():
        if exact is not None:
            return traced_structured(component, call, exact, scoring, None)
        if structure is not None and offsets is None:
            return traced_structured(component, call, structure, scoring, mask)

    if mask is None:
        assert structure is not None
        mask = structure.mask(call.q.device)
    mask = dense(mask) if offsets is None else _both(same_document(call.q, call.k, *offsets), dense(mask))
    call.mask = mask if bias is None else _both(mask, bias)
    return component.attend(call, {"causal": False, **scoring})


def _both(mask: Tensor, other: Tensor) -> Tensor:
    """Each is boolean or additive, and `other` is boolean only if `mask` is."""
    if mask.dtype != torch.bool:
        return mask + other
    return mask & other if other.dtype == torch.bool else torch.where(mask, other, -torch.inf)


def _refuse(module: nn.Module, name: str, facts: LayerFacts) -> None:
    if not (name == "indices" and facts.mask_holds_indices):
        raise AttentionError(
            f"{type(module).__name__} passed '{name}', which attn-registry does not implement. {_REMEDY}"
        )


def _offsets(module: nn.Module, facts: LayerFacts, of_q: Tensor, of_k: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if facts.offsets == "refuse":
        raise AttentionError(
            f"{type(module).__name__} attends from the decoder to the encoder, and one cu_seq_lens_q cannot describe "
            "both. Pad the batch instead of packing it."
        )
    return None if facts.offsets == "ignore" else (of_q, of_q if of_k is None else of_k)


def _causal_without_mask(module: nn.Module, facts: LayerFacts, is_causal: bool | None, q_len: int) -> bool:
    """Our mask function leaves out no mask that hides a key. So a flag counts only where no mask was asked for."""
    said = getattr(module, "is_causal", None) if is_causal is None else is_causal
    if q_len == 1:
        # One query sees every key either way, and the flag keeps it on the kind of layer that is already bound.
        return bool(said)
    if facts.unmasked_sees_all or (said is None and facts.cross):
        return False
    if said is None:
        raise AttentionError(
            f"{type(module).__name__} passed no mask and has no is_causal, so whether it is causal cannot be told. "
            "Set is_causal on that module, or give it a mask."
        )
    return bool(said)


def _drop_unwritten_slots(module: nn.Module, call: Call, bias: Tensor | None) -> Tensor | None:
    """SDPA's mask function, as an outer model may use, gives no mask for an empty static cache. Returns the bias."""
    q_len, kv_len = call.q.shape[1], call.k.shape[1]
    if q_len > kv_len or torch.compiler.is_compiling() or bool(call.k[:, q_len:].any()):
        raise AttentionError(
            f"{type(module).__name__} is causal and passed {q_len} queries, {kv_len} keys and no mask, so where the "
            "queries lie among the keys cannot be told. Give it a mask, or enable the whole model that it is part of."
        )
    call.k, call.v = call.k[:, :q_len], call.v[:, :q_len]
    return None if bias is None else bias[..., :q_len]
