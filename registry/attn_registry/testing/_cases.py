"""The cases that one candidate takes, and the search for the smallest that still fails."""

import dataclasses
import time
from collections.abc import Iterable

from .._batch.sequences import bounded_extent
from .._data.call_options import sample_mask_shape
from .._data.findings import Extent
from .._data.spec import Spec
from .._select.assess import Assessment, reassess
from .._select.requirements import unfit_hardware
from ._calls import device_plan_bounds
from ._case import Case
from ._checker import Checker, Finding
from ._claims import cases_for


class Cases:
    """`seed` is any assessment of the candidate: it carries the platform, checked options and deny rules.

    `bases` says for each base, in order, whether it is the realistic one.
    """

    def __init__(self, seed: Assessment, deep: bool, bases: Iterable[bool]) -> None:
        self._seed = seed
        self._assessed: dict[Spec, Assessment] = {}
        declared = seed.candidate.declared("capabilities")
        capabilities = [each for each in declared if not unfit_hardware(each.hardware, seed.setup.platform)]
        chosen = [
            next(filter(self.takes, alternatives), None)
            for realistic in bases
            for capability in capabilities
            for alternatives in cases_for(capability, seed.takes_device_plans, deep, realistic)
        ]
        self.taken = list(dict.fromkeys(filter(None, chosen)))
        self.declined = sum(each is None for each in chosen)
        claims = {
            name for each in capabilities for name in (*each.forms, *each.dtypes, *each.kv_dtypes, *each.features)
        }
        exercised = {name for case in self.taken for name in (*case.traits, case.spec.dtype, case.spec.cache_dtype)}
        gaps = ", ".join(sorted(claims - exercised))
        self.notes = [f"its limits decline every case with {gaps}"] * bool(gaps)
        rejections = (rejection for each in self._assessed.values() for rejection in each.rejections)
        #: What went wrong in the declaration's own functions.
        self.faults = list(dict.fromkeys(each.message for each in rejections if each.code == "broken_declaration"))

    def takes(self, case: Case) -> bool:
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

    def shrink(self, case: Case, finding: Finding, checker: Checker, seconds: float) -> tuple[Case, Finding]:
        """Takes one thing away for as long as the same kind of failure stays."""
        deadline, tried = time.monotonic() + seconds, {case}
        while finding.kind != "timeout":
            for smaller in case.simpler():
                if time.monotonic() > deadline:
                    return case, finding
                if smaller not in tried and self.takes(smaller):
                    tried.add(smaller)
                    if (found := checker.run(smaller)) and found.kind == finding.kind:
                        case, finding = smaller, found
                        break
            else:
                break
        return case, finding
