"""Times each backend and peer on each problem, one at a time, in a child process."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from .._isolation.worker import CancelledError, LostError, Worker, packed
from ..testing._placement import Placement
from .peers import FLEX, peers_for
from .problems import Problem
from .record import Measurement
from .stopwatch import Job, Stopwatch


def jobs_for(problems: Sequence[Problem], device: str, placed: Iterable[Placement], rounds: int) -> list[Job]:
    """FlexAttention comes last, because it compiles for many seconds at each size."""
    own = [each for each in placed if each.seed is not None and each.device == device]
    backends = {
        each.candidate.name: packed(each.candidate.name, (each.candidate.without_providers, each.options))
        for each in own
    }
    jobs = [
        Job(problem, device, name, backends.get(name), rounds)
        for problem in (problems if backends else ())
        for name in (*peers_for(problem, device), *backends)
    ]
    return sorted(jobs, key=lambda job: job.name == FLEX)


class BenchmarkRunner:
    """`work` is for one thread, which hands each result to `keep`."""

    def __init__(self, jobs: Sequence[Job], timeout: float, keep: Callable[[Measurement], None]) -> None:
        self._jobs, self._keep, self._worker = jobs, keep, Worker(Stopwatch, timeout)

    def work(self) -> None:
        hung = set()
        with suppress(CancelledError):
            for job in self._jobs:
                try:
                    skipped = {"status": "skipped", "message": "it hung on an earlier problem"}
                    found, spoilt = (skipped, False) if job.name in hung else self._worker.ask(job)
                except LostError as lost:
                    found, spoilt = {"status": lost.args[0], "message": lost.args[1]}, True
                if spoilt:
                    self.close()
                if found["status"] == "timeout":
                    hung.add(job.name)
                self._keep(Measurement(str(job.problem), job.device, job.name, job.declaration is None, **found))

    def cancel(self) -> None:
        self._worker.cancel()

    def close(self) -> None:
        self._worker.close()
