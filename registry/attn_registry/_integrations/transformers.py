"""Installs the registry in one Transformers model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._models.layers import Layer, read_model
from .component import Component
from .parts import ComponentFor, Installation, UnreachableError, names_used_by, place_of
from .transformers_batching import install_batching, refuse_while_batching
from .transformers_call import register
from .transformers_configs import ConfigCopies
from .transformers_hooks import ForwardCheck, why_switched_off
from .transformers_layers import COMPONENT, FACTS, Place, facts_of, places_in, survey


class ModelComponent(Component):
    def __init__(self, *arguments: Any) -> None:
        # An enabled model may be unpickled in a process that has never heard of our name.
        register()
        super().__init__(*arguments)


def component_of(model: nn.Module) -> None:
    """Only its parts have names."""


def is_own_layer(module: nn.Module) -> bool:
    """Whether the library decides how it attends."""
    return not isinstance(module, PreTrainedModel) and "ALL_ATTENTION_FUNCTIONS" in names_used_by(module)


def other_names(model: Any) -> dict[str, str]:
    """People also know a component by its config's key, or by its module's name."""
    found: dict[str, str] = {}
    for place in places_in(model):
        if place.component is not None and place.component not in found.values():
            found |= dict.fromkeys((place.path.rpartition(".")[2], f"{place.component}_config"), place.component)
    return found


def prepare(model: Any, component_for: ComponentFor) -> Installation:
    found = survey(model)
    places, callers, causes = found
    left = {id(each.owner.config) for each in places if type(each.owner) in causes}
    held = (vars(each.module).get("config") for each in places if type(each.owner) not in causes)
    configs = {id(each): each for each in held if hasattr(each, "_attn_implementation") and id(each) not in left}
    if any(id(each.config) in left for each in callers):
        raise UnreachableError(
            f"it shares its config with a part that cannot be switched: {next(iter(causes.values()))}"
        )
    if any(getattr(each, "output_attentions", False) for each in configs.values()):
        raise UnreachableError(
            "its config sets output_attentions, and no backend gives attention weights",
            "Set config.output_attentions = False, or keep its own attention.",
        )
    components = {each.module: component_for(each.component, each.role) for each in callers}
    _bind(model, callers, components)
    return Installation(
        partial(_switch, model, callers, list(configs.values()), components),
        found.unreached(),
        found.accounted_for(),
        lambda: [(components[each.module], why_switched_off(each.reader)) for each in callers],
        {each.module: each.component for each in places},
    )


def _bind(model: Any, callers: list[Place], components: dict[nn.Module, Component]) -> None:
    """The kinds of layer that the config shows, so that a request that cannot be met fails now."""
    try:
        layers: tuple[Layer, ...] = read_model(model.config.to_dict()).layers
    except AttentionError:
        layers = ()
    bound = set()
    for layer in layers:
        own = [each for each in callers if (each.component, each.role) == (layer.component, layer.role)]
        if own and (place := place_of(own[0].module, model)):
            component = components[own[0].module]
            component.bind(_as_called(layer.spec, [each.module for each in own], component, *place), *place)
            bound.add(component)
    for module, component in components.items():
        if component not in bound and (place := place_of(module, model)) and (least := _least_spec(module, place[1])):
            component.require(_as_called(least, [module], component, *place), *place)
            bound.add(component)


def _as_called(
    spec: Spec, layers: list[nn.Module], component: Component, device: torch.device, dtype: torch.dtype
) -> Spec:
    """T5's position bias is a mask. So are a sparse layer's selected keys, for a backend that does not take those."""
    if all(_selects_keys(each) for each in layers):
        sparse = spec.replace(dtype=dtype, causal=False, needs=(*spec.needs, "selected_keys"))
        passes_them = all("indices=" in names_used_by(each) for each in layers)
        return (
            sparse
            if passes_them and component.choice_for(sparse, device)
            else spec.replace(needs=(*spec.needs, "mask"))
        )
    biased = all(
        "position_bias=" in names_used_by(each) and hasattr(each, "has_relative_attention_bias") for each in layers
    )
    return spec.replace(needs=(*spec.needs, "mask")) if biased else spec


def _selects_keys(layer: nn.Module) -> bool:
    return "build_attention_mask_from_topk" in names_used_by(layer) and getattr(layer, "indexer", None) is not None


def _least_spec(layer: nn.Module, dtype: torch.dtype) -> Spec | None:
    """What any call of the layer needs, as far as its attributes tell."""
    sizes = (getattr(layer, name, None) for name in ("qk_head_dim", "head_dim", "attention_head_size"))
    if not (size := next((each for each in sizes if isinstance(each, int)), None)):
        return None
    causal = getattr(layer, "is_causal", None) is True
    heads, size_v = getattr(layer, "num_heads", 1), getattr(layer, "v_head_dim", None)
    return Spec(num_heads=heads, head_size=size, head_size_v=size_v, dtype=dtype, causal=causal)


def _switch(
    model: Any, callers: list[Place], configs: list[Any], components: dict[nn.Module, Component]
) -> Callable[[], None]:
    attributes = {each.module: {COMPONENT: components[each.module], FACTS: facts_of(each, model)} for each in callers}
    outer = {module: {name: vars(module).get(name) for name in own} for module, own in attributes.items()}
    copies = ConfigCopies(model, configs)
    for module, own in attributes.items():
        vars(module).update(own)
    hooks = ForwardCheck(callers, copies.follow).install(model, callers)
    remove_batching = install_batching(model)

    def restore() -> None:
        if any(vars(module).get(COMPONENT) is not component for module, component in components.items()):
            raise AttentionError("The model was enabled again later. Disable that handle first.")
        refuse_while_batching(model)
        remove_batching()
        copies.restore()
        for hook in hooks:
            hook.remove()
        for module, own in outer.items():
            for name, value in own.items():
                delattr(module, name) if value is None else setattr(module, name, value)

    return restore
