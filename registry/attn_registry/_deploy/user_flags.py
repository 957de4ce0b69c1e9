"""What the user gave: a command's words, a mapping or a namespace, over the file that it names."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._data.errors import AttentionError
from .._data.text import fold, shown
from .engine import Flag, Server, flag_of
from .report import Findings
from .shell import expanded, is_flag, unexpanded
from .values import sizes, switch

_ALSO_THE_SERVERS = ("half", "float", "bf16")


@dataclass(frozen=True)
class Entry:
    """One flag with its values, or one word that stands alone."""

    #: As typed, unless the server would not take that.
    words: tuple[str, ...]
    #: Of the `Flag` that it sets, if any.
    key: str | None = None


@dataclass
class UserFlags:
    entries: list[Entry] = field(default_factory=list)
    #: The flags that the rules read, by key.
    values: dict[str, Any] = field(default_factory=dict)
    #: What `--flag.NAME VALUE` set, by key and name.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The keys whose value is wrong or unknown. Rules that depend on one say nothing.
    unreadable: set[str] = field(default_factory=set)
    not_checked: list[str] = field(default_factory=list)
    #: What the file of `--config` holds.
    file_entries: list[Entry] = field(default_factory=list)
    #: The server cannot read that file as it is.
    file_unusable: bool = False


def respelt(findings: Findings, flag: str, typed: str, spelling: str) -> None:
    findings.warn("spelling", flag, f"The server does not take {typed}, so launch_args has {spelling}")


class Reader:
    """Reads one source of flags into `user_flags`."""

    def __init__(self, server: Server, findings: Findings, variables: Mapping[str, str], where: str = "") -> None:
        self.server, self.findings, self.variables, self.where = server, findings, variables, where
        self.user_flags = UserFlags()

    def read_words(self, words: Sequence[str]) -> None:
        for typed, values, joined in _groups(words):
            name, dot, part = typed.partition(".")
            spelling = self._spelling(name) if name else ""
            flag = self.server.by_spelling.get(spelling)
            if flag and (flag.dotted or not dot):
                rest = self._modelled(flag, typed, spelling, part, values, joined)
            else:
                rest = self._other(typed, spelling, values, joined) if name else values
            for word in rest:
                self._alone(word, flag)

    def read_mapping(self, values: Mapping[Any, Any]) -> None:
        for typed, value in values.items():
            key, dot, part = str(typed).strip().lstrip("-").partition(".")
            spelling = self._spelling(flag_of(fold(key)))
            flag = self.server.by_spelling.get(spelling)
            if value is None:
                continue
            if not re.fullmatch(r"[A-Za-z][\w-]*", key) or "=" in part:
                message = f"{self.where}{shown(typed)} cannot be a flag's name"
                self.findings.error("value", str(typed), message, "Remove it")
            elif flag is None or (dot and not flag.dotted):
                if value is not False:
                    self._other(spelling + dot + part, spelling, _as_words(value), joined=False, whole=True)
            elif dot:
                self.user_flags.parts.setdefault(flag.key, {})[part] = value
                self.user_flags.entries.append(Entry((f"{flag.name}.{part}", *_as_words(value))))
            elif not spelling.startswith("--no-") or value is True:
                self._set(flag, spelling, False if spelling.startswith("--no-") else value)
                self.user_flags.entries.append(Entry(spelt(flag, self._value(flag, value)), flag.key))

    def _value(self, flag: Flag, typed: object) -> object:
        return self.user_flags.values.get(flag.key, typed)

    def _spelling(self, typed: str) -> str:
        """The flag that the server, or failing that a reader, would take it for."""
        known = self.server.by_spelling.keys() | self.server.arities.keys() | self.server.retired.keys()
        if typed in known:
            return typed
        plain = flag_of(fold(typed.lstrip("-\u2013\u2014")))
        # The server takes an unambiguous prefix for the whole flag.
        longer = [name for name in self.server.arities if name.startswith(plain)]
        meanings = {self.server.by_spelling.get(name, name) for name in longer}
        return longer[0] if plain not in known and len(meanings) == 1 and typed[1:2] == "-" else plain

    def _takes(self, typed: str, spelling: str) -> bool:
        return spelling.startswith(re.sub("_", "-", typed) if self.server.underscores else typed)

    def _modelled(self, flag: Flag, typed: str, spelling: str, part: str, values: list[str], joined: bool) -> list[str]:
        """Returns the words that are not the flag's own."""
        if flag.read is switch:
            count = int(joined or fold("".join(values[:1])) in ("true", "false", "yes", "no", "on", "off", "0", "1"))
        elif not values:
            self.findings.error("value", flag.name, "It takes one value, and has none", f"It is {flag.help}")
            self.user_flags.unreadable.add(flag.key)
            return []
        else:
            count = len(values) if flag.read is sizes else 1
        own, name = values[:count], typed.partition(".")[0]
        if not self._takes(name, spelling):
            respelt(self.findings, flag.name, name, flag.name)
            typed = spelling + typed[len(name) :]
        words, known = _typed(typed, own, joined), [expanded(word, self.variables) for word in own]
        if part:
            self.user_flags.parts.setdefault(flag.key, {})[part] = _json_or_text(known[0])
            if unexpanded(known[0]):
                self._unknown_value(flag, known[0])
        else:
            value = known if flag.read is sizes else known[0] if known else not spelling.startswith("--no-")
            words = words if (other := self._set(flag, spelling, value)) is None else other
        self.user_flags.entries.append(Entry(words, None if part else flag.key))
        return values[count:]

    def _set(self, flag: Flag, spelling: str, typed: object) -> tuple[str, ...] | None:
        """Returns other words for it, if the server would not take it as typed."""
        removed = spelling in flag.removed
        if removed and typed:
            message = f"{self.server.title} does not take it, so launch_args has {flag.name}"
            self.findings.warn("spelling", spelling, message)
        if any(map(unexpanded, typed if isinstance(typed, list) else [typed])):
            self._unknown_value(flag, typed)
            return spelt(flag, typed) if removed else None
        try:
            value = flag.read(flag.key, typed)
        except AttentionError as error:
            self.findings.error("value", flag.name, f"{self.where}{error}", f"It is {flag.help}")
            self.user_flags.unreadable.add(flag.key)
            return None
        if (earlier := self._value(flag, value)) != value:
            message = f"{self.where}It is given twice: {shown(value)} wins over {shown(earlier)}"
            self.findings.warn("repeated", flag.name, message)
        self.user_flags.values[flag.key] = value
        if isinstance(typed, str) and flag.read is switch:
            respelt(self.findings, flag.name, "a value after it", "the switch alone")
            return spelt(flag, value)
        if isinstance(typed, str) and isinstance(value, str) and typed != value and typed not in _ALSO_THE_SERVERS:
            respelt(self.findings, flag.name, repr(typed), repr(value))
            return spelt(flag, value)
        return spelt(flag, value) if removed else None

    def _unknown_value(self, flag: Flag, typed: object) -> None:
        self.user_flags.unreadable.add(flag.key)
        self.user_flags.values.pop(flag.key, None)
        if flag.decisive:
            message = f"{self.where}Its value {shown(typed)} is known only when the command runs"
            self.findings.unknown("unexpanded", flag.name, message, "Write the value itself")
        else:
            self.findings.assumed.append(f"{flag.name} gets a valid value")

    def _other(self, typed: str, spelling: str, values: list[str], joined: bool, whole: bool = False) -> list[str]:
        arity = "+" if whole else "=" if joined or "." in typed else self.server.arities.get(spelling, "+")
        own = values[: {"": 0, "=": 1}.get(arity)]
        name = typed.partition(".")[0]
        if spelling in self.server.retired:
            successor = self.server.retired[spelling]
            message = f"{self.server.title} no longer has it, so launch_args has {' '.join(successor) or 'dropped it'}"
            self.findings.warn("spelling", spelling, message)
            self.user_flags.entries.append(Entry(successor))
            return values[joined:]
        if spelling in self.server.arities and not self._takes(name, spelling):
            respelt(self.findings, spelling, name, spelling)
            typed = spelling + typed[len(name) :]
        self.user_flags.entries.append(Entry(_typed(typed, own, joined)))
        self.user_flags.not_checked.append(typed)
        self._judge(typed, spelling)
        return values[len(own) :]

    def _judge(self, typed: str, spelling: str) -> None:
        """A flag without a rule."""
        server, findings = self.server, self.findings
        absent = spelling not in server.arities
        near = difflib.get_close_matches(spelling[:100], server.by_spelling, n=1, cutoff=0.87) if absent else []
        if near and not spelling.endswith(near[0][1:]):
            message = f"{self.where}It is not checked, but is close to a flag that is"
            report = findings.unknown if server.arities else findings.doubt
            report("near_miss", typed, message, f"Did you mean {server.by_spelling[near[0]].name}?")
        elif server.unmodelled(spelling):
            cause = f"{server.title} does not have it" if absent and server.arities else "there is no rule for it here"
            message = f"{self.where}It bears on attention, and {cause}"
            findings.unknown("unmodelled", typed, message, "Leave it out to check the rest")
        elif absent and server.arities:
            hint = "Drop it, unless your release or a plugin has it"
            findings.warn("no_such_flag", typed, f"{self.where}{server.title} has no such flag", hint)

    def _alone(self, word: str, after: Flag | None) -> None:
        key = self.server.model_key
        model = next(flag for flag in self.server.flags if flag.key == key)
        first = key not in {*self.user_flags.values, *self.user_flags.unreadable}
        self.user_flags.entries.append(Entry((word,)))
        if first and (len(self.user_flags.entries) == 1 or self.server.model_anywhere):
            self._set(model, model.name, expanded(word, self.variables))
        elif unexpanded(word):
            message = f"{shown(word)} may stand for more flags"
            self.findings.unknown("unexpanded", "the command", message, "Write them out")
        elif after:
            message = f"It takes {'no' if after.read is switch else 'one'} value, and {shown(word)} is left over"
            self.findings.error("value", after.name, message, f"It is {after.help}")
        else:
            self.findings.warn("stray", "the command", "A word in it belongs to no flag", "Check its quotes")


def spelt(flag: Flag, value: object) -> tuple[str, ...]:
    """The words that give a flag this value."""
    if value is None or (flag.read is switch and not value):
        return (f"--no-{flag.name[2:]}",) if flag.negatable and value is False else ()
    return _typed(flag.name, _as_words(value), joined=False)


def _typed(name: str, values: Sequence[str], joined: bool) -> tuple[str, ...]:
    """A value that looks like a flag stays one only behind an equals sign."""
    return (f"{name}={values[0]}", *values[1:]) if values and (joined or is_flag(values[0])) else (name, *values)


def _groups(words: Sequence[str]) -> Iterator[tuple[str, list[str], bool]]:
    """Each flag, the words after it, and whether the first came after "=". Words before any flag come under ""."""
    group: tuple[str, list[str], bool] = ("", [], False)
    for word in words:
        if is_flag(word):
            yield group
            name, equals, value = word.partition("=")
            group = name, [value] if equals else [], bool(equals)
        elif word != "--":
            group[1].append(word)
    yield group


def _json_or_text(word: str) -> object:
    try:
        return json.loads(word.lower() if word in ("True", "False") else word)
    except (ValueError, RecursionError):
        return word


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
