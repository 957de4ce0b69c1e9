"""The settings in force in this thread or task: `use` and `component`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .._data.errors import AttentionError, AttentionWarning
from .._data.frozen import Memo
from .._data.measurements import SizesLike
from .._data.text import shown
from .._registry.registry import Registry, default_registry
from .blocks import block
from .parsing import ComponentsLike, OptionsLike, RequestLike, chain_text, parse_allowed, parse_chain, parse_component
from .settings import Settings
from .stored import MeasurementsLike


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
        raise AttentionError(f"registry must be a Registry, not {shown(registry)}.")
    return registry or current_scope().registry


@contextmanager
def entered(**changes: Any) -> Iterator[None]:
    # No token: a generator may be finished in another thread's context than it was started in.
    outer = current_scope()
    _scope.set(dataclasses.replace(outer, **changes))
    try:
        yield
    finally:
        _scope.set(outer)


@block(_scope)
def use(
    backend: RequestLike = None,
    components: ComponentsLike = None,
    backend_options: OptionsLike = None,
    *,
    registry: Registry | None = None,
    verify: bool | None = None,
    typical: SizesLike = None,
    measurements: MeasurementsLike = None,
) -> Iterator[None]:
    """Set the user's requests for the layers built, and the one-off calls made, in this thread or task.

    Args:
        backend: The global request: a name, or a chain such as "triton/auto".
        components: A request for each "component" or "component.role". One that reaches no layer gets a warning.
        backend_options: Options by backend name, which that backend checks.
        registry: A private registry to put in force.
        verify: Choose a backend only once one small call through it has matched the reference.
        typical: The layers' usual sizes, which say which measurements apply.
        measurements: Their file, or False to ignore them.

    Returns:
        A context manager, which also decorates a function, a coroutine or a generator.

    Raises:
        AttentionError: On entry, if a setting is invalid or names an unknown backend.
    """
    registry = registry_in_force(registry)
    settings = Settings.parse(
        registry._catalog(), "use", backend, components, backend_options, verify, typical, measurements
    )
    with entered(registry=registry, settings=(settings, *current_scope().settings)):
        yield
    for message in settings.unreached():
        warnings.warn(message, AttentionWarning, stacklevel=4)


@block(_scope)
def component(name: str, allowed: Iterable[str] | None = None, default: RequestLike = None) -> Iterator[None]:
    """Name the part of a model that is built or called inside.

    Args:
        name: Such as "text_encoder".
        allowed: The only backends that this part can use. It holds against every request.
        default: The model's suggestion, which any request of the user's beats.

    Returns:
        A context manager, which also decorates a function, a coroutine or a generator.

    Raises:
        AttentionError: On entry, if an argument is invalid or names an unknown backend.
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
