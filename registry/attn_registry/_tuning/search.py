"""Searches the values that a backend offers for its options, such as tiles."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._data.measurements import Measurement, Timing
from .._data.platform import Platform
from .._data.spec import Spec
from .._isolation.worker import packed
from .._registry.catalog import Candidate, Catalog
from .._select.assess import assess
from .._select.measured import fastest, software_of
from .._select.request import Request
from .._select.searched import stored_options, with_options
from .benchmark import TimedBackend

#: Times some candidates in turns, at each of the spec's sizes.
Measure = Callable[[Sequence[TimedBackend]], Sequence[Sequence[Timing]]]


@dataclass(frozen=True)
class OptionSearch:
    """One candidate for one spec. The options in `given` are the user's, and stay as they are."""

    catalog: Catalog
    candidate: Candidate
    spec: Spec
    platform: Platform
    request: Request
    given: dict[str, Any]

    def recall(self, runs: Sequence[Measurement]) -> TimedBackend:
        """With the winners of an earlier search, since those are what a layer would get."""
        return self._timed(stored_options(self.catalog, self.candidate, self.spec, [self.platform], self.request, runs))

    def run(self, measure: Measure) -> TimedBackend:
        """One option after another, each with the winners so far."""
        found: dict[str, Any] = {}
        for option in self.candidate.backend.options:
            if option.candidates is None or option.name in self.given:
                continue
            request = with_options(self.request, self.candidate, found)
            offered = option.candidates(assess(self.candidate, self.spec, [self.platform], request).setup)
            # As JSON, in which a winner will come back from the file.
            texts = list(dict.fromkeys(json.dumps(each) for each in (option.default, *offered)))
            if len(texts) > 1:
                trials = [self._timed(found | {option.name: json.loads(text)}) for text in texts]
                named = [
                    each._replace(name=f"{each.name} {option.name}={text}")
                    for each, text in zip(trials, texts, strict=True)
                ]
                found[option.name] = json.loads(texts[_winner(measure(named))])
        return self._timed(found)

    def _timed(self, found: dict[str, Any]) -> TimedBackend:
        candidate = self.candidate
        assessment = assess(candidate, self.spec, [self.platform], with_options(self.request, candidate, found))
        declaration = packed(candidate.name, (candidate.without_providers, found | self.given))
        return TimedBackend(candidate.name, software_of(self.catalog, assessment), declaration, tuple(found))


def _winner(runs: Sequence[Sequence[Timing]]) -> int:
    """The default, which is first, unless another is ahead at some sizes and behind at none."""

    def beats(own: int, other: int) -> bool:
        ahead = any(run[own].leads(run[other]) for run in runs)
        return ahead and all(
            run[own].status in ("ok", run[other].status) and not run[other].leads(run[own]) for run in runs
        )

    return fastest(range(len(runs[0])), beats)
