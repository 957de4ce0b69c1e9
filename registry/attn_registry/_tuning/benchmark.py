"""The parent's side of a benchmark: candidates take turns in one child, which starts again if one kills it."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._data.measurements import FAILURES, Sizes, Timing
from .._data.spec import Spec
from .._isolation.worker import LostError, Worker
from .timer import Prepare


class TimedBackend(NamedTuple):
    #: In a search, the value on trial follows after a space.
    name: str
    software: Mapping[str, str]
    declaration: bytes
    searched: tuple[str, ...] = ()


class Benchmark:
    def __init__(
        self, worker: Worker, candidates: Sequence[TimedBackend], spec: Spec, sizes: Sizes, on_gpu: bool
    ) -> None:
        self._worker, self._candidates, self._spec, self._sizes, self._on_gpu = worker, candidates, spec, sizes, on_gpu
        self._fields: dict[str, dict[str, Any]] = {each.name: {} for each in candidates}

    def run(self, rounds: int, starting: Callable[[str], None]) -> tuple[Timing, ...]:
        """Each attempt that fails puts one candidate out, so this ends."""
        while (samples := self._attempt(rounds, starting)) is None:
            pass
        for name, own in samples.items():
            # A clock may be too coarse to see a call at all.
            low, middle, high = statistics.quantiles([max(each, 1e-9) for each in own], method="inclusive")
            self._fields[name] |= {"seconds": middle, "low": min(low, middle), "high": max(high, middle)}
        return tuple(
            Timing(name=each.name, software=each.software, searched=each.searched, **self._fields[each.name])
            for each in self._candidates
        )

    def _attempt(self, rounds: int, starting: Callable[[str], None]) -> dict[str, list[float]] | None:
        """None if the child was lost. All rounds then run again, so that they come from one process."""
        for name, _, declaration, _ in self._candidates:
            if "status" not in self._fields[name]:
                starting(name)
                # A second attempt would find the compiler's cache warm, so the first one's cost is kept.
                self._fields[name] = self._ask(Prepare(name, declaration, self._spec, self._sizes)) | self._fields[name]
                if not self._worker.running:
                    return None
        samples: dict[str, list[float]] = {name: [] for name, own in self._fields.items() if "status" not in own}
        for turn in range(rounds):
            for name in list(samples)[:: -1 if turn % 2 else 1]:
                if "status" in (answer := self._ask(name)):
                    self._fields[name] |= answer
                    return None
                samples[name].append(answer["seconds"])
        return samples

    def _ask(self, job: Prepare | str) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = self._worker.ask(job)
        except LostError as lost:
            return dict(zip(("status", "message"), lost.args, strict=True))
        if self._on_gpu and answer.get("status") in FAILURES:
            # The context may be spoilt, or the memory not given back, and the next candidate would get the blame.
            self._worker.close()
        return answer
