"""One line that sends a model's attention through the registry."""

import dataclasses
import importlib
import re
import sys
import warnings
from typing import Any

from torch import nn

from .._data.errors import AttentionError, AttentionWarning
from .._data.measurements import SizesLike
from .._registry.registry import Registry
from .._select.parsing import ANY, ComponentsLike, OptionsLike, RequestLike
from .._select.request import Request, capture_request
from .._select.scope import current_scope, entered, registry_in_force
from .._select.settings import Settings
from .component import Component
from .handle import Handle
from .parts import Installation, UnreachableError

_DENOISERS = r"(transformer|unet|prior|decoder|denoiser)(_.*)?"


def register_transformers() -> None:
    """Make `attn_implementation="attn_registry"` work. Such a model follows `use` and the environment."""
    from .transformers_call import register

    register()


def enable(
    model: Any,
    backend: RequestLike = None,
    components: ComponentsLike = None,
    backend_options: OptionsLike = None,
    *,
    registry: Registry | None = None,
    verify: bool | None = None,
    typical: SizesLike = None,
) -> Handle:
    """Run a Transformers model, a Diffusers model or a pipeline through the registry. Others are not touched."""
    registry = registry_in_force(registry)
    settings = Settings.parse(registry._catalog(), "enable", backend, components, backend_options, verify, typical)
    parts = _parts(model)
    if None in parts and _is("transformers", "PreTrainedModel", parts[None]):
        settings = _with_usual_names(settings, parts[None])

    patched: list[Component] = []
    installations, unreached = [], []
    # Everything is bound before anything is changed, so that a failure leaves the model as it was.
    with entered(settings=(settings, *current_scope().settings)):
        for name, part in parts.items():
            try:
                installations.append(found := _prepare(registry, name, part, patched))
                unreached += [f"{name}: {each}" if name else each for each in found.unreached]
            except UnreachableError as cause:
                if name is None:
                    raise AttentionError(
                        f"enable cannot take {type(part).__name__}: {cause}. Keep its own attention."
                    ) from None
                unreached += [f"{name}: {cause}"] * (str(cause) != "it has no attention layer")
    if not installations:
        raise AttentionError(" ".join([f"enable found no attention to route in {type(model).__name__}.", *unreached]))
    if missed := settings.unreached():
        raise AttentionError(" ".join([*missed, "To choose for the whole model, pass backend=.", *unreached]))
    if unreached:
        warnings.warn(
            f"Some attention keeps running as it did. {'; '.join(unreached)}.", AttentionWarning, stacklevel=2
        )
    return Handle(patched, [each.apply() for each in installations], unreached)


def _is(library: str, name: str, model: object) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _is_model(model: object) -> bool:
    return _is("transformers", "PreTrainedModel", model) or _is("diffusers", "ModelMixin", model)


def _outermost_model(module: object) -> nn.Module | None:
    """Looks through what torch.compile, DDP or an adapter library has put around it."""
    inside = (each for each in module.modules() if _is_model(each)) if isinstance(module, nn.Module) else iter(())
    first = next(inside, None)
    return first if first is not None and set(inside) <= set(first.modules()) else None


def _parts(model: Any) -> dict[str | None, nn.Module]:
    """A pipeline's models by their names, or one model under None."""
    if _is("diffusers", "DiffusionPipeline", model):
        return {name: part for name, each in model.components.items() if (part := _outermost_model(each)) is not None}
    if (inner := _outermost_model(model if isinstance(model, nn.Module) else getattr(model, "model", None))) is None:
        raise AttentionError(
            f"enable takes one Transformers model, Diffusers model or pipeline, not {type(model).__name__}. "
            "In a model of your own, use attn_registry.Attention for each layer."
        )
    return {None: inner}


def _with_usual_names(settings: Settings, model: nn.Module) -> Settings:
    from .transformers import other_names

    usual = other_names(model)
    keys = ((key.partition("."), request) for key, request in settings.components.items())
    return dataclasses.replace(
        settings, components={usual.get(name, name) + dot + role: each for (name, dot, role), each in keys}
    )


def _prepare(registry: Registry, name: str | None, model: nn.Module, components: list[Component]) -> Installation:
    # Only the library that the model comes from is imported.
    adapter = importlib.import_module(
        ".transformers" if _is("transformers", "PreTrainedModel", model) else ".diffusers", __package__
    )
    whole = name or current_scope().component or adapter.component_of(model)
    made: dict[tuple[str | None, str], Component] = {}

    def component_for(part: str | None, role: str) -> Component:
        if (key := (whole or part, role)) not in made:
            made[key] = adapter.ModelComponent(
                registry, _request(registry, *key, auxiliary=bool(name and not re.fullmatch(_DENOISERS, name)))
            )
        return made[key]

    installation: Installation = adapter.prepare(model, component_for)
    components += made.values()
    return installation


def _request(registry: Registry, component: str | None, role: str, auxiliary: bool) -> Request:
    catalog = registry._catalog()
    request = capture_request(catalog, component=component, role=role, default="auto" if auxiliary else None)
    demand = request.demand
    if not auxiliary or demand is None or demand.level != "global":
        return request
    # A sparse or quantised kernel that was meant for the denoiser would spoil a text encoder or a VAE.
    exact = tuple(link for link in demand.chain if link == ANY or not catalog.backends[link.backend].approximate)
    return dataclasses.replace(request, demand=dataclasses.replace(demand, chain=exact) if exact else None)
