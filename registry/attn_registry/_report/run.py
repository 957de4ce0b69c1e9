"""Makes a report within its time budget, and writes it as it goes."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._machine.detect import detect_platforms
from .._machine.processor import usable_cores
from .._machine.resolve import device_platform
from .._machine.snapshot import snapshot_of
from .._select.config import deny_rules
from .._select.listing import list_backends
from .._select.machine import with_imports_tried
from .._select.scope import registry_in_force
from ..testing._placement import Placement, placements
from . import survey
from .benchmarks import BenchmarkRunner, jobs_for
from .conformance import CaseRunner, Lane
from .problems import problems_for
from .record import Conformance, Measurement, Record, ReportFile
from .stopwatch import Job

# The benchmarks need the device to themselves. What they leave of their share goes back to the cases.
_SHARE_OF_CASES = 0.7
_SECONDS_BETWEEN_WRITES = 1.0
# Kept back for Python's own start and end, and for stopping the workers.
_SPARE_SECONDS, _SPARE_SHARE = 2.0, 0.02
_ROUNDS = 7


class Settings(NamedTuple):
    path: Path
    #: In seconds, as is `timeout`.
    budget: float
    timeout: float
    resume: bool = False
    backends: Sequence[str] | None = None
    device: str | None = None
    jobs: int | None = None


class Reporter:
    """`started` is the monotonic time from which the budget counts."""

    def __init__(self, settings: Settings, started: float, progress: Callable[[str, int, int], None]) -> None:
        self._settings, self._started, self._progress = settings, started, progress
        self._deadline = started + settings.budget * (1 - _SPARE_SHARE) - _SPARE_SECONDS
        self._file, self._lock = ReportFile(settings.path), threading.Lock()
        begun = settings.path.exists() and settings.path.stat().st_size
        self._record = self._file.read() if settings.resume and begun else Record()
        self._earlier_seconds = self._record.seconds

    def run(self) -> dict[str, Any]:
        """Returns the file's content."""
        platforms, placed = self._survey()
        try:
            self._record.state = "finished" if self._check_and_measure(platforms, placed) else "out of time"
        except KeyboardInterrupt:
            self._record.state = "interrupted"
            raise
        finally:
            content = self._write()
        return content

    def _survey(self) -> tuple[Sequence[Platform], list[Placement]]:
        record, settings, registry = self._record, self._settings, registry_in_force(None)
        with survey.without_fatal_plugins() as fatal:
            catalog = registry._catalog()
        # Wrong use stops the run before it has written anything.
        for name in settings.backends or ():
            catalog.target(name)
        if settings.device is not None:
            device_platform(settings.device)
        if record.fingerprint is None:
            record.system, record.snapshot = survey.system(), snapshot_of(detect_platforms())
            self._write()
        platforms, placed = placements(catalog, settings.backends, settings.device, None)
        fingerprint = survey.fingerprint(platforms, placed)
        if record.fingerprint not in (None, fingerprint):
            raise AttentionError(
                f"{settings.path} is about another machine, other code, or another --backend or --device. "
                "Name another file, or add --overwrite in place of --resume."
            )
        devices = with_imports_tried(catalog, detect_platforms(), deny_rules(catalog))
        record.snapshot = snapshot_of([each.replace(backends=tuple(catalog.backends)) for each in devices])
        record.listing = [each.to_dict() for each in list_backends(platforms[0])]
        record.plugin_errors = [each.to_dict() for each in (*fatal, *catalog.failures)]
        record.conformance = record.conformance or [_entry(each) for each in placed]
        record.fingerprint, record.state = fingerprint, "running"
        self._write()
        return platforms, placed

    def _check_and_measure(self, platforms: Sequence[Platform], placed: list[Placement]) -> bool:
        """Whether there was time for everything."""
        lanes = []
        for placement, entry in zip(placed, self._record.conformance, strict=True):
            if time.monotonic() > self._deadline:
                return False
            lanes += [Lane(placement, entry)] if entry.runs else []
        jobs = self._settings.jobs or survey.default_jobs(platforms)
        share = _SHARE_OF_CASES if self._benchmarks_left(platforms, placed) else 1
        self._check(lanes, jobs, time.monotonic() + share * (self._deadline - time.monotonic()))
        # One that has not passed a case may still be compiling, and would take all the time.
        proven = [each.placement for each in lanes if each.entry.passed]
        if benchmarks := self._benchmarks_left(platforms, proven):
            runner = BenchmarkRunner(benchmarks, self._settings.timeout, self._keep)
            total = len(self._record.benchmarks) + len(benchmarks)
            self._supervise(runner, 1, self._deadline, lambda: ("benchmarks", len(self._record.benchmarks), total))
        self._check(lanes, jobs, self._deadline)
        proven = [each.placement for each in lanes if each.entry.passed]
        return not any(each.waiting for each in lanes) and not self._benchmarks_left(platforms, proven)

    def _check(self, lanes: list[Lane], jobs: int, until: float) -> None:
        if any(each.waiting for each in lanes) and time.monotonic() < until:
            runner = CaseRunner(lanes, jobs, max(1, usable_cores() // jobs), self._settings.timeout, self._lock)
            total = sum(each.entry.cases for each in lanes)
            self._supervise(runner, jobs, until, lambda: ("cases", total - sum(x.entry.left for x in lanes), total))

    def _benchmarks_left(self, platforms: Sequence[Platform], placed: list[Placement]) -> list[Job]:
        done = {(each.problem, each.device, each.name) for each in self._record.benchmarks}
        jobs = (job for each in platforms for job in jobs_for(problems_for(each), each.device, placed, _ROUNDS))
        return [job for job in jobs if (str(job.problem), job.device, job.name) not in done]

    def _keep(self, measurement: Measurement) -> None:
        with self._lock:
            self._record.benchmarks.append(measurement)

    def _supervise(
        self,
        runner: CaseRunner | BenchmarkRunner,
        threads: int,
        until: float,
        counts: Callable[[], tuple[str, int, int]],
    ) -> None:
        """Writes the file while the runner works, and stops the runner when its time is up."""
        with closing(runner), ThreadPoolExecutor(threads) as pool:
            try:
                running = {pool.submit(runner.work) for _ in range(threads)}
                while running and (left := until - time.monotonic()) > 0:
                    ended, running = wait(running, min(left, _SECONDS_BETWEEN_WRITES), FIRST_EXCEPTION)
                    for each in ended:
                        each.result()
                    self._write()
                    self._progress(*counts())
            finally:
                runner.cancel()

    def _write(self) -> dict[str, Any]:
        with self._lock:
            self._record.seconds = round(self._earlier_seconds + time.monotonic() - self._started, 1)
            content = self._record.to_dict()
        return self._file.write(content)


def _entry(place: Placement) -> Conformance:
    names = (place.candidate.name, place.candidate.backend.name)
    return Conformance(*names, place.device, place.expected, runs=place.seed is not None, notes=place.notes)
