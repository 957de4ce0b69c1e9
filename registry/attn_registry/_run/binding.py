"""From a layer's spec and request to constructed kernels, once for each device and dtype."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch

from .._data.errors import AttentionError, PluginError
from .._data.findings import Extent, Rejection
from .._data.platform import Platform
from .._data.selection import NO_BACKEND, Selection, for_component
from .._data.spec import Spec
from .._data.text import describe_error, listed
from .._machine.resolve import device_platform
from .._registry.catalog import Catalog
from .._registry.registry import Registry
from .._select.assess import Assessment, reassess
from .._select.request import Request
from .._select.select import announce, cached_decision
from .._select.walk import Decision
from ..toolkit import Kernel
from .checks import check_query_dtype


@dataclass(frozen=True, eq=False)
class Route:
    """A candidate whose kernel stands ready."""

    pick: Assessment
    kernel: Kernel
    _lacks: dict[str, tuple[Rejection, ...]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.pick.candidate.name

    def lacks(self, need: str) -> tuple[Rejection, ...]:
        """Why it could not also meet a need that the spec does not state."""
        if need not in self._lacks:
            spec = self.pick.setup.spec
            self._lacks[need] = reassess(self.pick, spec.replace(needs=(*spec.needs, need))).rejections
        return self._lacks[need]

    def require(self, need: str, cause: str, otherwise: str = "") -> None:
        if rejections := self.lacks(need):
            raise AttentionError(
                f"{cause}, but {self.name} {listed((each.message for each in rejections), 'and')}. Add '{need}' "
                f"to the spec's needs, so that a backend that can is chosen{otherwise and ', or '}{otherwise}."
            )

    def exceeded(self, extent: Extent) -> list[str]:
        return [limit.message for limit in self.pick.call_limits if limit.exceeded(extent)]


@dataclass(frozen=True, eq=False)
class Binding:
    """A choice for one device and dtype."""

    decision: Decision
    selection: Selection
    device: torch.device
    #: The chosen backend, and after it those that take the calls beyond its limits.
    routes: tuple[Route, ...]

    def route(self, extent: Extent) -> Route:
        for route in self.routes:
            if not route.exceeded(extent):
                return route
        sizes = f"up to {max(extent.q_lens, default=0)} queries over {max(extent.kv_lens, default=0)} keys"
        if extent.page_size:
            sizes += f", {extent.num_pages:,} pages" if extent.num_pages else ", pages"
            sizes += f" of {extent.page_size}"
        limits = "; ".join(f"{route.name} {listed(route.exceeded(extent), 'and')}" for route in self.routes)
        raise AttentionError(
            f"{NO_BACKEND}{for_component(self.selection.component)}: this call has {sizes}, and {limits}. "
            f"A request that ends in '/auto' lets another backend take such calls."
        )


class Binder:
    """A spec and a captured request. Layers that have the same of both share one."""

    _serials = itertools.count()
    #: By token, which is how a compiled graph names its layer.
    live: ClassVar[weakref.WeakValueDictionary[str, Binder]] = weakref.WeakValueDictionary()

    def __init__(self, registry: Registry, spec: Spec, request: Request) -> None:
        self.registry, self.spec, self.request = registry, spec, request
        self.token = f"{next(self._serials)}: {spec}"
        self._bindings: dict[tuple[torch.device, torch.dtype], Binding] = {}
        self.live[self.token] = self

    def bind(self, device: torch.device, dtype: torch.dtype) -> Binding:
        binding = self._bindings.get((device, dtype))
        if binding is None:
            check_query_dtype(dtype)
            spec, platform = self.spec.replace(dtype=dtype), device_platform(str(device))
            decision, selection, routes = construct(self.registry._catalog(), spec, (platform,), self.request)
            binding = self._bindings.setdefault((device, dtype), Binding(decision, selection, device, routes))
        return binding

    def bound(self, device: torch.device | None, dtype: torch.dtype) -> Binding | None:
        return self._bindings.get((device, dtype)) if device else None

    def bindings(self) -> list[Binding]:
        return list(self._bindings.values())

    def __deepcopy__(self, memo: object) -> Binder:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return binder_for, (self.registry, self.spec, self.request)


def binder_for(registry: Registry, spec: Spec, request: Request) -> Binder:
    memo = registry._catalog().memo
    binder: Binder = memo.fetch(("binder", spec, request), lambda: Binder(registry, spec, request))
    return binder


def construct(
    catalog: Catalog, spec: Spec, platforms: tuple[Platform, ...], request: Request
) -> tuple[Decision, Selection, tuple[Route, ...]]:
    """Selects and constructs. A constructor that fails is one more rejection, and the walk runs again."""
    failures: dict[str, Rejection] = {}
    cause = None
    while True:
        decision = cached_decision(catalog, spec, platforms, request, failures)
        built = {pick.candidate.name: _route(catalog, pick) for pick in decision.picks}
        errors = {name: result for name, result in built.items() if isinstance(result, BaseException)}
        if not errors:
            routes = tuple(route for route in built.values() if isinstance(route, Route))
            return decision, announce(catalog, decision, cause), routes
        cause = cause or next(iter(errors.values()))
        for name, error in errors.items():
            hint = "Run 'attn-registry list' to see whether its packages are intact."
            failures[name] = Rejection("constructor", f"failed to start: {describe_error(error)}", hint)


def _route(catalog: Catalog, pick: Assessment) -> Route | BaseException:
    def build() -> Route | BaseException:
        constructor = pick.candidate.declared("build")
        try:
            kernel = (resolve_name(constructor) if isinstance(constructor, str) else constructor)(pick.setup)
        except (Exception, SystemExit) as error:
            return error
        if not isinstance(kernel, Kernel):
            return PluginError(f"build must return an attn_registry.toolkit.Kernel, not {kernel!r}.")
        return Route(pick, kernel)

    result: Route | BaseException = catalog.memo.fetch(("route", pick.candidate, pick.setup), build)
    return result
