"""The two functions that Transformers calls, under the name that they are registered by."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from .._data.errors import AttentionError
from .._select.config import environment
from .._select.request import capture_request
from .._select.scope import current_scope
from ..toolkit import Call, visible_keys
from .component import Component
from .structure import Structure
from .structured import attend_structured
from .transformers_masks import dense, make_mask, structure_of

# Transformers gives meaning to parts of this name: it must not contain "flash", "sdpa" or "/".
IMPLEMENTATION = "attn_registry"
COMPONENT = "_attn_registry_component"

# Transformers forwards many keywords that mean nothing to attention. These do, and we cannot honour them.
_REFUSED = frozenset({"head_mask", "indices", "block_indices", "block_table", "output_attentions"})


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    # Without a mask function of the same name, Transformers drops padding in silence.
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def why_unreachable(kind: Any) -> str | None:
    """For a class of model."""
    if not kind._can_set_attn_implementation():
        return "it does not use Transformers' attention interface, so it would never call us"
    # Such a model may edit its mask as if it were additive, and ours is boolean or absent.
    if not (kind._supports_sdpa or kind._supports_flash_attn):
        return "it is written for eager attention alone"
    return None


def _mask(**given: Any) -> Tensor | None:
    config = type(given.get("config"))
    if cause := _loaded_in_vain(config.__module__):
        raise AttentionError(
            f"attn_implementation='{IMPLEMENTATION}' cannot serve a {config.__name__}: {cause}. Use 'eager'."
        )
    return make_mask(**given)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _loaded_in_vain(config_module: str) -> str | None:
    return _why_no_model_of(config_module.replace(".configuration_", ".modeling_"))


@cache
def _why_no_model_of(module: str) -> str | None:
    """Loading accepts our name for any model. One that never calls us would read our mask wrongly, in silence."""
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
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, size), and returns (batch, length, heads, size)."""
    for name, given in others.items():
        if name in _REFUSED and given is not None and given is not False:
            raise AttentionError(
                f"{type(module).__name__} passed '{name}', which attn-registry does not implement. "
                "Disable the handle for this call, or use attn_implementation='eager'."
            )
    component: Component = getattr(module, COMPONENT, None) or _component_in_force()
    q, k, v, mask = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attention_mask
    sinks = sinks if s_aux is None else s_aux
    eager = not torch.compiler.is_compiling()
    # A mask already holds causality, the window and the padding.
    causal = mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    structure = structure_of(mask) if mask is not None and eager else None
    if structure is not None and (structure.q_len, structure.kv_len) != (q.shape[1], k.shape[1]):
        structure = None
    offsets = (
        None if cu_seq_lens_q is None else (cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k)
    )
    if offsets is not None and eager:
        structure = _packed(
            structure if mask is not None else Structure(causal, None, q.shape[1], k.shape[1]), *offsets
        )
    if structure is not None and position_bias is None:
        call, as_mask = Call(q, k, v, sinks=sinks, dropout=dropout), partial(_as_mask, mask, causal, q, k, offsets)
        return attend_structured(
            component, call, structure, {"scale": scaling, "softcap": softcap}, as_mask
        ).contiguous(), None

    if mask is not None or offsets is not None:
        mask, causal = _as_mask(mask, causal, q, k, offsets), False
    if causal and 1 < q.shape[1] < k.shape[1]:
        # An empty static cache: the keys past the queries are unwritten slots, not a prefix.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        position_bias = None if position_bias is None else position_bias[..., : q.shape[1]]
    call = Call(q, k, v, _with_bias(mask, position_bias), sinks, dropout=dropout)
    return component.attend(call, {"causal": causal, "scale": scaling, "softcap": softcap}).contiguous(), None


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _packed(whole: Structure | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Structure | None:
    """Every layer is given the same offsets, so they carry what was worked out from them."""
    if whole is None or whole.key_mask is not None or whole.written is not None:
        return None
    if whole.chunk is not None and whole.q_len != whole.kv_len:
        return None
    known: dict[tuple[Any, ...], Structure] = vars(cu_seqlens_q).setdefault("_attn_registry_structures", {})
    rules = (whole.causal, whole.window, whole.q_len, whole.kv_len)
    key = (
        *rules,
        whole.chunk,
        id(cu_seqlens_k),
        *(each.is_inference() or each._version for each in (cu_seqlens_q, cu_seqlens_k)),
    )
    if key not in known or cu_seqlens_q.is_inference():
        known[key] = Structure(*rules, sequences=(cu_seqlens_q.clone(), cu_seqlens_k.clone()), chunk=whole.chunk)
    return known[key]


def _as_mask(mask: Tensor | None, causal: bool, q: Tensor, k: Tensor, offsets: tuple[Tensor, Tensor] | None) -> Tensor:
    given: Tensor = mask if torch.compiler.is_compiling() else dense(mask)  # type: ignore[assignment]
    if offsets is None:
        return given
    of_query, of_key = (
        torch.searchsorted(ends, torch.arange(len(each) * each.shape[1], device=each.device), right=True)
        for each, ends in zip((q, k), offsets, strict=True)
    )
    same = of_query.view(len(q), 1, -1, 1) == of_key.view(len(k), 1, 1, -1)
    if mask is None:
        return same & visible_keys((None, 0), q.shape[1], k.shape[1], q.device) if causal else same
    return same & given if given.dtype == torch.bool else torch.where(same, given, -torch.inf)
