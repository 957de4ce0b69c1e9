"""Runs one candidate's cases, and boils its failures down to a few small calls."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from .._batch.sequences import bounded_extent
from .._data.findings import Extent, Rejection
from .._data.options import sample_mask_shape
from .._data.spec import Spec
from .._select.assess import Assessment, reassess
from .._select.requirements import unfit_hardware
from ._calls import device_plan_bounds
from ._case import Case
from ._checker import Checker, Finding
from ._claims import cases_for
from ._report import BackendReport, Failure

# Each crash costs a new process, and each hang its time limit.
_MOST_LOSSES = 3
_MOST_FAILURES_SHOWN = 6
_SHRINK_SECONDS = 20


class Suite:
    """`seed` is any assessment of the candidate: it carries the platform, checked options and deny rules."""

    def __init__(self, seed: Assessment, options: Mapping[str, Any], report: BackendReport) -> None:
        self._seed, self._options, self._report = seed, options, report
        self._assessed: dict[Spec, Assessment] = {}
        self._smallest: list[tuple[Case, Failure]] = []

    def run(self, deep: bool, timeout: float, progress: Callable[[str, int, int], None]) -> None:
        cases, report = list(self._cases(deep)), self._report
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

    def _cases(self, deep: bool) -> Iterator[Case]:
        candidate, platform = self._seed.candidate, self._seed.setup.platform
        seen: set[Case] = set()
        claims, exercised = set(), set()
        for capability in candidate.declared("capabilities"):
            if unfit_hardware(capability.hardware, platform):
                continue
            claims |= {*capability.forms, *capability.dtypes, *capability.kv_dtypes, *capability.features}
            for alternatives in cases_for(capability, self._seed.takes_device_plans, deep):
                case = next(filter(self._takes, alternatives), None)
                if case is None:
                    self._report.skipped += 1
                elif case not in seen:
                    seen.add(case)
                    exercised |= {*case.traits, case.spec.dtype, case.spec.cache_dtype}
                    yield case
        self._note_gaps(sorted(claims - exercised))

    def _note_gaps(self, unexercised: list[str]) -> None:
        if unexercised:
            self._report.notes.append(f"its limits decline every case with {', '.join(unexercised)}")
        for rejection in dict.fromkeys(self._faults()):
            self._report.failed += 1
            self._report.failures.append(Failure(self._seed.setup.variant, "error", rejection.message, ""))

    def _faults(self) -> Iterator[Rejection]:
        found = (rejection for each in self._assessed.values() for rejection in each.rejections)
        return (rejection for rejection in found if rejection.code == "broken_declaration")

    def _takes(self, case: Case) -> bool:
        if case.spec not in self._assessed:
            self._assessed[case.spec] = reassess(self._seed, case.spec)
        assessment, size = self._assessed[case.spec], case.spec.page_size
        pages = size and 1 + sum(-(-length // size) for length in case.kv_lens)
        extent = Extent(q_lens=case.q_lens, kv_lens=case.kv_lens, page_size=size, num_pages=pages)
        if "mask" in case.spec.needs:
            additive = case.additive_mask or "bias_grad" in case.spec.needs
            shape = sample_mask_shape(case.spec, case.q_lens, case.kv_lens, additive)
            extent = dataclasses.replace(extent, mask_shape=shape, additive_mask=additive)
        extents = [extent]
        if case.device_plan and not assessment.needs_host_lengths:
            extents.append(
                bounded_extent(len(case.q_lens), *device_plan_bounds(case.q_lens, case.kv_lens), size, pages)
            )
        return not assessment.rejections and not any(map(assessment.exceeded, extents))

    def _record(self, case: Case, finding: Finding, checker: Checker) -> None:
        for small, failure in self._smallest:
            if failure.kind == finding.kind and small.traits <= case.traits:
                failure.cases += 1
                return
        if len(self._smallest) < _MOST_FAILURES_SHOWN:
            case, finding = self._shrink(case, finding, checker)
            code = case.code(self._seed.candidate.name, self._report.device, self._options)
            self._smallest.append((case, Failure(self._seed.setup.variant, *finding, code)))
            self._report.failures.append(self._smallest[-1][1])

    def _shrink(self, case: Case, finding: Finding, checker: Checker) -> tuple[Case, Finding]:
        """Takes one thing away for as long as the same kind of failure stays."""
        deadline, tried = time.monotonic() + _SHRINK_SECONDS, {case}
        while finding.kind != "timeout":
            for smaller in case.simpler():
                if time.monotonic() > deadline:
                    return case, finding
                if smaller not in tried and self._takes(smaller):
                    tried.add(smaller)
                    if (found := checker.run(smaller)) and found.kind == finding.kind:
                        case, finding = smaller, found
                        break
            else:
                break
        return case, finding
