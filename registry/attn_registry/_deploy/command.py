"""Finds the server's own command in what people paste: a script, `docker run`, `bash -c` or a Kubernetes list."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Any

from .._data.errors import AttentionError
from .._data.text import shown
from .engine import Engine, installed_engines
from .shell import expanded, is_flag, split_script, split_words, unexpanded

MAX_WORDS, MAX_CHARACTERS, _MAX_DEPTH = 10_000, 1 << 20, 4

_ASSIGNMENT = re.compile(r"(?:--env=|-e=?)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_ONLY_MENTION = ("echo", "printf", "grep", "pgrep", "pkill", "man", "which", "ls", "cat")


class NoServerError(AttentionError):
    """The text is a command, but not that of one server."""


@dataclass(frozen=True)
class Command:
    #: The words after the program.
    words: Sequence[str] = ()
    #: None for flags alone.
    engine: Engine | None = None
    program: tuple[str, ...] = ()
    #: What the command sets in the server's environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: What earlier statements set, which `$NAME` stands for.
    shell_variables: Mapping[str, str] = field(default_factory=dict)
    #: From a folder in the container to the one that is mounted there.
    mounts: Mapping[str, str] = field(default_factory=dict)
    #: The variables that a container takes from outside. None if there is no container, and so all are taken.
    inherits: frozenset[str] | None = None
    #: A file or a ConfigMap sets more variables.
    hidden_variables: bool = False

    def outside(self, path: str) -> str:
        """The path on this machine for one that the server sees."""
        for inner in sorted(self.mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{inner}/"):
                return self.mounts[inner] + path[len(inner) :]
        return path


def read_command(line: str | Sequence[object], engine_given: bool) -> Command:
    words = [line] if isinstance(line, str) else [str(word) for word in line]
    if len(words) > MAX_WORDS or sum(map(len, words)) > MAX_CHARACTERS:
        raise AttentionError(f"The command is over the limit of {MAX_WORDS:,} words or 1 MiB.")
    # One word that holds several is a whole command in quotes.
    whole = isinstance(line, str) or (len(words) == 1 and re.match(r"(?!--[\w.-]+=)\s*\S+\s+\S|\[", words[0]))
    text = words[0].removeprefix("\ufeff") if whole else ""
    if re.match(r'\s*(\[|\{\s*"|- )', text) or re.search(r"(?m)^[ \t-]*+(args|command):", text):
        return read_manifest(_load_yaml(text), engine_given)
    if not whole and words[:1] and words[0].startswith("[") and words[-1].endswith("]"):
        # What a shell leaves of a pasted list.
        words = list(filter(None, (word.removesuffix(",") for word in "\0".join(words)[1:-1].split("\0"))))
    statements = split_script(text) if whole else split_words(words)
    if sum(map(len, statements)) > MAX_WORDS:
        raise AttentionError(f"The command is over the limit of {MAX_WORDS:,} words.")
    return _only(list(_servers(statements, Command(), 0))) or _flags_alone(statements, Command(), engine_given)


def is_manifest(value: Mapping[Any, Any]) -> bool:
    return "apiVersion" in value or any(isinstance(value.get(key), list) for key in ("args", "command"))


def read_manifest(document: object, engine_given: bool) -> Command:
    """A Kubernetes object, container or argument list; or a Compose file."""
    if isinstance(document, list) and not any(isinstance(each, Mapping) for each in document):
        document = {"args": document}
    containers = [_container(each) for each in _containers(document)]
    if found := _only([each for words, around in containers for each in _servers([words], around, 0)]):
        return found
    if len(containers) != 1:
        raise NoServerError("It holds no container that starts a server")
    return _flags_alone([containers[0][0]], containers[0][1], engine_given)


def _load_yaml(text: str) -> object:
    # Imported here, so that a plain command does not pay for YAML.
    import yaml

    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise NoServerError("It uses YAML aliases, which are not expanded here")
        documents = list(yaml.load_all(text, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        # The parser's message would quote the text, secrets included.
        raise NoServerError("It looks like a list or a manifest, but is neither valid YAML nor JSON") from None
    return documents[0] if len(documents) == 1 else documents


def _containers(node: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(node, Mapping) and ("args" in node or "command" in node):
        yield node
    elif isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _containers(child)


def _container(container: Mapping[str, Any]) -> tuple[list[str], Command]:
    words = [str(container["image"])] if "image" in container else []
    for part in (container.get(key) or [] for key in ("entrypoint", "command", "args")):
        cut = split_words([str(word) for word in part]) if isinstance(part, list) else split_script(str(part))
        words += cut[0] if cut else []
    variables, listed = {}, container.get("env") or container.get("environment") or []
    listed = [f"{name}={value}" for name, value in listed.items()] if isinstance(listed, Mapping) else listed
    for entry in listed if isinstance(listed, list) else ():
        if isinstance(entry, Mapping):
            variables[str(entry.get("name"))] = str(entry.get("value", f"${entry.get('name')}"))
        elif found := _ASSIGNMENT.fullmatch(str(entry)):
            variables[found[1]] = found[2]
    hidden = "envFrom" in container or "env_file" in container
    return words, Command(variables=variables, shell_variables=variables, inherits=frozenset(), hidden_variables=hidden)


def _only(found: Sequence[Command]) -> Command | None:
    if len(found) > 1:
        raise NoServerError(f"It starts {len(found)} servers, and a check is for one")
    return found[0] if found else None


def _servers(statements: Sequence[Sequence[str]], around: Command, depth: int) -> Iterator[Command]:
    for words in statements:
        if words[0] == "export" or all(map(_ASSIGNMENT.fullmatch, words)):
            new = _with_launcher(words, around).variables
            around = replace(around, variables=new, shell_variables={**around.shell_variables, **new})
        elif words[0] not in _ONLY_MENTION:
            yield from _in_statement(words, around, depth)


def _in_statement(words: Sequence[str], around: Command, depth: int) -> Iterator[Command]:
    """Whatever launches the server (python, uv, docker run) has flags of its own, which are not the server's."""
    engines, names = installed_engines().values(), [word.rpartition("/")[2] for word in words]
    programs = [(engine, program) for engine in engines for program in engine.programs]
    for at, word in enumerate(words):
        for engine, program in programs:
            end = at + len(program)
            if end <= len(words) and all(map(re.fullmatch, program, names[at:end])):
                found = _with_launcher(words[:at], around)
                yield replace(found, words=words[end:], engine=engine, program=tuple(names[at:end]))
                return
        script = at and re.fullmatch(r"-[a-z]*c|--command|--wrap", words[at - 1]) and re.search(r"\s", word)
        if script and depth < _MAX_DEPTH and "python" not in names[max(at - 2, 0)]:
            yield from _servers(split_script(word), _with_launcher(words[:at], around), depth + 1)
            return
    for at, word in enumerate(takewhile(lambda each: not each.startswith("--entrypoint"), words)):
        for engine in (each for each in engines if re.fullmatch(each.images, word)):
            rest = words[at + 1 + (words[at + 1 : at + 2] == ["serve"]) :]
            if not rest or is_flag(rest[0]) or "/" in rest[0] or unexpanded(rest[0]):
                yield replace(_with_launcher(words[:at], around), words=rest, engine=engine, program=(word,))
                return


