"""What tuning found: for one device, spec and sizes, each candidate's time or failure."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .errors import AttentionError
from .frozen import FrozenMap, set_fields
from .platform import Platform
from .spec import Spec
from .text import one_of, shown
from .values import finite, whole

#: Each way to fail, in the words of a reason.
FAILURES = {
    "wrong": "gave wrong results",
    "error": "raised an error",
    "crash": "crashed",
    "timeout": "hung",
    "memory": "ran out of memory",
}
#: "skipped" says nothing about the candidate: the sizes were beyond its limits, or the inputs did not fit.
STATUSES = ("ok", "skipped", *FAILURES)

# Rounds of one run agree better than runs do, so a smaller lead is never trusted.
_LEAST_LEAD = 1.05


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The usual size of a layer's step. A field of None is not stated.

    Attributes:
        batch: The number of sequences.
        q_len: The queries of each.
        kv_len: The keys of each.

    Raises:
        AttentionError: A size is no whole number of at least 1.
    """

    batch: int | None = None
    q_len: int | None = None
    kv_len: int | None = None

    def __post_init__(self) -> None:
        set_fields(self, **{name: whole(name, value) for name, value in self.to_dict().items()})

    def to_dict(self) -> dict[str, int]:
        """The sizes that are stated, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        parts = [
            self.batch and f"batch {self.batch:,}",
            self.q_len and f"{self.q_len:,} {'query' if self.q_len == 1 else 'queries'}",
            self.kv_len and f"{self.kv_len:,} key{'s' * (self.kv_len > 1)}",
        ]
        return ", ".join(part for part in parts if part) or "any sizes"


SizesLike: TypeAlias = Sizes | Mapping[str, int | None] | None


def parse_sizes(typical: object) -> Sizes | None:
    if typical is None or isinstance(typical, Sizes):
        return typical
    if not isinstance(typical, Mapping):
        raise AttentionError(f"typical must be as in Sizes(batch=8, q_len=1, kv_len=2048), not {shown(typical)}.")
    names = [each.name for each in dataclasses.fields(Sizes)]
    return Sizes(**{one_of("key of typical", key, names): value for key, value in typical.items()})


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One backend or variant in one run."""

    name: str
    #: The versions of its packages, and its options. It stands for the backend only while they are the same.
    software: Mapping[str, str] = field(default_factory=FrozenMap)
    status: str = "ok"
    #: The median call, and the lower and upper quartiles of the rounds.
    seconds: float | None = None
    low: float | None = None
    high: float | None = None
    #: Constructing, planning and calling once.
    first_call_seconds: float | None = None
    page_size: int | None = None
    message: str = ""
    #: The options in `software` whose values won a search. Layers get those, unless the user sets others.
    searched: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        set_fields(self, software=FrozenMap(self.software), status=one_of("status", self.status, STATUSES))
        set_fields(self, searched=tuple(self.searched))
        if not all(
            isinstance(each, str) for each in (self.name, self.message, *self.searched, *self.software.values())
        ):
            raise AttentionError("name, message, searched and the values of software must be text.")
        if self.page_size is not None:
            whole("page_size", self.page_size)
        if self.status == "ok":
            low, middle, high = (finite(name, getattr(self, name)) for name in ("low", "seconds", "high"))
            if not 0 < low <= middle <= high:
                raise AttentionError(f"{self.name} needs 0 < low <= seconds <= high.")

    def leads(self, other: Timing) -> bool:
        """Beyond the noise: by a twentieth, and with the middle halves of their rounds apart."""
        if self.status != "ok" or other.status != "ok":
            return self.status == "ok" and other.status in FAILURES
        assert self.seconds and self.high and other.seconds and other.low  # noqa: PT018
        return self.high < other.low and self.seconds * _LEAST_LEAD <= other.seconds

    def to_dict(self) -> dict[str, Any]:
        values = vars(self) | {"software": dict(self.software), "searched": list(self.searched)}
        return {key: value for key, value in values.items() if key != "searched" or value}


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One run, in which the candidates took turns. Times from different runs are never compared."""

    device: str
    spec: Spec
    sizes: Sizes
    date: str
    timings: tuple[Timing, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "spec": self.spec.to_dict(),
            "sizes": self.sizes.to_dict(),
            "date": self.date,
            "timings": [each.to_dict() for each in self.timings],
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Measurement:
        """Unknown keys are skipped, so that a later release can add some without a new format version."""
        known = {each.name for each in dataclasses.fields(Timing)}
        return cls(
            device=str(values["device"]),
            spec=Spec(**values["spec"]),
            sizes=Sizes(**{name: whole(name, values["sizes"][name]) for name in ("batch", "q_len", "kv_len")}),
            date=str(values["date"]),
            timings=tuple(Timing(**{key: each[key] for key in each if key in known}) for each in values["timings"]),
        )


def device_key(platform: Platform) -> str:
    """The device, and the software that every backend on it shares."""
    name = platform.device_name
    if platform.kind == "rocm":
        # Its name changes once torch has started the runtime.
        name = f"{round((platform.memory_bytes or 0) / 2**30)} GiB"
    versions = {"torch": platform.torch, "CUDA": platform.cuda, "ROCm": platform.rocm, "cuDNN": platform.cudnn}
    return "; ".join([f"{platform.hardware}: {name}", *(f"{key} {each}" for key, each in versions.items() if each)])


def work_of(spec: Spec) -> Spec:
    """Layers that differ only in these values take the same time. Each timing has its own page size."""
    spec = spec.replace(needs=[need for need in spec.needs if need != "any_cache_order"])
    scale = 1.0 if spec.latent else None
    return spec.replace(scale=scale, page_size=None, softcap=spec.softcap and 1.0, dropout=spec.dropout and 0.5)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e6:.3g} us"
