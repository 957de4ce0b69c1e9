"""What the user gave: a command line, a mapping or a namespace, over the file that it names."""

import argparse
import difflib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from .._data.errors import AttentionError
from .._data.text import fold, shown
from .command import read_command
from .flags import BY_KEY, SKIP_SOFTMAX, Flag, flag_of, key_of
from .report import Findings
from .values import sizes, switch

FlagsLike: TypeAlias = str | Sequence[str] | Mapping[str, Any] | argparse.Namespace

_COMPONENTS = "component_attention_backends"
# The server's own flags that look like slips of ours.
_LOOKALIKES = ("enable_mps", "enable_mm", "ep_size", "dcp", "cp_size")
_ALSO_THE_SERVERS = ("half", "float", "bf16")


@dataclass
class UserFlags:
    #: Our flags by key, read.
    values: dict[str, Any] = field(default_factory=dict)
    #: Our flags whose value could not be read. Rules that depend on one say nothing.
    unreadable: set[str] = field(default_factory=set)
    #: `--component-attention-backends.NAME` by name.
    components: dict[str, Any] = field(default_factory=dict)
    #: Everything else, as words for the server.
    others: list[list[str]] = field(default_factory=list)
    variables: dict[str, float] = field(default_factory=dict)


def respelt(findings: Findings, flag: str, typed: str, spelling: str) -> None:
    findings.warn("spelling", flag, f"The server does not take {typed}, so launch_args has {spelling}")


def read_user_flags(flags: FlagsLike, env: Mapping[str, str] | None, findings: Findings) -> UserFlags:
    reader, variables = _Reader(findings), dict(os.environ if env is None else env)
    if isinstance(flags, argparse.Namespace | Mapping):
        reader.mapping(vars(flags) if isinstance(flags, argparse.Namespace) else flags)
    elif isinstance(flags, Sequence):
        try:
            command = read_command(flags)
        except AttentionError as error:
            findings.error("command", "the command", str(error))
        else:
            variables |= command.variables
            for name, words in command.flags:
                reader.words(name, words)
    else:
        raise AttentionError(f"flags must be a list, a mapping or an argparse namespace, not {type(flags).__name__}.")

    user_flags = reader.user_flags
    if path := user_flags.values.pop("config", None):
        below = _read_file(Path(os.path.expanduser(path)), findings)
        typed = {key_of(words[0]) for words in user_flags.others}
        user_flags.unreadable |= below.unreadable - user_flags.values.keys()
        user_flags.values, user_flags.components = (
            below.values | user_flags.values,
            below.components | user_flags.components,
        )
        user_flags.others = [words for words in below.others if key_of(words[0]) not in typed] + user_flags.others
    user_flags.variables = _read_variables(variables, findings)
    return user_flags


def _read_file(path: Path, findings: Findings) -> UserFlags:
    # Imported here, so that a check without a file does not pay for YAML.
    from .._data.documents import read_document

    reader = _Reader(findings, f"In {path}: ")
    try:
        content = read_document(path, "config file")
        if not isinstance(content, Mapping | None):
            raise AttentionError(f"The config file {path} must map flags to values, as in 'page-size: 64'.")
    except (AttentionError, ValueError) as error:
        findings.error("config", "--config", str(error))
        return reader.user_flags
    if content is None:
        findings.warn("empty", "--config", f"The config file {path} holds no flags", "If that is meant, leave it out")
    reader.mapping(content or {})
    if reader.user_flags.values.pop("config", None):
        findings.error("config", "--config", f"The config file {path} names another", "Merge the two")
    odd = any(
        not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", str(key)) or value is None for key, value in (content or {}).items()
    )
    if odd or path.suffix not in (".yaml", ".yml"):
        message = "The server reads only .yaml files, whose keys have hyphens and lower case, and that hold no null"
        findings.warn("spelling", "--config", f"{message}, so launch_args has the file's flags instead")
    return reader.user_flags


def _read_variables(env: Mapping[str, str], findings: Findings) -> dict[str, float]:
    found = {}
    for name in SKIP_SOFTMAX.values():
        try:
            value = float(str(env.get(name) or "").strip() or 0)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            findings.error(
                "value", name, f"{shown(env[name])} is not a valid float of at least 0", "Write a number, or unset it"
            )
        elif value:
            found[name] = value
    return found


