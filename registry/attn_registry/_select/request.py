"""Precedence: from a layer's arguments and the settings around it to one plain request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .._data.frozen import FrozenMap, freeze
from .._data.measurements import Sizes, SizesLike, parse_sizes
from .._data.text import one_of
from .._registry.catalog import Catalog, Target
from .config import process_settings
from .denials import Rules
from .parsing import ROLES, Chain, OptionsLike, RequestLike, parse_allowed, parse_chain, parse_component, parse_options
from .scope import current_scope
from .settings import Settings
from .stored import Source, source_of


@dataclass(frozen=True)
class Demand:
    """The user's request that has the highest precedence."""

    chain: Chain
    source: str
    level: Literal["layer", "component", "global"]


@dataclass(frozen=True, kw_only=True)
class Request:
    """Everything besides the spec and the platform that a choice depends on."""

    demand: Demand | None = None
    default: Chain = ()
    #: A candidate must be in each of these: the layer's, and those of the components around it.
    allowed: tuple[frozenset[Target], ...] = ()
    component: str | None = None
    role: str = "self"
    #: By backend or variant name.
    options: Mapping[str, Mapping[str, Any]] = FrozenMap()
    deny: Rules = ()
    verify: bool = False
    typical: Sizes | None = None
    measurements: Source | None = None


def capture_request(
    catalog: Catalog,
    backend: RequestLike = None,
    component: str | None = None,
    role: str = "self",
    allowed: Iterable[str] | None = None,
    default: RequestLike = None,
    backend_options: OptionsLike = None,
    verify: bool | None = None,
    typical: SizesLike = None,
) -> Request:
    scope = current_scope()
    sources = (*scope.settings, *process_settings(catalog))
    component = scope.component if component is None else parse_component(component)
    role = one_of("attention role", role, ROLES)

    keys = _component_keys(component, role)
    for settings in scope.settings:
        settings.reached.update(keys)

    # A component's list is empty when none of its backends is installed.
    constraints = [parse_allowed(catalog, names) if names else frozenset() for names in scope.allowed]
    return Request(
        demand=_demand(catalog, backend, keys, sources),
        default=parse_chain(catalog, scope.default if default is None else default, " in default"),
        allowed=tuple(each for each in (*constraints, parse_allowed(catalog, allowed)) if each is not None),
        component=component,
        role=role,
        options=freeze(parse_options(catalog, given_options(catalog, backend_options))),
        deny=tuple(rule for settings in sources for rule in settings.deny),
        verify=next((bool(each) for each in (verify, *(one.verify for one in sources)) if each is not None), False),
        typical=parse_sizes(typical) or next((each.typical for each in sources if each.typical), None),
        measurements=source_of(measurements_in_force(catalog)),
    )


def measurements_in_force(catalog: Catalog) -> Path | bool:
    sources = (*current_scope().settings, *process_settings(catalog))
    return next((each.measurements for each in sources if each.measurements is not None), True)


def given_options(catalog: Catalog, backend_options: OptionsLike) -> dict[str, dict[str, Any]]:
    """The options in force as the user wrote them, merged one by one, by backend or variant name."""
    parse_options(catalog, backend_options)
    sources = reversed((*current_scope().settings, *process_settings(catalog)))
    merged: dict[str, dict[str, Any]] = {}
    for given in (*(settings.backend_options for settings in sources), backend_options or {}):
        for name, values in given.items():
            merged.setdefault(str(catalog.target(name, " in backend_options")), {}).update(values)
    return merged


def _component_keys(component: str | None, role: str) -> list[str]:
    """The keys that a layer answers to, best first. 'transformer_2' inherits from 'transformer'."""
    if component is None:
        return []
    base, _, number = component.rpartition("_")
    names = [component, base] if base and number.isdigit() else [component]
    return [*(f"{name}.{role}" for name in names), *names]


def _demand(catalog: Catalog, backend: RequestLike, keys: list[str], sources: Sequence[Settings]) -> Demand | None:
    if backend is not None:
        return Demand(parse_chain(catalog, backend), "argument", "layer")
    for key in keys:
        for settings in sources:
            if key in settings.components:
                source = f"{settings.source}[{key}]"
                return Demand(parse_chain(catalog, settings.components[key], f" in {source}"), source, "component")
    for settings in sources:
        if settings.backend is not None:
            chain = parse_chain(catalog, settings.backend, f" in {settings.source}")
            return Demand(chain, settings.source, "global")
    return None
