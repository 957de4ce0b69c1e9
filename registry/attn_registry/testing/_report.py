"""What the kit found."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Failure:
    """One fault that the kit found.

    Attributes:
        variant: The variant that has it, if the backend has any.
        kind: "wrong", "sync", "error", "crash" or "timeout".
        message: What happened.
        code: The smallest call that was found to fail, as a program.
        cases: How many of the failed cases it stands for.
    """

    variant: str | None
    kind: str
    message: str
    code: str
    cases: int = 1


@dataclass
class BackendReport:
    """What the kit found for one backend.

    Attributes:
        name: The backend's.
        device: Where it ran.
        passed: The number of cases that passed.
        failed: The number that failed.
        skipped: Those that the backend's own limits decline, and those left when it kept crashing.
        failures: The faults behind the failed cases.
        notes: Why it, or a part of it, was not run or not fully checked.
        expected: It should have run here: it was named, or it is installed for this hardware.
    """

    name: str
    device: str
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    expected: bool = False

    @property
    def verdict(self) -> str:
        """One of 'passed', 'failed' and 'not run'."""
        return "failed" if self.failed else "passed" if self.passed else "not run"

    def to_dict(self) -> dict[str, Any]:
        """Its entry in the JSON of `attn-registry verify`."""
        return asdict(self) | {"verdict": self.verdict}

    def details(self) -> str:
        """The notes, and each failure with its program, as text."""
        parts = [f"{self.name}: {note}" for note in self.notes]
        for failure in self.failures:
            like = f" [{failure.cases} cases]" if failure.cases > 1 else ""
            code = textwrap.indent(failure.code.rstrip(), "    ")
            parts.append(f"{failure.variant or self.name}: {failure.message}{like}\n\n{code}")
        return "\n\n".join(parts)


@dataclass
class Report:
    """What `verify` found.

    Attributes:
        platform: The name of this machine's first device.
        backends: A report for each backend.
    """

    platform: str
    backends: list[BackendReport]

    @property
    def ok(self) -> bool:
        """Whether something ran, nothing failed, and everything that should have run did."""
        ran = any(each.passed for each in self.backends)
        return ran and not any(each.failed or (each.expected and not each.passed) for each in self.backends)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `attn-registry verify`."""
        return {"platform": self.platform, "ok": self.ok, "backends": [each.to_dict() for each in self.backends]}

    def __str__(self) -> str:
        counts = [
            f"{each.name} on {each.device}: {each.passed} passed, {each.failed} failed, {each.skipped} skipped"
            for each in self.backends
        ]
        return "\n\n".join(filter(None, ["\n".join(counts), *(each.details() for each in self.backends)]))
