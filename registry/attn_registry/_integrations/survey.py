"""Looks a model over: which adapter takes each of its modules, and which component each belongs to."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .._registry.registry import Registry
from .._select.parsing import ANY
from .._select.request import Request, capture_request
from .._select.scope import current_scope
from .._select.settings import Settings
from . import torch_modules
from .component import Component
from .parts import Installation, UnreachableError, own_attention
from .torch_modules import Caller, callers_among

_DENOISERS = r"(transformer|unet|prior|decoder|denoiser)(_.*)?"
_LIBRARIES = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}
# The attribute in which torch.compile, DDP or FSDP keeps the user's model.
_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


class _Model(NamedTuple):
    """A Transformers or Diffusers model."""

    path: str
    module: nn.Module
    library: str

    @property
    def adapter(self) -> Any:
        """Only the library that the model comes from is imported."""
        return importlib.import_module(f".{self.library}", __package__)


class _Root(NamedTuple):
    """What was passed to `enable`, or one part of a pipeline."""

    #: Its name in a pipeline.
    name: str | None
    module: nn.Module
    #: Whether it only wraps one library's model, whose own components then give the names.
    wraps: bool

    def child(self, path: str) -> str | None:
        """The top-level child that a path lies in."""
        module = self.module
        for step in filter(None, path.split(".")):
            if step != _WRAPPED.get(type(module).__name__):
                return step
            module = module.get_submodule(step)
        return None


class Survey:
    """Binds what it can, and changes nothing."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.components: dict[tuple[type[Component], Request], Component] = {}
        self.installations: list[Installation] = []
        self.unreached: list[str] = []
        #: The error to give if nothing can be routed, where that is the fault of one library's model.
        self.refusal = ""

    def add(self, name: str | None, module: nn.Module) -> None:
        models = list(_models_in(module))
        inside = {each for model in models for each in model.module.modules()}
        outside = callers_among(each for each in module.named_modules() if each[1] not in inside)
        root = _Root(name, module, wraps=len(models) == 1 and not outside)
        callers = [(each, self._component(Component, root, each.path, None, each.role)) for each in outside]
        accounted_for: set[nn.Module] = set()
        # One library's model may hold another's, and the inner one has the first say.
        for model in sorted(models, key=lambda each: -sum(each.module in one.module.modules() for one in models)):
            callers += self._add_model(root, model, accounted_for)
            accounted_for.update(each.module for each, _ in callers)
        if callers:
            self.installations.append(torch_modules.prepare(module, callers))
        accounted_for.update(each.module for each, _ in callers)
        self._report(name, *own_attention(module, accounted_for))

    def _add_model(self, root: _Root, model: _Model, accounted_for: set[nn.Module]) -> list[tuple[Caller, Component]]:
        """Returns the modules in it that attend with torch's functions, and that its library knows nothing of."""
        adapter, label = model.adapter, root.name or (None if root.wraps else root.child(model.path))
        whole = adapter.component_of(model.module)

        def component(kind: type[Component], part: str | None, role: str, optional: bool = False) -> Component:
            return self._component(kind, root, model.path, whole or part, role, optional)

        def others() -> list[Caller]:
            modules = model.module.named_modules(prefix=model.path)
            return callers_among(each for each in modules if each[1] not in accounted_for)

        try:
            found: Installation = adapter.prepare(model.module, partial(component, adapter.ModelComponent))
        except UnreachableError as cause:
            if not any(map(adapter.is_own_layer, model.module.modules())) and (callers := others()):
                return [(each, component(Component, None, each.role)) for each in callers]
            if root.wraps and root.name is None:
                self.refusal = f"enable cannot take {type(model.module).__name__}: {cause}. {cause.remedy}"
            if not str(cause).startswith("it has no"):
                self._report(label, str(cause))
                accounted_for.update(model.module.modules())
            return []
        self.installations.append(found)
        self._report(label, *found.unreached)
        accounted_for |= found.accounted_for
        # Such as a pooling head. A request that was meant for the model's own layers may not suit it.
        return [(each, component(Component, found.parts.get(each.module), each.role, True)) for each in others()]

    def _report(self, label: str | None, *causes: str) -> None:
        self.unreached += [f"{label}: {each}" if label else each for each in causes]

    def _component(
        self, kind: type[Component], root: _Root, path: str, part: str | None, role: str, optional: bool = False
    ) -> Component:
        """A layer answers to its name in its library's model, and to that of the child that it lies in."""
        child = root.child(path)
        names = [whole] if (whole := root.name or current_scope().component) else [part, child]
        optional = optional or bool(root.name and not re.fullmatch(_DENOISERS, root.name))
        requests = {name: _request(self._registry, name, role, optional) for name in names}
        named = (each for each in requests.values() if each.demand and each.demand.level == "component")
        request = next(named, None) or requests[whole or (part if root.wraps else child or part)]
        if (kind, request) not in self.components:
            self.components[kind, request] = kind(self._registry, request)
        return self.components[kind, request]


def is_instance(model: object, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _models_in(root: nn.Module) -> Iterator[_Model]:
    """Each library's outermost ones."""
    taken: dict[str, set[nn.Module]] = {library: set() for library in _LIBRARIES}
    for path, module in root.named_modules():
        library = next((each for each, name in _LIBRARIES.items() if is_instance(module, each, name)), None)
        if library and module not in taken[library]:
            taken[library].update(module.modules())
            yield _Model(path, module, library)


def with_usual_names(settings: Settings, root: nn.Module) -> Settings:
    """People also know a Transformers model's components by other names. A child of the root keeps its own."""
    usual: dict[str, str] = {}
    for model in (each for each in _models_in(root) if each.library == "transformers"):
        child = _Root(None, root, False).child(model.path)
        children = dict(root.named_children()) if child else {}
        usual |= {name: each for name, each in model.adapter.other_names(model.module).items() if name not in children}
    keys = ((key.partition("."), request) for key, request in settings.components.items())
    return dataclasses.replace(
        settings, components={usual.get(name, name) + dot + role: each for (name, dot, role), each in keys}
    )


def _request(registry: Registry, component: str | None, role: str, optional: bool) -> Request:
    """For an `optional` layer, a global request that cannot serve it gives way."""
    catalog = registry._catalog()
    request = capture_request(catalog, component=component, role=role, default="auto" if optional else None)
    demand = request.demand
    if not optional or demand is None or demand.level != "global":
        return request
    # A sparse or quantised kernel that was meant for the denoiser would spoil a text encoder or a VAE.
    exact = tuple(link for link in demand.chain if link == ANY or not catalog.backends[link.backend].approximate)
    return dataclasses.replace(request, demand=dataclasses.replace(demand, chain=exact) if exact else None)
