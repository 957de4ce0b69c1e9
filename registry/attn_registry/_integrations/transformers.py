"""Installs the registry in one Transformers model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from .._data.errors import AttentionError
from .._models.layers import Layer, read_model
from .component import Component
from .parts import ComponentFor, Installation, UnreachableError, names_used_by, place_of
from .transformers_call import COMPONENT, IMPLEMENTATION, register, why_unreachable

_CROSS = ("cross", "encoder_attn", "encdecattention")


class ModelComponent(Component):
    def __init__(self, *arguments: Any) -> None:
        # An enabled model may be unpickled in a process that has never heard of our name.
        register()
        super().__init__(*arguments)


class _Place(NamedTuple):
    path: str
    module: nn.Module
    #: The innermost model around it, which says whether it can be switched.
    owner: Any
    component: str | None

    @property
    def role(self) -> str:
        crossing = getattr(self.module, "is_cross_attention", False) or any(
            word in self.path.lower() for word in _CROSS
        )
        return "cross" if crossing else "self"

    @property
    def calls_us(self) -> bool:
        return self.module is not self.owner and "ALL_ATTENTION_FUNCTIONS" in names_used_by(self.module)


def _places(model: Any) -> Iterator[_Place]:
    names = {"llm_config": "text", "language_config": "text"}
    by_config = {
        id(getattr(model.config, key, None)): names.get(key, key.removesuffix("_config"))
        for key in model.config.sub_configs
    }
    parts = (
        {"encoder", "decoder"}
        if model.config.is_encoder_decoder or ("encoder" in model._modules and "decoder" in model._modules)
        else set()
    )

    def walk(path: str, module: nn.Module, owner: Any, component: str | None) -> Iterator[_Place]:
        owner = module if isinstance(module, PreTrainedModel) else owner
        name = path.rpartition(".")[2]
        component = (
            component or by_config.get(id(vars(module).get("config", module))) or (name if name in parts else None)
        )
        yield _Place(path, module, owner, component)
        for name, child in module.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child, owner, component)

    return walk("", model, model, None)


def component_of(model: nn.Module) -> None:
    """Only its parts have names."""


def other_names(model: Any) -> dict[str, str]:
    """People also know a component by its config's key, or by its module's name."""
    found: dict[str, str] = {}
    for place in _places(model):
        if place.component is not None and place.component not in found.values():
            found |= dict.fromkeys((place.path.rpartition(".")[2], f"{place.component}_config"), place.component)
    return found


def prepare(model: Any, component_for: ComponentFor) -> Installation:
    places = list(_places(model))
    owners = {
        type(each.owner) for each in places if each.calls_us or not type(each.owner)._can_set_attn_implementation()
    }
    causes = {kind: cause for kind in owners if (cause := why_unreachable(kind))}
    callers = [each for each in places if each.calls_us and type(each.owner) not in causes]
    if not callers:
        raise UnreachableError(
            next(iter(causes.values()), "it has no layer that calls Transformers' attention interface")
        )
    components = {each.module: component_for(each.component, each.role) for each in callers}
    _bind(model, callers, components)

    left = {id(each.owner.config) for each in places if type(each.owner) in causes}
    held = (vars(each.module).get("config") for each in places if type(each.owner) not in causes)
    configs = {id(each): each for each in held if hasattr(each, "_attn_implementation") and id(each) not in left}
    if any(id(getattr(each.module, "config", model.config)) in left for each in callers):
        raise UnreachableError(
            f"it shares its config with a part that cannot be switched: {next(iter(causes.values()))}"
        )
    unreached = [f"{kind.__name__}: {cause}" for kind, cause in causes.items()]
    return Installation(lambda: _switch(list(configs.values()), components), sorted(unreached))


def _bind(model: Any, callers: list[_Place], components: dict[nn.Module, Component]) -> None:
    """The kinds of layer that the config shows."""
    try:
        layers: tuple[Layer, ...] = read_model(model.config.to_dict()).layers
    except AttentionError:
        return
    for layer in layers:
        own = [each for each in callers if (each.component, each.role) == (layer.component, layer.role)]
        if own and (place := place_of(own[0].module, model)):
            components[own[0].module].bind(layer.spec, *place)


def _switch(configs: list[Any], components: dict[nn.Module, Component]) -> Callable[[], None]:
    # The public setter also changes nested configs, whether or not their models can follow.
    before = [each._attn_implementation_internal for each in configs]
    outer = {module: vars(module).get(COMPONENT) for module in components}
    for config in configs:
        config._attn_implementation_internal = IMPLEMENTATION
    for module, component in components.items():
        setattr(module, COMPONENT, component)

    def restore() -> None:
        if any(vars(module).get(COMPONENT) is not component for module, component in components.items()):
            raise AttentionError("The model was enabled again later. Disable that handle first.")
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation
        for module, component in outer.items():
            delattr(module, COMPONENT) if component is None else setattr(module, COMPONENT, component)

    return restore
