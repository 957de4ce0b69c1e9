"""Small pieces of the sentences in errors and reasons."""

import difflib
import reprlib
from collections.abc import Collection, Iterable

from .errors import AttentionError

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 100, 200


def shown(value: object) -> str:
    """A user's value for a message: its repr, cut short."""
    return _BRIEF.repr(value)


def fold(name: str) -> str:
    """The spelling under which names are compared."""
    return name.strip().lower().replace("-", "_")


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence with a leading space that names the nearest option, or nothing if none is near."""
    by_folded = {fold(option): option for option in options}
    nearest = difflib.get_close_matches(fold(word)[:100], by_folded, n=1)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def one_of(what: str, value: object, options: Collection[str]) -> str:
    """`value` in its folded spelling, which must be among `options`."""
    if isinstance(value, str) and fold(value) in options:
        return fold(value)
    raise AttentionError(
        f"Invalid {what} {shown(value)}. Choose from: {', '.join(options)}.{did_you_mean(str(value), options)}"
    )


def listed(items: Iterable[object], last: str = "or") -> str:
    """'a, b or c'."""
    *head, tail = [str(item) for item in items] or ["none"]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def sizes_text(sizes: Collection[int], unit: str = "") -> str:
    """'16, 32 or 64', '80 to 121' or '8 to 256 in steps of 8'."""
    if isinstance(sizes, range) and len(sizes) > 3:
        steps = f" in steps of {sizes.step}" if sizes.step > 1 else ""
        return f"{unit}{sizes[0]} to {unit}{sizes[-1]}{steps}"
    return listed(f"{unit}{size}" for size in sorted(sizes))


def describe_error(error: BaseException) -> str:
    text = str(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def escaped(text: str) -> str:
    """One line, in which nothing would be obeyed by a terminal or taken for a second log record."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
