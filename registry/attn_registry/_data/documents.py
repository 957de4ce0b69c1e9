"""YAML and JSON files as people write them, read within fixed limits."""

import json
from pathlib import Path
from typing import Any, Self

import yaml

from .errors import AttentionError
from .files import read_text
from .text import shown

MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS, MAX_DIGITS = 32, 50_000, 2_000_000, 1000


class Decimal(float):
    """A number that remembers its spelling, because the version 2.10 is not the version 2.1."""

    text: str

    @classmethod
    def spelt(cls, value: float | str, text: str | None = None) -> Self:
        number = cls(value)
        number.text = text or str(value)
        return number

    def __str__(self) -> str:
        return self.text


class _LimitError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Counts while it reads, so that a runaway file is refused before it is expanded."""

    depth = 0
    values = 0
    characters = 0

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        alias, values, characters = self.check_event(yaml.AliasEvent), self.values, self.characters
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _LimitError
        node = super().compose_node(parent, index)
        self.depth -= 1
        length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        # An alias counts as all that it stands for. One to a node that is still open has no end.
        more = self.sizes.get(id(node), (MAX_VALUES, 0)) if alias else (1, length)
        self.values, self.characters = self.values + more[0], self.characters + more[1]
        self.sizes[id(node)] = self.values - values, self.characters - characters
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise _LimitError
        # Converting a long number takes quadratic time.
        if node is not None and length > MAX_DIGITS and node.tag.endswith((":int", ":float")):
            raise yaml.MarkedYAMLError(problem=f"a number has over {MAX_DIGITS} digits", problem_mark=node.start_mark)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {shown(key.value)} is there twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> Decimal:
        return Decimal.spelt(self.construct_yaml_float(node), node.value)


_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_decimal)


def read_document(path: Path, what: str) -> Any:
    """The file's content, whatever its name ends in. An empty file gives None."""
    text = read_text(path, what)
    try:
        # JSON is not quite YAML: it may be indented with tabs, and 1e-3 is a number in it.
        try:
            return _within_limits(json.loads(text, parse_float=Decimal.spelt, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError:
            return yaml.load(text, _Loader)
    except (_LimitError, RecursionError):
        cause = (
            f"nests deeper than {MAX_DEPTH} levels, or holds over {MAX_VALUES:,} values "
            f"or {MAX_CHARACTERS:,} characters with its aliases expanded"
        )
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = f"is not valid YAML or JSON ({line}{error.problem!s:.300})"
    except (yaml.YAMLError, ArithmeticError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"is not valid YAML or JSON ({str(error).splitlines()[0]:.300})"
    raise AttentionError(f"The {what} {path} {cause}. Correct it there.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {shown(key)} is there twice")
        mapping[key] = value
    return mapping


def _within_limits(content: Any) -> Any:
    level, values = [content], 0
    for _ in range(MAX_DEPTH):
        values += len(level)
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        level = [item for container in containers for item in container]
    if level or values > MAX_VALUES:
        raise _LimitError
    return content
