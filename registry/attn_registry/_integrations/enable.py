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
from .parts import Installation, UnreachableError, own_attention

_DENOISERS = r"(transformer|unet|prior|decoder|denoiser)(_.*)?"


def register_transformers() -> None:
    """Make `attn_implementation="attn_registry"` work in Transformers.

    A model with that name follows `use` and the environment at each call. If some of its attention does not reach the
    registry, or stops doing so, its forward pass gives an `AttentionWarning`. To see such models as they are loaded,
    this wraps `post_init` and `set_attn_implementation` of `PreTrainedModel`. Calling it again does nothing.

    Raises:
        ImportError: Transformers is not installed.
    """
    from .transformers_by_name import watch_loading
    from .transformers_call import register

    register()
    watch_loading()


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
    """Run a model's attention through the registry. Other models are not touched, even if they share its config.

    Attention in the model that cannot be routed keeps running as it did, with an `AttentionWarning`.

    Args:
        model: A Transformers model, a Diffusers model or a pipeline, also inside `torch.compile`, DDP or an adapter.
        backend: The request for the whole model: one name, which is strict, or a chain such as "fa/triton/auto".
        components: Requests for its parts and roles, such as `{"vision": "fa", "decoder.cross": "torch_sdpa"}`.
        backend_options: Options for each backend, as `{"name": {...}}`.
        registry: The registry to choose from. The default is the one in force.
        verify: Whether to check each chosen kernel against the reference when it is bound.
        typical: The usual batch size and lengths, by which stored measurements rank the backends.

    Returns:
        A `Handle`, which shows the selections and what was not reached, and can undo the change.

    Raises:
        NoBackendError: No backend that the request allows can serve a kind of layer that the config shows.
        AttentionError: None of the model's attention can be routed, its config asks for attention weights, or a
            component matches no layer. The model is then as it was.
    """
    registry = registry_in_force(registry)
    settings = Settings.parse(registry._catalog(), "enable", backend, components, backend_options, verify, typical)
    parts = _parts(model)
    if None in parts and _is("transformers", "PreTrainedModel", parts[None]):
        settings = _with_usual_names(settings, parts[None])

    patched: list[Component] = []
    installations, unreached = [], []
    accounted_for: set[nn.Module] = set()
    # Everything is bound before anything is changed, so that a failure leaves the model as it was.
    with entered(settings=(settings, *current_scope().settings)):
        for name, part in parts.items():
            try:
                installations.append(found := _prepare(registry, name, part, patched))
                accounted_for |= found.accounted_for
                unreached += [f"{name}: {each}" if name else each for each in found.unreached]
            except UnreachableError as cause:
                if name is None:
                    raise AttentionError(f"enable cannot take {type(part).__name__}: {cause}. {cause.remedy}") from None
                if str(cause) != "it has no attention layer":
                    unreached.append(f"{name}: {cause}")
                    accounted_for.update(part.modules())
    for name, root in _roots(model).items():
        unreached += [f"{name}: {each}" if name else each for each in own_attention(root, accounted_for)]
    if not installations:
        raise AttentionError(" ".join([f"enable found no attention to route in {type(model).__name__}.", *unreached]))
    if missed := settings.unreached():
        raise AttentionError(" ".join([*missed, "To choose for the whole model, pass backend=.", *unreached]))
    if unreached:
        warnings.warn(
            f"Some attention keeps running as it did. {'; '.join(unreached)}.", AttentionWarning, stacklevel=2
        )
    return Handle(patched, installations, unreached)


def _is(library: str, name: str, model: object) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _is_model(model: object) -> bool:
    return _is("transformers", "PreTrainedModel", model) or _is("diffusers", "ModelMixin", model)


def _outermost_model(module: object) -> nn.Module | None:
    """Looks through what torch.compile, DDP or an adapter library has put around it."""
    inside = (each for each in module.modules() if _is_model(each)) if isinstance(module, nn.Module) else iter(())
    first = next(inside, None)
    return first if first is not None and set(inside) <= set(first.modules()) else None


def _roots(model: Any) -> dict[str | None, Any]:
    """A pipeline's modules by their names, or one module under None."""
    if _is("diffusers", "DiffusionPipeline", model):
        return {name: each for name, each in model.components.items() if isinstance(each, nn.Module)}
    return {None: model if isinstance(model, nn.Module) else getattr(model, "model", None)}


def _parts(model: Any) -> dict[str | None, nn.Module]:
    """The model in each of `_roots`."""
    found = {name: _outermost_model(each) for name, each in _roots(model).items()}
    if None in found and found[None] is None:
        raise AttentionError(
            f"enable takes one Transformers model, Diffusers model or pipeline, not {type(model).__name__}. "
            "In a model of your own, use attn_registry.Attention for each layer."
        )
    return {name: part for name, part in found.items() if part is not None}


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
