"""Cuts a launch line, as people paste it, into flags and their values."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from .._data.errors import AttentionError

MAX_WORDS = 10_000


class Command(NamedTuple):
    #: Each flag as typed, and the words after it. Words before any flag come under "".
    flags: list[tuple[str, list[str]]]
    #: The variables that are set ahead of the program.
    variables: dict[str, str]


def read_command(line: str | Sequence[object]) -> Command:
    words = [line] if isinstance(line, str) else [str(word) for word in line]
    # One word that holds several is a whole command in quotes.
    if isinstance(line, str) or (
        len(words) == 1 and re.search(r"^\S*\s+\S", words[0]) and not re.match(r"--[\w.-]+=", words[0])
    ):
        words = _split(words[0])
    if len(words) > MAX_WORDS:
        raise AttentionError(f"The command has {len(words):,} words, and the limit is {MAX_WORDS:,}.")
    # A line continuation that a shell did not remove.
    words = [word for word in words if word.strip() != "\\" and word not in ("\n", "\r\n", "--")]
    start = _after_program(words)
    settings = (re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", word) for word in words[:start])
    variables = {found[1]: found[2] for found in settings if found}

    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in words[start:]:
        # Word processors turn two hyphens into a dash.
        if re.match(r"(--?|[\u2013\u2014]-?)[A-Za-z]", word):
            name, equals, value = word.partition("=")
            flags.append((name, [value] if equals else []))
        else:
            flags[-1][1].append(word)
    if words[start - 1 : start] == ["serve"] and flags[0][1]:
        flags.insert(1, ("--model-path", [flags[0][1].pop(0)]))
    return Command([each for each in flags if each != ("", [])], variables)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(re.sub(r"(?m)^\s*#.*|\\\r?\n", " ", line))
    except ValueError as error:
        raise AttentionError(f"The command cannot be split into words ({error}). Check its quotes.") from None
    start = _after_program(words)
    ends = (at for at, word in enumerate(words) if at >= start and re.fullmatch(r"[|&;]+|[12&]?>.*", word))
    return words[: next(ends, None)]


def _after_program(words: Sequence[str]) -> int:
    """Whatever launches the server (python, uv, docker run) has flags of its own, which are not the server's."""
    for at, word in enumerate(words):
        if word.endswith("sglang.launch_server"):
            return at + 1
        if word.endswith("sglang") and words[at + 1 : at + 2] == ["serve"]:
            return at + 2
    return next((at for at, word in enumerate(words) if not re.match(r"[A-Z_][A-Z0-9_]*=", word)), len(words))
