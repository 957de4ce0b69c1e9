"""What the kit found."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Failure:
    variant: str | None
    #: "wrong", "error", "crash" or "timeout".
    kind: str
    message: str
    #: The smallest call that was found to fail, as a program.
    code: str
    #: How many of the failed cases it stands for.
    cases: int = 1


@dataclass
class BackendReport:
    name: str
    device: str
    passed: int = 0
    failed: int = 0
    #: Cases that the backend's own limits decline, and those left when it kept crashing.
    skipped: int = 0
    failures: list[Failure] = field(default_factory=list)
    #: Why it, or a part of it, was not run or not fully checked.
    notes: list[str] = field(default_factory=list)
    #: It should have run here: it was named, or it is installed for this hardware.
    expected: bool = False

    @property
    def verdict(self) -> str:
        return "failed" if self.failed else "passed" if self.passed else "not run"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}

    def details(self) -> str:
        parts = [f"{self.name}: {note}" for note in self.notes]
        for failure in self.failures:
            like = f" [{failure.cases} cases]" if failure.cases > 1 else ""
            code = textwrap.indent(failure.code.rstrip(), "    ")
            parts.append(f"{failure.variant or self.name}: {failure.message}{like}\n\n{code}")
        return "\n\n".join(parts)


@dataclass
class Report:
    platform: str
    backends: list[BackendReport]

    @property
    def ok(self) -> bool:
        """Something ran, nothing failed, and everything that should have run did."""
        ran = any(each.passed for each in self.backends)
        return ran and not any(each.failed or (each.expected and not each.passed) for each in self.backends)

    def to_dict(self) -> dict[str, Any]:
        return {"platform": self.platform, "ok": self.ok, "backends": [each.to_dict() for each in self.backends]}

    def __str__(self) -> str:
        counts = [
            f"{each.name} on {each.device}: {each.passed} passed, {each.failed} failed, {each.skipped} skipped"
            for each in self.backends
        ]
        return "\n\n".join(filter(None, ["\n".join(counts), *(each.details() for each in self.backends)]))