def _with_launcher(words: Sequence[str], around: Command) -> Command:
    """Adds the variables, mounts and container that the words ahead of a program set up."""
    variables, mounts, inherits = dict(around.variables), dict(around.mounts), around.inherits
    passed = frozenset(word for flag, word in pairwise(words) if flag in ("-e", "--env"))
    for before, word in pairwise(["", *words]):
        if word.rpartition("/")[2] in _CONTAINER_TOOLS:
            inherits, variables = passed, {name: value for name, value in variables.items() if name in passed}
        elif before in ("-v", "--volume") or word.startswith("--volume="):
            outer, inner, *_ = *expanded(word.removeprefix("--volume="), around.shell_variables).split(":"), ""
            mounts |= {inner.rstrip("/"): outer} if inner else {}
        elif found := _ASSIGNMENT.fullmatch(word):
            variables[found[1]] = expanded(found[2], around.shell_variables)[:4096]
    hidden = around.hidden_variables or any(word.startswith("--env-file") for word in words)
    return replace(around, variables=variables, mounts=mounts, inherits=inherits, hidden_variables=hidden)


def _flags_alone(statements: Sequence[Sequence[str]], around: Command, engine_given: bool) -> Command:
    words = statements[0] if statements else []
    start = next((at for at, word in enumerate(words) if is_flag(word) or not _ASSIGNMENT.fullmatch(word)), len(words))
    first = words[start] if start < len(words) else "--"
    if first == "--" and len(statements) > 1 and start:
        return _flags_alone(statements[1:], _with_launcher(words, around), engine_given)
    hub_name = engine_given and re.fullmatch(r"\w[\w.-]*/[\w.-]+", first)
    if not (first == "--" or is_flag(first) or hub_name or os.path.isfile(os.path.join(first, "config.json"))):
        raise NoServerError(f"{shown(first.partition('=')[0])} starts no server that is known here")
    return replace(_with_launcher(words[:start], around), words=words[start:])