class _Reader:
    def __init__(self, findings: Findings, where: str = "") -> None:
        self.findings, self.where, self.user_flags = findings, where, UserFlags()

    def words(self, typed: str, words: list[str]) -> None:
        key, dot, component = typed.lstrip("-\u2013\u2014").partition(".")
        flag, value = self._find(key)
        if flag is None or (dot and flag.key != _COMPONENTS):
            self._other([typed, *words] if typed else words)
            return
        spellings = (flag.name, *flag.aliases, "--no-dcp-replicate-q-proj")
        if typed.partition(".")[0] not in spellings and typed not in flag.removed:
            respelt(self.findings, flag.name, typed, flag.name)
        if flag.read is switch and not words:
            self._set(flag, key, value)
        elif not words or (len(words) > 1 and flag.read is not sizes):
            found = f"{len(words)}: {shown(words)}" if words else "none"
            self.findings.error("value", flag.name, f"It takes one value, and has {found}", f"It is {flag.help}")
            self.user_flags.unreadable.add(flag.key)
        elif dot:
            self.user_flags.components[component] = words[0]
        else:
            self._set(flag, key, words if flag.read is sizes else words[0])

    def mapping(self, values: Mapping[Any, Any]) -> None:
        for typed, value in values.items():
            key, dot, component = str(typed).strip().lstrip("-").partition(".")
            flag, truth = self._find(key)
            if value is None:
                continue
            if flag is None or (dot and flag.key != _COMPONENTS):
                if not re.fullmatch(r"[A-Za-z][\w-]*", key) or "=" in component:
                    self.findings.error(
                        "value", str(typed), f"{self.where}{shown(typed)} cannot be a flag's name", "Remove it"
                    )
                elif value is not False:
                    self._other([flag_of(fold(key)) + dot + component, *_as_words(value)])
            elif dot:
                self.user_flags.components[component] = value
            elif truth or value is True:
                self._set(flag, key, value if truth else False)

    def _find(self, key: str) -> tuple[Flag | None, bool]:
        """The flag, and False if this is its negation."""
        return (
            (BY_KEY["dcp_replicate_q_proj"], False)
            if fold(key) == "no_dcp_replicate_q_proj"
            else (BY_KEY.get(fold(key)), True)
        )

    def _set(self, flag: Flag, key: str, typed: object) -> None:
        try:
            value = flag.read(flag.key, typed)
        except AttentionError as error:
            self.findings.error("value", flag.name, f"{self.where}{error}", f"It is {flag.help}")
            self.user_flags.unreadable.add(flag.key)
            return
        if flag_of(fold(key)) in flag.removed and value:
            self.findings.warn(
                "spelling", flag_of(fold(key)), "It was removed in SGLang 1.0, so launch_args has its successor"
            )
        if isinstance(typed, str) and flag.read is switch:
            respelt(self.findings, flag.name, "a value after it", "the switch alone")
        elif isinstance(typed, str) and isinstance(value, str) and typed != value and typed not in _ALSO_THE_SERVERS:
            respelt(self.findings, flag.name, repr(typed), repr(value))
        if (earlier := self.user_flags.values.get(flag.key, value)) != value:
            self.findings.warn(
                "repeated", flag.name, f"{self.where}It is given twice: {shown(value)} wins over {shown(earlier)}"
            )
        self.user_flags.values[flag.key] = value

    def _other(self, words: list[str]) -> None:
        self.user_flags.others.append(words)
        key = key_of(words[0])[:100]
        if not words[0].startswith("-") or key in _LOOKALIKES:
            return
        # The server takes an unambiguous prefix for the whole flag.
        near = [name for name in BY_KEY if len(key) > 5 and name.startswith(key)][:1]
        near = near or difflib.get_close_matches(key, BY_KEY, n=1, cutoff=0.85)
        if near and not key.endswith(f"_{near[0]}"):
            hint = f"Did you mean {BY_KEY[near[0]].name}?"
            self.findings.doubt(
                "near_miss", words[0], f"{self.where}It is not checked, but is close to a flag that is", hint
            )


def _as_words(value: object) -> list[str]:
    """As the server expands a file's values."""
    if value is True:
        return []
    if isinstance(value, list | tuple):
        return [word for item in value for word in _as_words(item) or ["true"]]
    try:
        return [json.dumps(value, default=str, skipkeys=True) if isinstance(value, Mapping) else str(value)]
    except ValueError:
        return [str(value)]
