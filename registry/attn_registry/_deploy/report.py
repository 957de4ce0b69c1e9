"""The result of a check, and the findings that the rules add to."""

import copy
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from .._data.errors import AttentionError
from .engine import DEFAULT_ENGINE, PHASES
from .masking import masked, masked_words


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
        warnings: What is doubtful, `unknown` included.
        changes: The values that the server would replace.
        not_checked: The flags that have nothing to do with attention, as far as we know.
        assumed: What could not be known, and was taken for granted.
        resolved: The backends and every checked setting, as the server would run.
        launch_args: The flags as typed, with the changes that they need. Empty unless `ok`.
        engine: Whose rules were applied: "sglang" or "vllm".
        engine_backends: The backend for "prefill" and for "decode", in the engine's spelling, or None.
        unknown: Why there can be no verdict, short of an error.
    """

    platform: str
    errors: list[Problem]
    warnings: list[Problem]
    changes: list[Change]
    not_checked: list[str]
    assumed: list[str]
    resolved: dict[str, Any]
    launch_args: list[str]
    engine: str = DEFAULT_ENGINE
    engine_backends: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(PHASES))
    unknown: list[Problem] = field(default_factory=list)

    @property
    def verdict(self) -> Literal["pass", "fail", "unknown"]:
        """An error that holds whatever the unknown things turn out to be still makes it "fail"."""
        return "fail" if self.errors else "unknown" if self.unknown else "pass"

    @property
    def ok(self) -> bool:
        """Whether the verdict is "pass"."""
        return self.verdict == "pass"

    def to_dict(self, *, redact: bool = False) -> dict[str, Any]:
        """Its entry in the JSON of `attn-registry check`.

        Args:
            redact: Mask the keys, tokens and passwords in `launch_args`. No other key holds any.

        Returns:
            JSON values.
        """
        found = {"platform": self.platform, "verdict": self.verdict, "ok": self.ok} | asdict(self)
        return found | {"launch_args": masked_words(self.launch_args)} if redact else found

    def raise_for_errors(self) -> None:
        """Turn any verdict but "pass" into an exception.

        Raises:
            AttentionError: The message lists all errors, or else all that is unknown.
        """
        if not self.ok:
            lines = "".join(f"\n  {each}" for each in self.errors or self.unknown)
            verb = "cannot run" if self.errors else "cannot be judged"
            raise AttentionError(f"The attention settings {verb} on {self.platform}:{lines}")


@dataclass
class Findings:
    strict: bool
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    unknowns: list[Problem] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    #: The errors that another backend may cure.
    curable: list[Problem] = field(default_factory=list)

    def copy(self) -> "Findings":
        return copy.deepcopy(self)

    def error(self, code: str, flag: str, message: str, hint: str = "", *, curable: bool = False) -> None:
        _add(self.errors, problem := Problem(code, flag, _sentence(message), _sentence(hint)))
        if curable:
            _add(self.curable, problem)

    def warn(self, code: str, flag: str, message: str, hint: str = "") -> None:
        _add(self.warnings, Problem(code, flag, _sentence(message), _sentence(hint)))

    def doubt(self, code: str, flag: str, message: str, hint: str = "") -> None:
        """A warning that `strict` turns into an error."""
        (self.error if self.strict else self.warn)(code, flag, message, hint)

    def unknown(self, code: str, flag: str, message: str, hint: str = "") -> None:
        _add(self.unknowns, Problem(code, flag, _sentence(message), _sentence(hint)))

    def adjust(self, flag: str, old: object, new: object, reason: str, *, explicit: bool) -> None:
        """The server would do this too. It is a doubt where it overrides what the user wrote."""
        if old == new:
            return
        _add(self.changes, Change(flag, old, new, reason))
        if explicit:
            self.doubt("overridden", flag, f"{old} is replaced by {new}, because {reason}", f"Write {flag} {new}")

    def mask(self, secrets: Collection[str]) -> None:
        for problems in (self.errors, self.warnings, self.unknowns):
            problems[:] = [replace(each, message=masked(each.message, secrets)) for each in problems]
        self.assumed[:] = masked(self.assumed, secrets)


def _add(items: list[Any], item: object) -> None:
    if item not in items:
        items.append(item)


def _sentence(text: str) -> str:
    return text if not text or text.endswith((".", "?")) else f"{text}."
