"""The child process's side of the benchmarks: it checks a result, and then times it in turns with a peer."""

import math
import pickle
import statistics
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._checking.compare import TOLERANCES, MismatchError, compare, compare_rows, tolerance_of
from .._data.findings import Extent
from .._data.selection import NoBackendError
from .._data.text import listed
from .._isolation.child import located, root_cause
from .._registry.registry import Registry
from .._run.module import Attention
from .._select.cache_layout import CacheLayout, cache_layout
from .._select.parsing import examples
from .._tuning.clocks import call_seconds
from ..testing._checker import is_spoilt
from ..toolkit._dtypes import TORCH_DTYPES
from .peers import FLEX, peer_call, peers_for
from .problems import Problem

_ROUND_SECONDS, _MOST_REPEATS = 0.02, 50
_ROWS = 8


class Job(NamedTuple):
    problem: Problem
    device: str
    name: str
    #: A backend and its options, pickled. None for a peer.
    declaration: bytes | None
    rounds: int


class Entrant(NamedTuple):
    name: str
    call: Callable[[], Any]
    tolerance: float | None
    exact: bool = True


class _SkippedError(Exception):
    pass


class Stopwatch:
    def __init__(self) -> None:
        self._inputs: _Inputs | None = None

    @torch.no_grad()
    def __call__(self, job: Job) -> tuple[dict[str, Any], bool]:
        """Fields of a `Measurement`, and whether this process is of no more use."""
        try:
            if self._inputs is None or (self._inputs.problem, self._inputs.device) != job[:2]:
                # The old ones go first, to make room.
                self._inputs = None
                self._inputs = _Inputs(job.problem, job.device)
            return _measure(job, self._inputs), False
        except (_SkippedError, torch.OutOfMemoryError) as error:
            status, message = "skipped", str(error).partition(". ")[0]
        except MismatchError as error:
            status, message = "wrong", str(error)
        except (Exception, SystemExit) as error:
            status, message = "error", located(root_cause(error))
        return {"status": status, "message": message}, is_spoilt(job.device)


class _Inputs:
    """One problem's tensors, and the first peer that gets it right."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self.device = problem, device
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        spec, dtype = problem.spec, TORCH_DTYPES[problem.spec.dtype]
        torch.manual_seed(0)
        shape = (problem.batch, 1 if spec.paged else problem.length, spec.num_heads, spec.head_size)
        self.q = torch.randn(shape, dtype=dtype, device=device)
        shape = (problem.batch, problem.length, spec.num_kv_heads, spec.head_size)
        self.k, self.v = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
        # Under bottom-right alignment, the last queries of the last KV head are a whole problem of their own.
        corner = (self._corner(self.q), self.k[-1:, :, -1:], self.v[-1:, :, -1:])
        self._expected, _ = reference.attention(*corner, causal=spec.causal)
        self.baseline: tuple[Entrant, Tensor] | None = None
        for name in (each for each in peers_for(problem, device) if each != FLEX):
            with suppress(RuntimeError, MismatchError):
                self.baseline = (peer := self.peer(name)), self.checked(peer)
                break

    def _corner(self, values: Tensor) -> Tensor:
        return values[-1:, -_ROWS:, -self.problem.spec.group_size :]

    def peer(self, name: str) -> Entrant:
        call = peer_call(name, self.problem, self.q, self.k, self.v)
        return Entrant(name, call, TOLERANCES[self.problem.spec.dtype])

    def checked(self, entrant: Entrant) -> Tensor:
        """Its output, whose end is held against float64, and all of which against the peer's."""
        out = entrant.call().reshape(self.q.shape)
        end = self._corner(out)
        compare("the end of the output", end, self._expected, self.q, self.q.dtype, entrant.tolerance)
        if entrant.exact and entrant.tolerance:
            compare_rows("the end of the output", end.cpu().double(), self._expected.cpu(), entrant.tolerance)
            if self.baseline:
                what = f"beside {self.baseline[0].name}, the output"
                compare_rows(what, out.float(), self.baseline[1].float(), entrant.tolerance)
        checked: Tensor = out
        return checked


def _measure(job: Job, inputs: _Inputs) -> dict[str, Any]:
    entrant = inputs.peer(job.name) if job.declaration is None else _backend(job.name, job.declaration, inputs)
    inputs.checked(entrant)
    peer, device = inputs.baseline and inputs.baseline[0], torch.device(job.device)
    calls = [entrant.call, *([peer.call] if peer and peer.name != job.name else [])]
    once = [max(call_seconds(call, 1, device, None), 1e-9) for call in calls]
    repeats = [min(_MOST_REPEATS, math.ceil(_ROUND_SECONDS / each)) for each in once]
    rounds = [
        [call_seconds(*each, device, None) for each in zip(calls, repeats, strict=True)] for _ in range(job.rounds)
    ]
    seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    work, unit = job.problem.work
    found = {"status": "ok", "seconds": seconds[0], "rate": work / seconds[0], "unit": unit}
    if job.problem.spec.paged and (peak := _peak_gigabytes(device)):
        found["share_of_bandwidth"] = work / seconds[0] / peak
    return found | ({"ratio": seconds[-1] / seconds[0], "beside": peer.name} if peer else {})


def _backend(name: str, declaration: bytes, inputs: _Inputs) -> Entrant:
    (backend, options), registry = pickle.loads(declaration), Registry(installed=False)
    registry.register(backend)
    spec, batch, length = inputs.problem
    try:
        attn = Attention(spec, name, inputs.device, backend_options={name: options}, registry=registry).eval()
    except NoBackendError as error:
        if error.__cause__:
            raise
        raise _SkippedError(listed(next(iter(error.verdict.rejected.values()), ()), "and")) from None
    assessment, layout = attn._decision().backends[0], cache_layout(attn) if spec.paged else None
    size = layout.page_size if layout else None
    pages = batch * math.ceil(length / size) if size else None
    extent = Extent(q_lens=(inputs.q.shape[1],) * batch, kv_lens=(length,) * batch, page_size=size, num_pages=pages)
    if limits := assessment.exceeded(extent):
        raise _SkippedError(listed(limits, "and"))
    tensors, step = _paged(inputs, layout, pages) if layout and pages else ((inputs.q, inputs.k, inputs.v), {})
    metadata = examples(backend.metadata)
    plan = attn.plan(**step, metadata=metadata) if step or metadata else None
    return Entrant(name, lambda: attn(*tensors, plan), tolerance_of(assessment), not backend.approximate)


def _paged(inputs: _Inputs, layout: CacheLayout, pages: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The queries, the keys and values in shuffled pages, and the keywords of the plan."""
    if pages > (layout.max_pages or pages):
        raise _SkippedError(f"its offsets reach only {layout.max_pages:,} pages")
    _, batch, length = inputs.problem
    table, caches = torch.randperm(pages), layout.allocate(pages, inputs.device)
    for cache, values in zip(caches, (inputs.k, inputs.v), strict=True):
        cache[table] = torch.nn.functional.pad(values, (0, 0, 0, 0, 0, -length % layout.page_size)).view(cache.shape)
    return (inputs.q[:, 0], *caches), {"page_table": table.view(batch, -1), "kv_lens": [length] * batch}


def _peak_gigabytes(device: torch.device) -> float:
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    # The clock is in kHz and the bus in bits, and data moves on both edges.
    return float(2 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8e6)
