"""Runs one candidate's cases, and boils its failures down to a few small calls."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from .._select.assess import Assessment
from ._case import Case
from ._cases import Cases
from ._checker import Checker, Finding
from ._report import BackendReport, Failure

# Each crash costs a new process, and each hang its time limit.
_MOST_LOSSES = 3
_MOST_FAILURES_SHOWN = 6
_SHRINK_SECONDS = 20


class Suite:
    """`seed` is any assessment of the candidate: it carries the platform, checked options and deny rules."""

    def __init__(self, seed: Assessment, options: Mapping[str, Any], report: BackendReport) -> None:
        self._seed, self._options, self._report = seed, options, report
        self._smallest: list[tuple[Case, Failure]] = []

    def run(self, deep: bool, timeout: float, progress: Callable[[str, int, int], None]) -> None:
        cases, report = self._cases(deep), self._report
        name, losses = self._seed.candidate.name, 0
        with closing(Checker(self._seed.candidate, report.device, self._options, timeout)) as checker:
            for done, case in enumerate(cases):
                progress(name, done, len(cases))
                finding = checker.run(case)
                if finding is None:
                    report.passed += 1
                    continue
                report.failed += 1
                self._record(case, finding, checker)
                losses += finding.kind in ("crash", "timeout")
                if losses == _MOST_LOSSES:
                    report.skipped += len(cases) - done - 1
                    report.notes.append(f"{name} crashed or hung {losses} times, so its other cases were left")
                    break
        progress(name, len(cases), len(cases))

    def _cases(self, deep: bool) -> list[Case]:
        report = self._report
        self._all = Cases(self._seed, deep, bases=[report.device != "cpu"])
        report.skipped += self._all.declined
        report.notes += self._all.notes
        report.failed += len(self._all.faults)
        report.failures += [Failure(self._seed.setup.variant, "error", each, "") for each in self._all.faults]
        return self._all.taken

    def _record(self, case: Case, finding: Finding, checker: Checker) -> None:
        for small, failure in self._smallest:
            if failure.kind == finding.kind and small.traits <= case.traits:
                failure.cases += 1
                return
        if len(self._smallest) < _MOST_FAILURES_SHOWN:
            case, finding = self._all.shrink(case, finding, checker, _SHRINK_SECONDS)
            code = case.code(self._seed.candidate.name, self._report.device, self._options)
            self._smallest.append((case, Failure(self._seed.setup.variant, finding.kind, finding.message, code)))
            self._report.failures.append(self._smallest[-1][1])
