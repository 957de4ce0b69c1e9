"""What an engine's package declares, and how the installed ones are found."""

from __future__ import annotations

import importlib.metadata
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .._data.errors import AttentionError
from .._data.text import fold, one_of
from .values import Reader

if TYPE_CHECKING:
    from .._models.layers import Model
    from .command import Command
    from .state import Launch

GROUP = "attn_registry.engines"
DEFAULT_ENGINE = "sglang"
PHASES = ("prefill", "decode")


def key_of(flag: str) -> str:
    return fold(flag.lstrip("-"))


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@dataclass(frozen=True)
class Flag:
    """A flag that the rules read."""

    name: str
    read: Reader
    help: str
    default: object = None
    aliases: tuple[str, ...] = ()
    #: Spellings that only an older release takes.
    removed: tuple[str, ...] = ()
    #: It has a `--no-` form.
    negatable: bool = False
    #: `--flag.KEY VALUE` sets one of its entries.
    dotted: bool = False
    #: The verdict depends on its value.
    decisive: bool = True

    @property
    def key(self) -> str:
        return key_of(self.name)


@dataclass(frozen=True, kw_only=True)
class Server:
    """One argument parser of an engine, and the rules behind it."""

    #: As in "SGLang 1.0.1".
    title: str
    flags: tuple[Flag, ...]
    rules: Callable[[Launch], None]
    #: The key of the flag that names the model.
    model_key: str
    #: A word that belongs to no flag names the model even if it does not come first.
    model_anywhere: bool = False
    #: The key of the flag whose JSON changes the model's config.
    overrides_key: str = ""
    #: The backends to try for a remedy, best first.
    remedies: tuple[str, ...] = ()
    #: A file of all the parser's flags. Each ends in "=" if it takes one value, or in "+" if it takes any number.
    flag_list: Path | None = None
    #: In the same notation, the flags that the server takes before its parser sees them.
    unlisted: tuple[str, ...] = ()
    #: Matches the flags that bear on attention. Without a `Flag`, one of them leaves the verdict unknown.
    bears_on_attention: str = "(?!)"
    #: Removed flags that need no rule, each with the words that replace it.
    retired: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The parser takes underscores for hyphens.
    underscores: bool = False

    @cached_property
    def by_spelling(self) -> dict[str, Flag]:
        found = {name: flag for flag in self.flags for name in (flag.name, *flag.aliases, *flag.removed)}
        return found | {f"--no-{flag.name[2:]}": flag for flag in self.flags if flag.negatable}

    @cached_property
    def arities(self) -> dict[str, str]:
        """From each flag of `flag_list` and `unlisted` to "", "=" or "+"."""
        words = self.flag_list.read_text(encoding="utf-8").split() if self.flag_list else ()
        return {word.rstrip("=+"): word[len(word.rstrip("=+")) :] for word in (*words, *self.unlisted)}

    def unmodelled(self, flag: str) -> bool:
        return re.search(self.bears_on_attention, flag) is not None


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The light part of an engine's package: enough to recognise its commands."""

    name: str
    #: Each is a pattern for every word of a program, as ("vllm", "serve"). The words' folders do not count.
    programs: tuple[tuple[str, ...], ...]
    #: A pattern for the container images whose entry point is the server.
    images: str = "(?!)"
    #: Paths as "module:name". A command gets "server", and a runner's own parser "runner".
    servers: Mapping[str, str]
    #: Names another of `servers`, where the command or its model calls for it.
    dispatch: Callable[[Command, Model], str] = lambda command, model: "server"

    def server(self, kind: str) -> Server:
        found: Server = pkgutil.resolve_name(self.servers.get(kind, self.servers["server"]))
        return found


@cache
def installed_engines() -> dict[str, Engine]:
    engines = (entry.load() for entry in importlib.metadata.entry_points(group=GROUP))
    return {engine.name: engine for engine in sorted(engines, key=lambda each: each.name)}


def find_engine(name: str) -> Engine:
    if not (engines := installed_engines()):
        raise AttentionError("No engine's rules are installed. Reinstall attn-registry, which has them.")
    return engines[one_of("engine", name, engines)]
