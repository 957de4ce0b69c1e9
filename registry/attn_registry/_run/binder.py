"""From a layer's spec and request to constructed kernels, once for each device and dtype."""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Hashable
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import torch

from .._data.errors import AttentionError, PluginError
from .._data.findings import Rejection
from .._data.platform import Platform
from .._data.selection import Selection
from .._data.spec import Spec
from .._data.text import describe_error
from .._machine.resolve import device_platform
from .._registry.catalog import Catalog
from .._registry.registry import Registry, default_registry
from .._select.assess import Assessment
from .._select.parsing import chain_text
from .._select.request import Request, capture_request
from .._select.select import announce, cached_decision
from .._select.walk import Decision
from ..toolkit import Kernel
from .binding import Binding, Route
from .checks import check_query_dtype
from .shortcuts import Known
from .trial import quick_check


class Binder:
    """A spec and a captured request. Layers that have the same of both share one."""

    _serials = itertools.count()
    #: By token, which is how a compiled graph names its layer.
    live: ClassVar[weakref.WeakValueDictionary[str, Binder]] = weakref.WeakValueDictionary()

    def __init__(self, registry: Registry, spec: Spec, request: Request) -> None:
        self.registry, self.spec, self.request = registry, spec, request
        #: By the signature of a dense call.
        self.shortcuts: dict[Hashable, Known] = {}
        self.token = json.dumps([next(self._serials), spec.to_dict(), self._request_as_arguments()], default=repr)
        self._bindings: dict[tuple[torch.device, torch.dtype], Binding] = {}
        self.live[self.token] = self

    def _request_as_arguments(self) -> dict[str, Any] | None:
        request = self.request
        if self.registry is not default_registry or len(request.allowed) > 1:
            return None
        return {
            "backend": request.demand and chain_text(request.demand.chain),
            "component": request.component,
            "role": request.role,
            "allowed": sorted(map(str, request.allowed[0])) if request.allowed else None,
            "default": chain_text(request.default) or None,
            "backend_options": {name: dict(values) for name, values in request.options.items()},
            "typical": request.typical and request.typical.to_dict(),
        }

    @classmethod
    def named(cls, token: str) -> Binder:
        """The layer that a graph names. An exported program may outlive it, so the token says how to build it again."""
        if (binder := cls.live.get(token)) is None:
            _, spec, arguments = json.loads(token)
            if arguments is None:
                raise AttentionError("This graph calls a layer of a private registry, which is gone. Keep the model.")
            request = capture_request(default_registry._catalog(), **arguments)
            binder = cls.live[token] = binder_for(default_registry, Spec(**spec), request)
        return binder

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
    """Selects and constructs. A kernel that fails to start is one more rejection, and the walk runs again."""
    failures: dict[str, Rejection] = {}
    cause = None
    while True:
        decision = cached_decision(catalog, spec, platforms, request, failures)
        started = {pick.candidate.name: _start(catalog, pick, request.verify) for pick in decision.picks}
        failed = {name: each for name, each in started.items() if isinstance(each, _Failure)}
        if not failed:
            routes = tuple(each for each in started.values() if isinstance(each, Route))
            return decision, announce(catalog, decision, cause), routes
        cause = cause or next(iter(failed.values())).error
        failures |= {name: each.rejection for name, each in failed.items()}


class _Failure(NamedTuple):
    error: BaseException
    rejection: Rejection


def _start(catalog: Catalog, pick: Assessment, verify: bool) -> Route | _Failure:
    """Each kernel is constructed once, and checked at most once, whichever layers ask."""
    route: Route | _Failure = catalog.memo.fetch(("route", pick.candidate, pick.setup), lambda: _build(pick))
    if verify and isinstance(built := route, Route):
        route = catalog.memo.fetch(("verified", built), lambda: _verified(built))
    return route


def _build(pick: Assessment) -> Route | _Failure:
    constructor = pick.candidate.declared("build")
    try:
        kernel = (resolve_name(constructor) if isinstance(constructor, str) else constructor)(pick.setup)
        if not isinstance(kernel, Kernel):
            raise PluginError(f"build must return an attn_registry.toolkit.Kernel, not {kernel!r}.")
    except (Exception, SystemExit) as error:
        hint = "Run 'attn-registry list' to see whether its packages are intact."
        return _Failure(error, Rejection("constructor", f"failed to start: {describe_error(error)}", hint))
    return Route(pick, kernel)


def _verified(route: Route) -> Route | _Failure:
    try:
        quick_check(route)
    except (Exception, SystemExit) as error:
        hint = f"Run 'attn-registry verify --backend {route.name}' for the smallest call that fails."
        return _Failure(error, Rejection("verification", f"failed its start-up check: {describe_error(error)}", hint))
    return route
