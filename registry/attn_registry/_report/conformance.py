"""Runs the kit's cases on several processes at once, and shares the time fairly between the backends."""

import hashlib
import math
import threading
import time
from collections import deque
from contextlib import suppress

from .._isolation.worker import CancelledError
from ..testing._case import Case
from ..testing._cases import Cases
from ..testing._checker import Checker, Finding
from ..testing._placement import Placement
from .order import most_telling_first
from .record import Conformance, Fault

_MOST_FAULTS = 12
_SHRINK_SECONDS, _STALL_SECONDS = 10, 60
# Each loss of a process costs a start, and each hang its time limit.
_MOST_LOSSES_ALIKE, _MOST_LOSSES = 2, 8


class Lane:
    """One candidate's cases that are still to run, and its workers. No worker serves two candidates."""

    def __init__(self, placement: Placement, entry: Conformance) -> None:
        assert placement.seed is not None
        self.placement, self.entry = placement, entry
        # On a CPU the small float32 base follows, as `verify` runs it there.
        self.cases = Cases(placement.seed, deep=False, bases=[True, False] if entry.device == "cpu" else [True])
        if not entry.cases:
            entry.failures = [Fault("error", each) for each in self.cases.faults]
        entry.under_way, entry.stalled = [], []
        entry.cases, entry.declined = len(self.cases.taken), self.cases.declined
        entry.notes, done = [*placement.notes, *self.cases.notes], set(entry.done.split())
        self.waiting = deque(each for each in most_telling_first(self.cases.taken) if _key(each) not in done)
        self.idle: list[Checker] = []
        self.busy, self.seconds, self.losses = 0, 0.0, 0

    def program(self, case: Case) -> str:
        return case.code(self.entry.name, self.entry.device, self.placement.options)

    def next_case(self) -> Case | None:
        while self.waiting:
            case = self.waiting.popleft()
            costly = (each for each in self.entry.failures if each.fatal and each.cases >= _MOST_LOSSES_ALIKE)
            if self.losses < _MOST_LOSSES and not any(case.traits.issuperset(each.traits) for each in costly):
                return case
            self.entry.skipped += 1
            self.entry.done += f"{_key(case)} "
        return None

    def count(self, case: Case, finding: Finding | None) -> Fault | None:
        """Returns the fault, if it is a new one."""
        entry, in_graph = self.entry, "cuda_graph" in case.spec.needs
        entry.done += f"{_key(case)} "
        if finding is None:
            entry.passed, entry.graphs_passed = entry.passed + 1, entry.graphs_passed + in_graph
            return None
        entry.failed, entry.graphs_failed = entry.failed + 1, entry.graphs_failed + in_graph
        self.losses += finding.fatal
        return self.add(case, finding, 1)

    def add(self, case: Case, finding: Finding, count: int) -> Fault | None:
        failures = self.entry.failures
        for known in failures:
            if known.program and known.kind == finding.kind and case.traits.issuperset(known.traits):
                known.cases += count
                return None
        if len(failures) >= _MOST_FAULTS:
            return None
        fault = Fault(finding.kind, finding.message, self.program(case), sorted(case.traits), count, finding.fatal)
        failures.append(fault)
        return fault


def _key(case: Case) -> str:
    return hashlib.sha256(repr(case).encode()).hexdigest()[:10]


class CaseRunner:
    """`work` is for each of `jobs` threads. `lock` guards the lanes and their entries."""

    def __init__(self, lanes: list[Lane], jobs: int, threads: int, timeout: float, lock: threading.Lock) -> None:
        self._lanes, self._jobs, self._threads, self._timeout, self._lock = lanes, jobs, threads, timeout, lock
        self._checkers: list[Checker] = []
        self._stopped = False

    def work(self) -> None:
        with suppress(CancelledError):
            while taken := self._take():
                self._run(*taken)

    def cancel(self) -> None:
        with self._lock:
            self._stopped = True
            for checker in self._checkers:
                checker.cancel()

    def close(self) -> None:
        """Once every thread has ended."""
        for checker in self._checkers:
            checker.close()
        for lane in self._lanes:
            lane.idle, lane.busy = [], 0

    def _take(self) -> tuple[Lane, Case, Checker] | None:
        with self._lock:
            while not self._stopped and (lanes := [each for each in self._lanes if each.waiting]):
                # A worker takes seconds to start, so each lane keeps to its share of them.
                within = [each for each in lanes if each.busy < math.ceil(self._jobs / len(lanes))]
                lane = min(within or lanes, key=lambda each: (each.busy, each.seconds))
                if case := lane.next_case():
                    checker = lane.idle.pop() if lane.idle else self._new_checker(lane)
                    lane.busy += 1
                    lane.entry.under_way.append(lane.program(case))
                    return lane, case, checker
        return None

    def _new_checker(self, lane: Lane) -> Checker:
        place = lane.placement
        self._checkers.append(Checker(place.candidate, place.device, place.options, self._timeout, self._threads))
        return self._checkers[-1]

    def _run(self, lane: Lane, case: Case, checker: Checker) -> None:
        start, entry, program = time.monotonic(), lane.entry, lane.program(case)
        try:
            finding = checker.run(case)
        except CancelledError:
            with self._lock:
                lane.waiting.appendleft(case)
                entry.stalled += [program] * (
                    time.monotonic() - start > _STALL_SECONDS and program not in entry.stalled
                )
            raise
        finally:
            with self._lock:
                entry.under_way.remove(program)
        with self._lock:
            entry.stalled = [each for each in entry.stalled if each != program]
            fault = lane.count(case, finding)
        if fault and finding:
            smallest = lane.cases.shrink(case, finding, checker, _SHRINK_SECONDS)
            with self._lock:
                entry.failures = [each for each in entry.failures if each is not fault]
                lane.add(*smallest, fault.cases)
        with self._lock:
            lane.busy, lane.seconds = lane.busy - 1, lane.seconds + time.monotonic() - start
            lane.idle.append(checker)
            # A finished lane gives its memory back.
            while lane.idle and not lane.waiting:
                lane.idle.pop().close()
