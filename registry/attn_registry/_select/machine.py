"""Adds to this machine's platforms what the registered backends want to know about it."""

import logging
from collections.abc import Sequence
from functools import partial

from .._data.contract import Fact
from .._data.platform import Platform
from .._machine.probe import broken_modules
from .._machine.software import installed_version
from .._registry.catalog import Catalog
from .denials import Rules
from .requirements import kernel_modules, unmet_requirements

log = logging.getLogger("attn_registry")


def with_software(catalog: Catalog, platforms: Sequence[Platform], deny: Rules) -> tuple[Platform, ...]:
    """Reads metadata and facts, once for each catalog. Other platforms pass through."""
    return tuple(
        catalog.memo.fetch(("software", each, deny), partial(_read, catalog, each, deny))
        if each.source == "detected"
        else each
        for each in platforms
    )


def with_imports_tried(catalog: Catalog, platforms: Sequence[Platform], deny: Rules) -> tuple[Platform, ...]:
    """As `with_software`, and tries the imports of every candidate that looks usable here."""
    platforms = with_software(catalog, platforms, deny)
    modules = tuple(
        module
        for candidate in catalog.candidates
        if any(each.source == "detected" and not unmet_requirements(candidate, each) for each in platforms)
        for module in kernel_modules(candidate)
    )
    broken = catalog.memo.fetch(("broken", modules), lambda: broken_modules(modules))
    return tuple(
        each.replace(broken={**each.broken, **broken}) if each.source == "detected" else each for each in platforms
    )


def _read(catalog: Catalog, platform: Platform, deny: Rules) -> Platform:
    parts = [part for candidate in catalog.candidates for part in candidate.parts]
    packages = [package for part in parts for package in part.packages]
    rules = [*(rule for part in parts for rule in part.deny), *(rule for _, rule in deny)]
    spellings: dict[str, list[str]] = {name: [name] for rule in rules for name in rule.packages}
    for package in packages:
        spellings.setdefault(package.distribution, [package.distribution]).extend(package.also_named)
    facts = {fact.name: fact for part in parts for fact in part.facts}
    return platform.filled(
        {name: next(filter(None, map(installed_version, spellings[name])), None) for name in sorted(spellings)},
        {name: _read_fact(fact) for name, fact in facts.items()},
    )


def _read_fact(fact: Fact) -> str | None:
    try:
        value = fact.read()
    except (Exception, SystemExit) as error:
        log.warning("The fact '%s' could not be read, and counts as absent: %r", fact.name, error)
        return None
    return None if value is None else str(value)
