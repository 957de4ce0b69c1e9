"""The settings in force in this thread or task: `use`, `component` and the environment."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .._data.errors import AttentionError, AttentionWarning
from .._data.frozen import Memo
from .._data.text import did_you_mean, listed
from .._registry.catalog import Catalog
from .._registry.registry import Registry, default_registry
from .parsing import (
    ComponentsLike,
    OptionsLike,
    RequestLike,
    chain_text,
    parse_allowed,
    parse_chain,
    parse_component,
    parse_components,
    parse_options,
)

BACKEND_VARIABLE = "ATTN_REGISTRY_BACKEND"


@dataclass(frozen=True, eq=False)
class Settings:
    """What one source asks for. Requests stay text, so that any registry can read them."""

    source: str
    backend: str | None = None
    components: Mapping[str, str] = field(default_factory=dict)
    backend_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The component keys that the layers built under these settings answer to.
    reached: set[str] = field(default_factory=set)

    @classmethod
    def parse(
        cls, catalog: Catalog, source: str, backend: object, components: object, backend_options: object
    ) -> Settings:
        chains = parse_components(catalog, components)
        parse_options(catalog, backend_options)
        options: Any = backend_options or {}
        return cls(
            source,
            chain_text(parse_chain(catalog, backend)) or None,
            {key: chain_text(chain) for key, chain in chains.items()},
            {name: dict(values) for name, values in options.items()},
        )

    def unreached(self) -> list[str]:
        """A sentence for each component setting that no layer answered to."""
        seen = sorted({key.rpartition(".")[0] or key for key in self.reached})
        found = f"The components were {listed(seen, 'and')}." if seen else "No layer was part of a component."
        return [
            f"The setting '{request}' for component '{key}' reached no layer. {found}{did_you_mean(key, self.reached)}"
            for key, request in self.components.items()
            if key not in self.reached
        ]


@dataclass(frozen=True, eq=False)
class Scope:
    registry: Registry = default_registry
    #: Innermost first.
    settings: tuple[Settings, ...] = ()
    component: str | None = None
    allowed: tuple[tuple[str, ...], ...] = ()
    default: str | None = None
    #: The one-off calls' bindings. They end with the scope.
    memo: Memo[tuple[Any, ...], Any] = field(default_factory=Memo, init=False)


_scope = ContextVar("attn_registry_scope", default=Scope())  # noqa: B039
current_scope = _scope.get


def registry_in_force(registry: Registry | None) -> Registry:
    if registry is not None and not isinstance(registry, Registry):
        raise AttentionError(f"registry must be a Registry, not {registry!r}.")
    return registry or current_scope().registry


def environment() -> tuple[str | None, ...]:
    """The values of the variables that can change a choice."""
    return (os.environ.get(BACKEND_VARIABLE),)


def process_settings() -> tuple[Settings, ...]:
    (backend,) = environment()
    return (Settings(BACKEND_VARIABLE, backend),) if backend and backend.strip() else ()


@contextmanager
def entered(**changes: Any) -> Iterator[None]:
    token = _scope.set(dataclasses.replace(current_scope(), **changes))
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def use(
    backend: RequestLike = None,
    components: ComponentsLike = None,
    backend_options: OptionsLike = None,
    *,
    registry: Registry | None = None,
) -> Iterator[None]:
    """Set the user's requests for the layers built, and the one-off calls made, in this thread or task.

    `backend` is the global request. `components` maps 'component' or 'component.role' to a request.
    """
    registry = registry_in_force(registry)
    settings = Settings.parse(registry._catalog(), "use", backend, components, backend_options)
    with entered(registry=registry, settings=(settings, *current_scope().settings)):
        yield
    for message in settings.unreached():
        warnings.warn(message, AttentionWarning, stacklevel=3)


@contextmanager
def component(name: str, allowed: Iterable[str] | None = None, default: RequestLike = None) -> Iterator[None]:
    """Name the part of a model that is built or called inside.

    `allowed` is the model's hard constraint. `default` is its suggestion.
    """
    outer = current_scope()
    catalog = outer.registry._catalog()
    targets = parse_allowed(catalog, allowed)
    with entered(
        component=parse_component(name),
        allowed=outer.allowed if targets is None else (*outer.allowed, tuple(map(str, targets))),
        default=chain_text(parse_chain(catalog, default, " in default")) or outer.default,
    ):
        yield
