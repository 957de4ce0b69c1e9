"""From what people type, or save in a file, to a flag's value. Each reader raises with the cause."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from .._data.errors import AttentionError
from .._data.text import did_you_mean, fold, listed, shown
from .._data.values import INT32_MAX

Reader: TypeAlias = Callable[[str, Any], Any]


def integer(least: int) -> Reader:
    def read(name: str, value: object) -> int:
        if isinstance(value, bool) or not re.fullmatch(r"[+-]?[0-9]{1,18}(\.0*)?", text := str(value).strip()):
            raise AttentionError(f"{name} must be a whole number, not {shown(value)}.")
        if not least <= (number := int(text.partition(".")[0])) <= INT32_MAX:
            raise AttentionError(f"{name} must be >= {least} and below 2^31, not {number}.")
        return number

    return read


def sizes(name: str, value: object) -> list[int]:
    items = value if isinstance(value, list | tuple) else [value]
    parts = [part for item in items for part in (re.split(r"[\s,\[\]]+", item) if isinstance(item, str) else [item])]
    if not (numbers := [integer(1)(f"Each of {name}", part) for part in parts if part != ""]):
        raise AttentionError(f"{name} must list at least one size.")
    return numbers


def choice(options: Collection[str], aliases: Mapping[str, str] | None = None) -> Reader:
    def read(name: str, value: object) -> str:
        word = fold(str(value))
        if (word := (aliases or {}).get(word, word)) not in options:
            raise AttentionError(
                f"Invalid {name}={shown(value)}; it takes {listed(options)}.{did_you_mean(word, options)}"
            )
        return word

    return read


def switch(name: str, value: object) -> bool:
    word = fold(str(value))
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise AttentionError(f"{name} is true or false, not {shown(value)}.")
    return word in ("true", "yes", "on", "1")


def text(name: str, value: object) -> str:
    if isinstance(value, bool | list | Mapping) or not str(value).strip():
        raise AttentionError(f"{name} must be a name or a path, not {shown(value)}.")
    return str(value).strip()


def json_object(name: str, value: object) -> Mapping[Any, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise AttentionError(f"{name} must be JSON ({error}). In a shell, put it in single quotes.") from None
    if not isinstance(value, Mapping):
        raise AttentionError(f"{name} must be a JSON object, not {shown(value)}.")
    return value


def as_given(name: str, value: object) -> object:
    """For what only the registry can check."""
    return value
