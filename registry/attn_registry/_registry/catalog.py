"""The registered backends at one moment: their names, their candidates, and what is cached about them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .._data.contract import AUTO, Backend, Variant
from .._data.errors import AttentionError, UnknownBackendError
from .._data.frozen import Memo
from .._data.text import did_you_mean, fold, listed, shown
from .._machine.software import installed_version
from .plugins import Plugin, PluginFailure


class Target(NamedTuple):
    """What a name stands for."""

    backend: str
    variant: str | None = None

    def __str__(self) -> str:
        return self.variant or self.backend


@dataclass(frozen=True, eq=False)
class Candidate:
    """Something that can be chosen: a backend, or one of its variants."""

    backend: Backend
    variant: Variant | None = None

    @property
    def name(self) -> str:
        return (self.variant or self.backend).name

    @property
    def parts(self) -> tuple[Variant, ...]:
        """The declarations whose requirements it must meet."""
        return (self.backend, self.variant) if self.variant else (self.backend,)

    @property
    def without_providers(self) -> Backend:
        """For checking or timing this candidate: under its name, no other can run in its place."""
        kept = [each for each in self.backend.variants if each.provides != self.name]
        return self.backend if len(kept) == len(self.backend.variants) else replace(self.backend, variants=kept)

    def declared(self, field: str) -> Any:
        """The variant's value for a field, or else the backend's."""
        value = getattr(self.variant, field, None)
        return getattr(self.backend, field) if value in (None, ()) else value

    def answers_to(self, target: Target) -> bool:
        return target.backend == self.backend.name and target.variant in (None, self.name, self.parts[-1].provides)


class Catalog:
    """Never changes. A registration makes a new one, so no cache outlives the backends that filled it."""

    def __init__(self, plugins: Sequence[Plugin], failures: Sequence[PluginFailure], blocked: Sequence[str]) -> None:
        backends = {backend: plugin.distribution for plugin in plugins for backend in plugin.backends}
        rules = [rule for plugin in plugins for rule in plugin.rules]
        self._distributions = backends
        self.backends = {backend.name: backend for backend in sorted(backends, key=lambda each: each.name)}
        self.rules = tuple(sorted(rules, key=lambda rule: (rule.backend, rule.name)))
        self.failures, self.blocked = tuple(failures), tuple(blocked)
        self.candidates = tuple(
            Candidate(backend, variant) for backend in self.backends.values() for variant in backend.variants or (None,)
        )
        self.memo: Memo[tuple[Any, ...], Any] = Memo()
        self._targets = {
            name: Target(backend.name, None if part is backend else part.name)
            for backend in self.backends.values()
            for part in (backend, *backend.variants)
            for name in (part.name, *part.aliases)
        }

    @property
    def absences(self) -> list[str]:
        """Why a backend that the user expects may not be here."""
        return [*self.blocked, *map(str, self.failures)]

    def origin(self, backend: Backend) -> dict[str, str | None]:
        """The distribution that provides it, with its version. Empty for one registered from code."""
        name = self._distributions[backend]
        found: dict[str, str | None] = self.memo.fetch(
            ("origin", name), lambda: {name: installed_version(name)} if name else {}
        )
        return found

    def find(self, name: str) -> Target | None:
        return self._targets.get(fold(name))

    def target(self, name: object, where: str = "", *, or_auto: bool = False) -> Target:
        """What `name` stands for. `where` finishes the error's first sentence."""
        if not isinstance(name, str):
            raise AttentionError(f"An attention backend's name{where} must be a string, not {shown(name)}.")
        if or_auto and fold(name) == AUTO:
            return Target(AUTO)
        if target := self.find(name):
            return target

        options = [*self.backends, AUTO] if or_auto else list(self.backends)
        message = f"Invalid attention backend '{name}'{where}. Available options are: {', '.join(options)}."
        if engines := other_engines(name):
            message += f" That name exists in {listed(engines, 'and')}, but no plugin here provides it."
        message += did_you_mean(name, [*self._targets, *options])
        raise UnknownBackendError(" ".join([message, *self.absences]))


def other_engines(name: str) -> list[str]:
    return [engine for engine, names in _other_engines().items() if fold(name) in names]


@cache
def _other_engines() -> dict[str, frozenset[str]]:
    import tomllib

    table = tomllib.loads(Path(__file__).with_name("other_engines.toml").read_text(encoding="utf-8"))
    return {engine: frozenset(names.split()) for engine, names in table.items()}
