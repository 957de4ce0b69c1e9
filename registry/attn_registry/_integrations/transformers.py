"""The attention function that Transformers calls, and its installation in one model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from .._data.errors import AttentionError
from .._registry.registry import default_registry
from .._run.one_off import needs_of
from .._select.request import Request
from ..toolkit import Call
from .site import Kind, Site

# Transformers gives meaning to parts of this name: it must not contain "flash", "sdpa" or "/".
IMPLEMENTATION = "attn_registry"

_ATTRIBUTE = "_attn_registry_site"
_LLAMA_STYLE = ("head_dim", "num_key_value_groups", "scaling", "is_causal", "config")
# Transformers forwards many keywords that mean nothing to attention. These do, and we cannot honour them.
_REFUSED = ("position_bias", "head_mask", "indices", "block_indices", "block_table", "output_attentions")

# A second model built from the same config object is switched along with the first. It gets no request.
_BYSTANDERS = Site(default_registry, Request())


def install(model: Any, site: Site) -> Callable[[], None]:
    """Binds first, so that a failure leaves the model as it was. Returns the function that undoes it."""
    layers = _attention_layers(model)
    for layer in layers:
        weight = next((each for each in layer.parameters() if each.is_floating_point()), None)
        if weight is not None and not weight.is_meta:
            site.binder(_usual_kind(layer, model.dtype)).bind(weight.device, model.dtype)

    AttentionInterface.register(IMPLEMENTATION, _attend)
    # Without a mask function of the same name, Transformers drops padding in silence.
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    implementation, outer = model.config._attn_implementation, vars(layers[0]).get(_ATTRIBUTE)
    model.set_attn_implementation(IMPLEMENTATION)
    if any(layer.config._attn_implementation != IMPLEMENTATION for layer in layers):
        model.config._attn_implementation = implementation
        raise _unsupported(model, "Transformers cannot switch its attention function, so it would never call us")
    for layer in layers:
        setattr(layer, _ATTRIBUTE, site)

    def restore() -> None:
        if vars(layers[0]).get(_ATTRIBUTE) is not site:
            raise AttentionError("The model was enabled again later. Disable that handle first.")
        model.config._attn_implementation = implementation
        for layer in layers:
            delattr(layer, _ATTRIBUTE) if outer is None else setattr(layer, _ATTRIBUTE, outer)

    return restore


def _attention_layers(model: Any) -> list[Any]:
    if model.config.is_encoder_decoder or model.config.sub_configs:
        raise _unsupported(model, "it has several parts")
    layers = [module for module in model.modules() if all(hasattr(module, name) for name in _LLAMA_STYLE)]
    if not layers:
        raise _unsupported(model, "it has no Llama-style attention layer")
    # Such a model may edit its mask as if it were additive, and ours is boolean or absent.
    if not (model._supports_sdpa or model._supports_flash_attn):
        raise _unsupported(model, "it is written for eager attention alone")
    return layers


def _unsupported(model: nn.Module, cause: str) -> AttentionError:
    return AttentionError(
        f"enable cannot take {type(model).__name__}: {cause}. It takes decoder-only models in the style of "
        "Llama, such as Mistral, Qwen and Gemma. Keep this model's own attn_implementation."
    )


def _usual_kind(layer: Any, dtype: torch.dtype) -> Kind:
    """What the layer will ask for on an unpadded batch, without gradients."""
    heads = layer.config.num_attention_heads
    return Kind(
        dtype=dtype,
        num_heads=heads,
        num_kv_heads=heads // layer.num_key_value_groups,
        head_size=layer.head_dim,
        head_size_v=layer.head_dim,
        causal=layer.is_causal,
        scale=layer.scaling,
        softcap=getattr(layer, "attn_logit_softcapping", None),
        dropout=0.0,
        needs=() if getattr(layer, "sinks", None) is None else ("sinks",),
    )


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
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, size), and returns (batch, length, heads, size)."""
    for name in _REFUSED if attention_mask is not None else (*_REFUSED, "cu_seq_lens_q"):
        if others.get(name) is not None and others[name] is not False:
            raise AttentionError(
                f"{type(module).__name__} passed '{name}', which enable does not implement. "
                "Disable the handle for this call, or use attn_implementation='eager'."
            )
    # A mask already holds causality, the window and the padding.
    causal = attention_mask is None and bool(module.is_causal if is_causal is None else is_causal)
    if causal and 1 < query.shape[2] < key.shape[2]:
        # An empty static cache: the keys past the queries are unwritten slots, not a prefix.
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    call = Call(q, k, v, attention_mask, sinks if s_aux is None else s_aux, dropout=dropout)
    sizes = (q.shape[2], k.shape[2], q.shape[3], v.shape[3])
    kind = Kind(v.dtype, *sizes, causal, scaling, softcap, dropout, needs_of(call))
    return getattr(module, _ATTRIBUTE, _BYSTANDERS).attend(kind, call).contiguous(), None
