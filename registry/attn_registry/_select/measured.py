"""What measurements say about the candidates for one layer. They only ever reorder those that could be chosen."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._data.findings import Note
from .._data.frozen import FrozenMap
from .._data.measurements import FAILURES, Measurement, Sizes, Timing, duration
from .._data.text import listed
from .._registry.catalog import Catalog
from .assess import Assessment

T = TypeVar("T")

#: A run speaks for sizes up to this many times larger or smaller than its own.
REACH = 4


def software_of(catalog: Catalog, assessment: Assessment) -> FrozenMap[str]:
    """All that a candidate's speed depends on, besides the device, the spec and the sizes."""
    candidate, setup = assessment.candidate, assessment.setup
    packages = [package.distribution for part in candidate.parts for package in part.packages]
    found = {name: setup.platform.version(name) for name in packages} | catalog.origin(candidate.backend)
    options = {f"option {name}": json.dumps(value, default=repr) for name, value in setup.options.items()}
    return FrozenMap({name: value for name, value in (found | options).items() if value is not None})


def fastest(declared: Sequence[T], beats: Callable[[T, T], bool]) -> T:
    """The first, unless some beat it; and then the same among those. So the winner has beaten the first."""
    while better := [each for each in declared[1:] if beats(each, declared[0])]:
        declared = better
    return declared[0]


class Comparison(NamedTuple):
    sizes: Sizes
    own: Timing
    other: Timing

    @property
    def ratio(self) -> float:
        return (self.other.seconds or math.inf) / (self.own.seconds or math.inf)


class Evidence:
    def __init__(
        self, catalog: Catalog, runs: Sequence[Measurement], eligible: Sequence[Assessment], typical: Sizes | None
    ) -> None:
        """`runs` are those of this device and kind of work, oldest first."""
        self._typical = typical or Sizes()
        by_name = {each.candidate.name: each for each in eligible} if runs else {}
        timed = by_name.keys() & {timing.name for run in runs for timing in run.timings}
        software = {name: software_of(catalog, by_name[name]) for name in timed}

        def holds(timing: Timing) -> bool:
            if software.get(timing.name) != timing.software or timing.status == "skipped":
                return False
            return timing.page_size is None or by_name[timing.name].setup.spec.page_size in (None, timing.page_size)

        self._runs = [(run.sizes, {each.name: each for each in run.timings if holds(each)}) for run in runs]
        self._timed = {name for _, timings in self._runs for name in timings}
        self._stale = {
            each.name for run in runs for each in run.timings if software.get(each.name, each.software) != each.software
        } - self._timed

    def ordered(self, declared: Sequence[Assessment]) -> Iterator[tuple[Assessment, Assessment | None]]:
        """Best first, each with the one of higher rank that it overtook."""
        if not self._timed:
            yield from ((each, None) for each in declared)
            return
        waiting = list(declared)
        while waiting:
            best = fastest(waiting, self.beats)
            yield best, None if best is waiting[0] else waiting[0]
            waiting = [each for each in waiting if each is not best]

    def beats(self, own: Assessment, other: Assessment) -> bool:
        """Ahead at some sizes that apply, and behind at none."""
        comparisons = self._comparisons(own, other)
        return any(each.own.leads(each.other) for each in comparisons) and not any(
            e.other.leads(e.own) for e in comparisons
        )

    def lead(self, own: Assessment, other: Assessment) -> str:
        """The figures of the smallest lead."""
        comparisons = self._comparisons(own, other)
        won = [each for each in comparisons if each.own.leads(each.other)]
        comparison, name = min(won, key=lambda each: each.ratio), other.candidate.name
        rest = f"; ahead at {len(won)} of {len(comparisons)} sizes, behind at none" if len(comparisons) > 1 else ""
        if comparison.other.status in FAILURES:
            return f"{name} {FAILURES[comparison.other.status]} at {comparison.sizes}{rest}"
        times = f"{duration(comparison.own.seconds or 0)} against {duration(comparison.other.seconds or 0)}"
        return f"{comparison.ratio:.2f}x as fast as {name} ({times} at {comparison.sizes}{rest})"

    def notes(self, chosen: Assessment, others: Sequence[Assessment]) -> Iterator[Note]:
        """Why measurements that the user made did not decide. `others` could have overtaken the chosen one."""
        name = chosen.candidate.name
        failed = [(sizes, own[name]) for sizes, own in self._near([name]) if own[name].status in FAILURES]
        for sizes, timing in failed[:1]:
            yield Note("measured_failure", f"it {FAILURES[timing.status]} when it was measured at {sizes}")
        if stale := sorted(self._stale & {each.candidate.name for each in (chosen, *others)}) if others else ():
            message = f"{listed(stale, 'and')} had other versions or options when measured; run tune again"
            yield Note("measured_stale", message)
        for other in others if name in self._timed else ():
            ahead = [each.sizes for each in self._comparisons(other, chosen) if each.own.leads(each.other)]
            if ahead:
                message = f"{other.candidate.name} was faster at {ahead[0]}, but not at all sizes"
                yield Note("measured_mixed", f"{message}; state the layer's typical sizes")
        if others and name in self._timed and not self._near([name]):
            yield Note("measured_far", f"nothing was measured within {REACH} times of {self._typical}")

    def _comparisons(self, own: Assessment, other: Assessment) -> list[Comparison]:
        names = own.candidate.name, other.candidate.name
        return [Comparison(sizes, timings[names[0]], timings[names[1]]) for sizes, timings in self._near(names)]

    def _near(self, names: Sequence[str]) -> list[tuple[Sizes, Mapping[str, Timing]]]:
        """The newest run with all these candidates at each of the sizes that are nearest to the typical ones."""
        newest = {sizes: timings for sizes, timings in self._runs if all(name in timings for name in names)}
        stated = self._typical.to_dict()
        ratios = {sizes: [getattr(sizes, key) / value for key, value in stated.items()] for sizes in newest}
        distances = {
            sizes: round(sum(abs(math.log(each)) for each in own), 9)
            for sizes, own in ratios.items()
            if all(1 / REACH <= each <= REACH for each in own)
        }
        least = min(distances.values(), default=0)
        return [(sizes, newest[sizes]) for sizes, distance in distances.items() if distance == least]
