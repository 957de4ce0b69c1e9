"""The result of a check, and the findings that the rules add to."""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any

from .._data.errors import AttentionError


@dataclass(frozen=True)
class Problem:
    """An error or a warning about a server's flags.

    Attributes:
        code: A stable word for programs.
        flag: The flag or variable to blame.
        message: What is wrong.
        hint: What to do about it.
    """

    code: str
    flag: str
    message: str
    hint: str = ""

    def __str__(self) -> str:
        return f"{self.flag}: {self.message} {self.hint}".rstrip()


@dataclass(frozen=True)
class Change:
    """A value that the server would replace.

    Attributes:
        flag: Whose it is.
        old: As the user gave it, or None.
        new: As the server would run.
        reason: Why.
    """

    flag: str
    old: Any
    new: Any
    reason: str

    def __str__(self) -> str:
        return f"{self.flag}: {'unset' if self.old is None else self.old} becomes {self.new}, because {self.reason}."


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What `check_deployment` found for one platform.

    Attributes:
        platform: Its name.
        errors: Why the server cannot run with these flags.
        warnings: What is doubtful.
        changes: The values that the server would replace.
        not_checked: The flags that have nothing to do with attention, as far as we know.
        assumed: What could not be known, and was taken for granted.
        resolved: The backends and every checked setting, as the server would run.
        launch_args: The flags to give the server, in its own spelling. Empty unless `ok`.
    """

    platform: str
    errors: list[Problem]
    warnings: list[Problem]
    changes: list[Change]
    not_checked: list[str]
    assumed: list[str]
    resolved: dict[str, Any]
    launch_args: list[str]

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """Its entry in the JSON of `attn-registry check`."""
        return {"platform": self.platform, "ok": self.ok} | asdict(self)

    def raise_for_errors(self) -> None:
        """Turn the errors into an exception.

        Raises:
            AttentionError: There is at least one. The message lists them all.
        """
        if self.errors:
            lines = "".join(f"\n  {error}" for error in self.errors)
            raise AttentionError(f"The attention settings cannot run on {self.platform}:{lines}")


@dataclass
class Findings:
    strict: bool
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def copy(self) -> "Findings":
        return copy.deepcopy(self)

    def error(self, code: str, flag: str, message: str, hint: str = "") -> None:
        _add(self.errors, Problem(code, flag, _sentence(message), _sentence(hint)))

    def warn(self, code: str, flag: str, message: str, hint: str = "") -> None:
        _add(self.warnings, Problem(code, flag, _sentence(message), _sentence(hint)))

    def doubt(self, code: str, flag: str, message: str, hint: str = "") -> None:
        """A warning that `strict` turns into an error."""
        (self.error if self.strict else self.warn)(code, flag, message, hint)

    def adjust(self, flag: str, old: object, new: object, reason: str, *, explicit: bool) -> None:
        """The server would do this too. It is a doubt where it overrides what the user wrote."""
        if old == new:
            return
        _add(self.changes, Change(flag, old, new, reason))
        if explicit:
            self.doubt("overridden", flag, f"{old} is replaced by {new}, because {reason}", f"Write {flag} {new}")


def _add(items: list[Any], item: object) -> None:
    if item not in items:
        items.append(item)


def _sentence(text: str) -> str:
    return text if not text or text.endswith((".", "?")) else f"{text}."
