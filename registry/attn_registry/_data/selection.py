"""The outcome of choosing: a selection, or the error that says why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .errors import AttentionError
from .findings import Note, Rejection
from .platform import Platform
from .spec import Spec

NO_BACKEND = "No compatible attention backend is available"


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdict:
    """The selector's findings, whether or not a backend was chosen.

    Attributes:
        spec: The layer.
        platforms: Where it is to run. There are several where one choice must hold on several devices.
        component: The part of the model that the layer is in.
        role: "self" or "cross".
        source: The setting that won, such as "argument", "use[vae]" or "automatic".
        reason: Why the choice fell as it did.
        notes: Caveats about the chosen backend.
        rejected: All rejections of every other backend by name, and of the chosen backend's other variants by theirs.
    """

    spec: Spec
    platforms: tuple[Platform, ...]
    component: str | None
    role: str
    source: str
    reason: str
    notes: tuple[Note, ...]
    rejected: Mapping[str, tuple[Rejection, ...]]

    @property
    def platform(self) -> Platform:
        """The first of `platforms`."""
        return self.platforms[0]

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `attn-registry explain`."""
        return {
            "platform": platform_name(self.platforms),
            "component": self.component,
            "role": self.role,
            "spec": self.spec.to_dict(),
            "backend": None,
            "variant": None,
            "pin": None,
            "source": self.source,
            "reason": self.reason,
            "notes": [note.to_dict() for note in self.notes],
            "rejected": {name: [each.to_dict() for each in found] for name, found in self.rejected.items()},
        }

    def __str__(self) -> str:
        lines = [
            f"{self._headline()}{for_component(self.component)}",
            f"  Layer: {self.spec}{', cross-attention' if self.role == 'cross' else ''}",
            *(f"  Platform: {platform}" for platform in self.platforms),
            f"  Reason: {self.reason}",
            *(f"  Note: {note}" for note in self.notes),
        ]
        for name, rejections in self.rejected.items():
            lines += [f"  {name}:", *(f"    - {rejection}" for rejection in rejections)]
        return "\n".join(lines)

    def _headline(self) -> str:
        return NO_BACKEND


@dataclass(frozen=True, kw_only=True, repr=False)
class Selection(Verdict):
    """The chosen backend, why it was chosen, and all rejections of every other candidate.

    Attributes:
        backend: Its name.
        variant: The name of its chosen variant, if it has any.
    """

    backend: str
    variant: str | None

    @property
    def pin(self) -> str:
        """A request that gives this choice again."""
        return self.variant or self.backend

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `attn-registry explain`."""
        return super().to_dict() | {"backend": self.backend, "variant": self.variant, "pin": self.pin}

    def _headline(self) -> str:
        return f"Attention backend {self.backend}{f' ({self.variant})' if self.variant else ''}"

    def __repr__(self) -> str:
        return f"<Selection {self.pin}{for_component(self.component)}: {self.spec}; {self.reason}>"


class NoBackendError(AttentionError):
    """No candidate can serve a spec. The message lists each with all its reasons.

    Args:
        verdict: The selector's findings, which are kept under this name.
    """

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict

    @property
    def rejected(self) -> Mapping[str, tuple[Rejection, ...]]:
        """All rejections of every backend, by its name."""
        return self.verdict.rejected

    def to_dict(self) -> dict[str, Any]:
        """The same keys as a selection's, with `backend` null."""
        return self.verdict.to_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,)


def for_component(component: str | None) -> str:
    return "" if component is None else f" for component '{component}'"


def platform_name(platforms: Sequence[Platform]) -> str:
    return "+".join(platform.name for platform in platforms)
