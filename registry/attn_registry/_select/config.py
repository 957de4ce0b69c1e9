"""The settings of the whole process: three environment variables, and the file that one of them names."""

import dataclasses
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._data.deny import Deny, merged_conditions
from .._data.errors import AttentionError, AttentionWarning
from .._data.files import identity
from .._data.text import did_you_mean, fold, one_of, shown
from .._machine.named import NAMED_PLATFORMS
from .._registry.catalog import Catalog, Target, other_engines
from .dead_rules import why_dead
from .denials import CONFIG_VARIABLE, Rules
from .settings import Settings
from .stored import parse_location

BACKEND_VARIABLE = "ATTN_REGISTRY_BACKEND"
MEASUREMENTS_VARIABLE = "ATTN_REGISTRY_MEASUREMENTS"

# Every one-off call asks, and os.environ takes a microsecond to say that a variable is not set.
_RAW = getattr(os.environ, "_data", None)
_VARIABLES = (BACKEND_VARIABLE, MEASUREMENTS_VARIABLE, CONFIG_VARIABLE)
_BACKEND, _MEASUREMENTS, _CONFIG = map(os.environ.encodekey, _VARIABLES)

_MOST_WARNINGS = 10
_KEYS = ("version", "backend", "components", "backend_options", "deny", "measurements")
_RULE_KEYS = ("backend", "reason", "packages", "platform", "spec")


def environment() -> tuple[Any, ...]:
    """Changes with the variables, and with the config file."""
    if _RAW is not None and _CONFIG not in _RAW:
        return _RAW.get(_BACKEND), _RAW.get(_MEASUREMENTS)
    *values, path = (os.environ.get(name, "").strip() for name in _VARIABLES)
    return *values, path, identity(os.path.expanduser(path))


def process_settings(catalog: Catalog) -> list[Settings]:
    """Highest precedence first."""
    backend, measurements, config = (os.environ.get(name, "").strip() for name in _VARIABLES)
    found = [Settings(BACKEND_VARIABLE, backend)] if backend else []
    if measurements:
        found.append(Settings(MEASUREMENTS_VARIABLE, measurements=parse_location(measurements)))
    if config:
        path = Path(config).expanduser()
        found.append(catalog.memo.fetch(("config", path, identity(path)), lambda: _load(catalog, path)))
    return found


def deny_rules(catalog: Catalog) -> Rules:
    return tuple(rule for settings in process_settings(catalog) for rule in settings.deny)


def _load(catalog: Catalog, path: Path) -> Settings:
    # Imported here, so that processes without a file do not pay for YAML.
    from .._data.documents import read_document

    content = read_document(path, f"{CONFIG_VARIABLE} file")
    remarks = ["It holds no settings. If that is meant, write {} in it."] if content is None else []
    try:
        values = _keyed("The file", {} if content is None else content, _KEYS)
        values = {key: value for key, value in values.items() if value is not None}
        if str(values.get("version", 1)) != "1":
            raise AttentionError(
                f"It has version {values['version']}, and this release reads 1. Upgrade attn-registry."
            )
        measurements = parse_location(values.get("measurements"), path.parent)
        options = values.get("backend_options")
        if isinstance(options, Mapping):
            options = {name: given or {} for name, given in options.items() if _installed(catalog, name, remarks)}
        settings = Settings.parse(
            catalog, CONFIG_VARIABLE, values.get("backend"), values.get("components"), options, None, None, measurements
        )
        rules = tuple(_rules(catalog, values.get("deny", []), remarks))
    except AttentionError as error:
        raise type(error)(f"In the {CONFIG_VARIABLE} file {path}: {error!s:.2000}") from None
    _warn(path, remarks)
    return settings.denying(rules)


def _keyed(what: str, content: object, keys: Collection[str]) -> dict[str, Any]:
    """The mapping with its keys folded."""
    if not isinstance(content, Mapping):
        raise AttentionError(f"{what} must be a mapping with keys among {', '.join(keys)}, not {shown(content)}.")
    values = {}
    for typed, value in content.items():
        if (key := one_of("key", typed, keys)) in values:
            raise AttentionError(f"The key '{key}' is there twice. Keep one.")
        values[key] = value
    return values


def _rules(catalog: Catalog, entries: object, remarks: list[str]) -> Iterator[tuple[Target, Deny]]:
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        try:
            values = _keyed("It", entry, _RULE_KEYS)
            if not values.get("backend"):
                raise AttentionError("It needs a backend.")
            names = values["backend"] if isinstance(values["backend"], list) else [values["backend"]]
            targets = dict.fromkeys(catalog.target(name) for name in names if _installed(catalog, name, remarks))
            # The rule is checked even where its backend is absent, so that one machine can vet a fleet's file.
            rules = [
                Deny(
                    values.get("reason", ""),
                    **{key: values.get(key, {}) for key in ("packages", "spec")},
                    platform=each,
                )
                for each in _platform_conditions(values.get("platform", {}))
            ]
            remarks += (f"Deny rule {number} has a condition that never holds. {why}" for why in why_dead(rules[0]))
            yield from ((target, _by_distribution(catalog, target, rule)) for target in targets for rule in rules)
        except AttentionError as error:
            raise AttentionError(f"Deny rule {number} is wrong. {error}") from None


def _platform_conditions(given: object) -> list[Any]:
    """One for each kind. A named platform stands for its architecture, since real machines do not carry our names."""
    if not isinstance(given, str | list):
        return [given]
    by_kind: dict[str, dict[str, Any]] = {}
    for name in given if isinstance(given, list) and given else [given]:
        platform = NAMED_PLATFORMS[one_of("platform name", name, NAMED_PLATFORMS)]
        conditions = by_kind.setdefault(platform.kind, {"kind": platform.kind})
        for key in ("sm", "arch"):
            if value := getattr(platform, key):
                conditions.setdefault(key, []).append(value)
    return list(by_kind.values())


def _by_distribution(catalog: Catalog, target: Target, rule: Deny) -> Deny:
    """People know a package by its import name as often as by its distribution's."""
    parts = [part for candidate in catalog.candidates if candidate.answers_to(target) for part in candidate.parts]
    declared = [package for part in parts for package in part.packages]
    names = {fold(each.module): each.distribution for each in declared if each.module}
    names |= {fold(each.distribution): each.distribution for each in declared}
    if all(names.get(fold(name), name) == name for name in rule.packages):
        return rule
    packages = merged_conditions((names.get(fold(name), name), values) for name, values in rule.packages.items())
    return dataclasses.replace(rule, packages=packages)


def _installed(catalog: Catalog, name: object, remarks: list[str]) -> bool:
    """One file serves machines with different plugins, so an absent backend is no error."""
    if not isinstance(name, str) or catalog.find(name):
        return True
    if not other_engines(name):
        nearest = did_you_mean(name, catalog.backends) if len(remarks) < _MOST_WARNINGS else ""
        remarks.append(f"{shown(name)} is not a backend here, so its entry has no effect.{nearest}")
    return False


def _warn(path: Path, remarks: list[str]) -> None:
    messages = list(dict.fromkeys(remarks))
    if len(messages) > _MOST_WARNINGS:
        messages[_MOST_WARNINGS:] = [f"There are {len(messages) - _MOST_WARNINGS:,} more warnings."]
    for message in messages:
        warnings.warn(f"In the {CONFIG_VARIABLE} file {path}: {message:.500}", AttentionWarning, stacklevel=2)
