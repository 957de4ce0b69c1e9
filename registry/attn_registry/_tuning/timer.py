"""The child process's side of a benchmark: it prepares each candidate, and times one round at a time."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from .._batch.sequences import HostSequences
from .._checking.compare import MismatchError
from .._checking.samples import Sample, make_sample, sample_extent
from .._data.errors import PluginError
from .._data.measurements import Sizes
from .._data.spec import Spec
from .._data.text import listed
from .._isolation.child import located, root_cause
from .._registry.registry import Registry
from .._run.binding.startup import check_at_startup
from .._run.module import Attention, bind
from .._run.planning.plan import Plan
from .._select.assess import Assessment
from .._select.cache_layout import agree_on_cache
from .._select.parsing import examples
from .clocks import Clock, call_seconds, wall_seconds
from .spot_check import spot_check

# A round is long enough to drown the clock's own error, and short enough that candidates share the machine's noise.
_ROUND_SECONDS, _MOST_REPEATS = 0.02, 200
_WARM_UPS = 2


class Prepare(NamedTuple):
    """The job of making a candidate ready to be timed."""

    name: str
    #: Its backend and options, pickled.
    declaration: bytes
    spec: Spec
    sizes: Sizes


class _SkippedError(Exception):
    pass


class Timer:
    def __init__(self, device: str, clock: Clock | None) -> None:
        self._device, self._clock = torch.device(device), clock
        self._registries: dict[str, Registry] = {}
        self._benchmark: tuple[Spec, Sizes] | None = None
        self._samples: dict[object, Sample] = {}
        self._ready: dict[str, tuple[Callable[[], object], int]] = {}
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        # So that the first candidate does not pay for starting the device.
        torch.ones(8, 8, device=self._device).square().sum().item()

    def __call__(self, job: Prepare | str) -> dict[str, Any]:
        """A name asks for one round. The answer holds fields of a `Timing`."""
        try:
            if isinstance(job, Prepare):
                return self._prepare(job)
            return {"seconds": call_seconds(*self._ready[job], self._device, self._clock)}
        except _SkippedError as skipped:
            return {"status": "skipped", "message": str(skipped)}
        except MismatchError as error:
            return {"status": "wrong", "message": str(error)}
        except (Exception, SystemExit) as error:
            cause = root_cause(error)
            return {"status": "memory" if _is_lack_of_memory(cause) else "error", "message": located(cause)}

    def _prepare(self, job: Prepare) -> dict[str, Any]:
        name, declaration, spec, sizes = job
        if self._benchmark != (spec, sizes):
            self._benchmark, self._samples, self._ready = (spec, sizes), {}, {}
        backend, options = pickle.loads(declaration)
        if name not in self._registries:
            self._registries[name] = Registry(installed=False)
            self._registries[name].register(backend)
        pin = name.partition(" ")[0]
        attn = Attention(spec, pin, backend_options={pin: options}, registry=self._registries[name]).eval()
        assessment = attn._decision(self._device).backends[0]
        lengths = HostSequences((sizes.q_len or 1,) * (sizes.batch or 1), (sizes.kv_len or 1,) * (sizes.batch or 1))
        sample = self._sample(assessment, lengths)

        made: list[Any] = []

        def first() -> None:
            bind(attn, self._device)
            made.append(plan := _plan(attn, sample, lengths, examples(backend.metadata)))
            made.append(attn(sample.q, sample.k, sample.v, plan, **sample.options))

        first_call = wall_seconds(first, 1, self._device, self._clock)
        plan, result = made
        spot_check(assessment, sample, _parts(result)[0], lengths.q_lens[0], lengths.kv_lens[0])
        # The small call also covers the LSE and the gradients. Some kernels' limits allow none.
        with contextlib.suppress(PluginError):
            check_at_startup(attn._bound().chosen)

        call = _step(attn.train(), sample, plan)
        wall_seconds(call, _WARM_UPS, self._device, self._clock)
        once = call_seconds(call, 1, self._device, self._clock)
        self._ready[name] = call, max(1, min(_MOST_REPEATS, round(_ROUND_SECONDS / max(once, 1e-9))))
        return {"first_call_seconds": first_call, "page_size": sample.k.shape[1] if spec.paged else None}

    def _sample(self, assessment: Assessment, lengths: HostSequences) -> Sample:
        """Candidates share their inputs, unless they want different caches."""
        spec = assessment.setup.spec
        layout = agree_on_cache([[assessment]]) if spec.paged else None
        try:
            if layout not in self._samples:
                self._samples[layout] = make_sample(assessment, lengths.q_lens, lengths.kv_lens)
        except Exception as error:
            cause = "the inputs do not fit in memory" if _is_lack_of_memory(error) else located(error)
            raise _SkippedError(cause) from error
        sample = self._samples[layout]
        if exceeded := assessment.exceeded(sample_extent(spec, sample, lengths.q_lens, lengths.kv_lens)):
            raise _SkippedError(listed(exceeded, "and"))
        return sample


def _plan(attn: Attention, sample: Sample, lengths: HostSequences, metadata: Mapping[str, Any]) -> Plan | None:
    spec = attn.spec
    if spec.form == "dense" or "cuda_graph" not in spec.needs:
        return attn.plan(**sample.step, metadata=metadata) if sample.step or metadata else None
    plan = attn.graph_plan(len(lengths.q_lens), lengths.kv_lens[0], sum(lengths.q_lens), metadata=metadata)
    plan.update(**sample.step)
    return plan


def _step(attn: Attention, sample: Sample, plan: Plan | None) -> Callable[[], object]:
    """What a layer costs in each step: with its backward pass if it trains, and as a replay if it is captured."""
    leaves = [each for each in sample.tensors.values() if each.requires_grad]

    def call() -> None:
        results = _parts(attn(sample.q, sample.k, sample.v, plan, **sample.options))
        if leaves:
            torch.autograd.grad(results, leaves, [each.detach() for each in results], allow_unused=True)

    if leaves or not sample.q.is_cuda or "cuda_graph" not in attn.spec.needs:
        return call
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    # The graph reads the plan's buffers, so they must live as long as it does.
    return partial(lambda kept: graph.replay(), call)


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_lack_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(each in str(error) for each in words)
