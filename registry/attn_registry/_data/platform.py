"""One device, and the software installed for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .frozen import FrozenMap, set_fields
from .text import fold, one_of

KINDS = ("cpu", "cuda", "rocm", "mps")
SOURCES = ("named", "detected", "snapshot")

# The most shared memory that one block can opt into, in KiB. NVML does not report it.
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SHARED_KIB |= {100: 227, 101: 227, 103: 227, 110: 227, 120: 99, 121: 99}


@dataclass(frozen=True, kw_only=True)
class Platform:
    """One device and the software installed for it. A field of None is unknown, or does not apply to this kind.

    Attributes:
        name: Such as "h100", "cuda:0", or a snapshot's path and device.
        kind: "cpu", "cuda", "rocm" or "mps".
        source: "named", "detected" or "snapshot". On a named platform, a package or fact that is not stated counts as
            the backend's declaration says.
        device_name: As the driver gives it.
        index: The device's number, as torch counts.
        sm: NVIDIA's compute capability, as in 90 or 121.
        arch: AMD's architecture, as in "gfx942".
        memory_bytes: The device's memory.
        shared_memory_bytes: The most shared memory that one block can use.
        torch: torch's version.
        cuda: The CUDA version that torch is built with.
        rocm: The ROCm version that torch is built with.
        cudnn: The cuDNN version that torch is built with.
        driver_cuda: The newest CUDA version that the driver supports.
        packages: From a distribution to its version, or to None where it is absent.
        facts: The values of the `Fact`s that backends declare.
        broken: From a module to the error that importing it gave.
        backends: The backends registered on a snapshot's machine.
        remarks: What detection noticed, such as a GPU that this torch build cannot use.

    Raises:
        AttentionError: The kind or the source is unknown.
    """

    name: str
    kind: str
    source: str = "named"
    device_name: str = ""
    index: int = 0
    sm: int | None = None
    arch: str | None = None
    memory_bytes: int | None = None
    shared_memory_bytes: int | None = None
    torch: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    cudnn: str | None = None
    driver_cuda: str | None = None
    packages: Mapping[str, str | None] = field(default_factory=FrozenMap)
    facts: Mapping[str, str | None] = field(default_factory=FrozenMap)
    broken: Mapping[str, str] = field(default_factory=FrozenMap)
    backends: tuple[str, ...] | None = None
    remarks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        set_fields(
            self,
            kind=one_of("platform kind", self.kind, KINDS),
            source=one_of("platform source", self.source, SOURCES),
            packages=FrozenMap({_distribution(name): version for name, version in self.packages.items()}),
            facts=FrozenMap(self.facts),
            broken=FrozenMap(self.broken),
            backends=None if self.backends is None else tuple(self.backends),
            remarks=tuple(self.remarks),
        )
        if self.shared_memory_bytes is None and self.sm is not None:
            set_fields(self, shared_memory_bytes=_SHARED_KIB.get(self.sm, 48) * 1024)

    @property
    def device(self) -> str:
        """torch's name for the device."""
        return f"cuda:{self.index}" if self.kind in ("cuda", "rocm") else self.kind

    @property
    def hardware(self) -> str:
        """The kind and generation, as in 'cuda SM90', 'rocm gfx942' or 'cpu'."""
        generation = self.arch if self.sm is None else f"SM{self.sm}"
        return f"{self.kind} {generation}" if generation else self.kind

    def version(self, distribution: str) -> str | None:
        """Look up a package that some backend requires.

        Args:
            distribution: Its name, in any spelling that pip accepts.

        Returns:
            The installed version, or None.
        """
        name = _distribution(distribution)
        return self.packages.get(name, self.torch if name == "torch" else None)

    def filled(self, packages: Mapping[str, str | None], facts: Mapping[str, str | None]) -> Platform:
        """Add packages and facts. What the platform already states stays.

        Args:
            packages: From a distribution to its version.
            facts: From a fact's name to its value.

        Returns:
            A new platform.
        """
        if self.torch is not None:
            packages = {**packages, "torch": self.torch}
        return self.replace(packages={**packages, **self.packages}, facts={**facts, **self.facts})

    def replace(self, **changes: Any) -> Platform:
        """Change some fields. A new `sm` brings its own shared memory, unless that is given too.

        Args:
            **changes: New values, by field.

        Returns:
            A new platform.
        """
        if changes.get("sm", self.sm) != self.sm:
            changes.setdefault("shared_memory_bytes", None)
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """JSON values from which `Platform(**values)` builds this platform again."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: dict(value) if isinstance(value, Mapping) else list(value) if type(value) is tuple else value
            for name, value in values.items()
        }

    def __str__(self) -> str:
        versions = {"torch": self.torch, "CUDA": self.cuda, "ROCm": self.rocm, "cuDNN": self.cudnn}
        parts = [
            self.device_name or self.kind,
            self.sm and f"SM{self.sm}",
            self.arch,
            *(f"{name} {version}" for name, version in versions.items() if version),
        ]
        return f"{self.name} ({', '.join(str(part) for part in parts if part)})"


def _distribution(name: str) -> str:
    return fold(name).replace("_", "-").replace(".", "-")
