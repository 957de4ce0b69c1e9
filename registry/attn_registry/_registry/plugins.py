"""Loading plugins one by one, so that a failure is data and leaves nothing behind."""

import importlib.metadata
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import pluggy

from .._data.contract import Backend
from .._data.errors import PluginError
from .._data.rules import Rule
from .._data.text import describe_error, did_you_mean, fold, shown
from . import hooks

BLOCK_VARIABLE = "ATTN_REGISTRY_BLOCK"

_OUR_DISTRIBUTION = "attn_registry"


@dataclass(frozen=True)
class Plugin:
    name: str
    #: None for a plugin registered from code.
    distribution: str | None
    backends: tuple[Backend, ...]
    rules: tuple[Rule, ...] = ()

    @property
    def names(self) -> list[str]:
        """Every name and alias that it claims."""
        parts = [part for backend in self.backends for part in (backend, *backend.variants)]
        return [name for part in parts for name in dict.fromkeys((part.name, *part.aliases))]

    def without(self, names: Collection[str]) -> "Plugin":
        gone = {part.name for each in self.backends if each.name in names for part in (each, *each.variants)}
        backends = tuple(each for each in self.backends if each.name not in names)
        return replace(self, backends=backends, rules=tuple(each for each in self.rules if each.backend not in gone))

    def __str__(self) -> str:
        origin = f"of distribution '{self.distribution}'" if self.distribution else "registered from code"
        return f"plugin '{self.name}' {origin}"


@dataclass(frozen=True)
class PluginFailure:
    """An installed plugin that was left out.

    Attributes:
        plugin: The name of its entry point.
        distribution: The package that it came from.
        message: Why it was left out.
    """

    plugin: str
    distribution: str | None
    message: str

    def to_dict(self) -> dict[str, str | None]:
        """The three fields, as JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        return f"Plugin '{self.plugin}' of distribution '{self.distribution}' was not loaded: {self.message}"


def read_plugin(source: object, name: str, distribution: str | None = None) -> Plugin:
    """The declarations of a `Backend`, or of a module or object that implements the hooks."""
    backends, rules = ((source,), ()) if isinstance(source, Backend) else _call_hooks(source)
    plugin = Plugin(name, distribution, backends, rules)
    names = plugin.names
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise PluginError(f"Two of its backends claim the name '{repeated}'. Rename one.")
    return plugin


def _call_hooks(source: object) -> tuple[tuple[Backend, ...], tuple[Rule, ...]]:
    # A manager for each plugin: whatever goes wrong halfway is dropped with it.
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    known = list(vars(manager.hook))
    try:
        manager.register(source)
    except pluggy.PluginValidationError as error:
        raise PluginError(str(error)) from error
    for hook in sorted(vars(manager.hook).keys() - known):
        # An optional hook is one of a later release, which the plugin can do without.
        if not all(each.optionalhook for each in getattr(manager.hook, hook).get_hookimpls()):
            raise PluginError(f"It implements the unknown hook '{hook}'.{did_you_mean(hook, known)}")

    backends, rules = manager.hook.attention_backends(), manager.hook.deployment_rules()
    if not backends and not rules:
        raise PluginError(
            "It declares nothing. Give it a function attention_backends(), marked with "
            "@attn_registry.hookimpl, that returns its Backend declarations."
        )
    return _values("attention_backends", backends, Backend), _values("deployment_rules", rules, Rule)


def _values(hook: str, results: list[Any], kind: type) -> tuple[Any, ...]:
    values = tuple(results[0]) if results and isinstance(results[0], Iterable) else tuple(results)
    for value in values:
        if not isinstance(value, kind):
            raise PluginError(f"{hook}() must give {kind.__name__} values, not {shown(value)}.")
    return values


class Installed(NamedTuple):
    plugins: Sequence[Plugin] = ()
    failures: Sequence[PluginFailure] = ()
    #: A sentence for each name in the blocking variable.
    blocked: Sequence[str] = ()


def load_installed() -> Installed:
    plugins, failures = [], []
    unwanted = {fold(name) for name in os.environ.get(BLOCK_VARIABLE, "").replace(",", " ").split()}
    seen: set[str] = set()
    for entry in importlib.metadata.entry_points(group=hooks.GROUP):
        distribution = entry.dist.name if entry.dist else None
        seen |= (own := {fold(entry.name), fold(distribution or "")})
        if own & unwanted:
            continue
        try:
            plugin = read_plugin(entry.load(), entry.name, distribution)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failures.append(PluginFailure(entry.name, distribution, describe_error(error)))
            continue
        seen |= (own := {backend.name for backend in plugin.backends})
        plugins.append(plugin.without(own & unwanted))

    blocked = [
        f"'{name}' is blocked by {BLOCK_VARIABLE}."
        if name in seen
        else f"{BLOCK_VARIABLE} names '{name}', which is not installed.{did_you_mean(name, seen)}"
        for name in sorted(unwanted)
    ]
    refused = _clashes(plugins)
    failures += [PluginFailure(plugin.name, plugin.distribution, why) for plugin, why in refused.items()]
    return Installed([plugin for plugin in plugins if plugin not in refused], sorted(failures, key=str), blocked)


def clash_message(name: str, claimants: Sequence[Plugin]) -> str:
    owners = " and by ".join(sorted(str(plugin) for plugin in claimants))
    return f"The name '{name}' is claimed by {owners}. Rename or remove one of them."


def _clashes(plugins: Sequence[Plugin]) -> dict[Plugin, str]:
    """Who loses a contested name. Discovery order never decides, so outside claimants all lose."""
    claims: dict[str, list[Plugin]] = {}
    for plugin in plugins:
        for name in plugin.names:
            claims.setdefault(name, []).append(plugin)
    return {
        plugin: clash_message(name, claimants)
        for name, claimants in sorted(claims.items())
        for plugin in claimants
        if len(claimants) > 1 and fold(plugin.distribution or "") != _OUR_DISTRIBUTION
    }
