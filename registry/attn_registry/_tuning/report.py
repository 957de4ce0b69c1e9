"""What one call of `tune` found."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.measurements import FAILURES, Measurement, Timing, duration
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import escaped
from .._select import stored
from .plot import draw

HEADERS = ("Batch", "Queries", "Keys", "Backend", "Time", "Ratio", "Noise", "First call")


@dataclass(frozen=True, repr=False)
class Tuning:
    """What one call of `tune` found. `str()` gives a table for each spec.

    Attributes:
        platform: The device that was measured.
        measurements: One run for each spec and size, each with `spec`, `sizes` and a timing for each candidate.
        path: Where they were stored, if anywhere.
    """

    platform: Platform
    measurements: tuple[Measurement, ...]
    path: Path | None

    @property
    def ok(self) -> bool:
        """Whether in every run some candidate was right and could be timed."""
        return all(any(each.status == "ok" for each in run.timings) for run in self.measurements)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Add the measurements to another file.

        Args:
            path: The file, which need not exist.
            overwrite: Replace it if it is damaged, or from a newer release.

        Raises:
            AttentionError: It cannot be read or written.
        """
        stored.add(Path(path).expanduser(), self.measurements, overwrite)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw time against length.

        Args:
            path: The picture's file. Its ending gives the format: .png, .svg or .pdf.

        Raises:
            AttentionError: matplotlib is missing, or the file cannot be written.
        """
        try:
            draw(self._by_spec(), str(self.platform), Path(path).expanduser())
        except OSError as error:
            raise AttentionError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `attn-registry tune`."""
        return {
            "platform": self.platform.name,
            "ok": self.ok,
            "path": self.path and str(self.path),
            "measurements": [run.to_dict() for run in self.measurements],
        }

    def __str__(self) -> str:
        lines = [str(self.platform)]
        for spec, runs in self._by_spec().items():
            rows = [HEADERS, *(row for run in runs for row in _rows(run))]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", str(spec), *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
            lines += [
                f"{each.name} at {run.sizes}: {FAILURES.get(each.status, 'skipped')}: {each.message}"
                for run in runs
                for each in run.timings
                if each.status != "ok"
            ]
            lines += [
                f"{each.name} has searched "
                + ", ".join(f"{key}={each.software[f'option {key}']}" for key in each.searched)
                for each in runs[0].timings
                if each.searched
            ]
        lines += ["", f"Stored in {self.path}." if self.path else "Not stored."]
        return "\n".join(map(escaped, lines))

    def __repr__(self) -> str:
        return f"<Tuning of {len(self.measurements)} runs on {self.platform.name}>"

    def _by_spec(self) -> dict[Spec, list[Measurement]]:
        found: dict[Spec, list[Measurement]] = {}
        for run in self.measurements:
            found.setdefault(run.spec, []).append(run)
        return found


def _rows(run: Measurement) -> Iterator[tuple[str, ...]]:
    """The fastest first. Ratios are to its time."""
    best, *_ = timings = sorted(run.timings, key=lambda each: each.seconds or float("inf"))
    sizes = [f"{each:,}" for each in run.sizes.to_dict().values()]
    for each in timings:
        first_call = "" if each.first_call_seconds is None else duration(each.first_call_seconds)
        yield *(sizes if each is best else [""] * 3), each.name, *_figures(each, best), first_call


def _figures(timing: Timing, best: Timing) -> tuple[str, str, str]:
    if not (timing.seconds and timing.low and timing.high and best.seconds):
        return timing.status, "", ""
    tie = "" if timing is best or best.leads(timing) else " tie"
    noise = (timing.high - timing.low) / timing.seconds
    return duration(timing.seconds), f"{timing.seconds / best.seconds:.2f}x{tie}", f"{noise:.0%}"
