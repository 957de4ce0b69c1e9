"""One small call through a kernel, before any request: to warm it up, or to check it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from .._data.errors import PluginError
from .._data.text import listed
from .._select.parsing import examples
from ..toolkit import Call, Result
from .binding import Route
from .judge import judge
from .samples import Sample, make_sample
from .sequences import Sequences, read_sequences
from .step import dense_extent, extent_of, lay_out

# Tried in order, until the backend's limits allow one.
_LENGTHS = ((19, 37), (32, 32), (1, 37), (256, 256), (2, 2), (1024, 1024))


def warm_up(route: Route) -> None:
    with _plain_mode(route):
        route.kernel.warmup()
        for _, run in itertools.islice(_small_calls(route), 1):
            run()


def quick_check(route: Route) -> None:
    """Raises if the kernel cannot launch, or gives wrong numbers."""
    with _plain_mode(route):
        for sample, run in _small_calls(route):
            return judge(route.pick, sample, run)
    lacking = listed(_without_example(route), "and")
    cause = f"its metadata {lacking} has no example" if _without_example(route) else "its limits allow no small call"
    raise PluginError(f"it cannot be checked, because {cause}. To use it unchecked, pass verify=False")


@contextmanager
def _plain_mode(route: Route) -> Iterator[None]:
    """Whatever modes the model is being built or called under."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled("grad" in route.pick.setup.spec.needs),
        torch.device("cpu"),
        route.on_device(),
        torch.autocast(route.device.type, enabled=False),
    ):
        yield


def _without_example(route: Route) -> list[str]:
    declared = route.pick.candidate.backend.metadata
    return [entry.name for entry in declared if entry.required and entry.name not in examples(declared)]


def _small_calls(route: Route) -> Iterator[tuple[Sample, Callable[[], Result]]]:
    spec, metadata = route.pick.setup.spec, route.pick.candidate.backend.metadata
    for q_len, kv_len in () if _without_example(route) else _LENGTHS:
        lengths = Sequences((1 if spec.form == "decode" else q_len,) * 2, (kv_len,) * 2)
        sample = make_sample(route.pick, lengths.q_lens, lengths.kv_lens)
        num_pages, page_size = sample.k.shape[:2] if spec.paged else (None, None)
        dense = spec.form == "dense" and dense_extent(sample.q, sample.k, sample.options.get("mask"))
        if route.exceeded(dense or extent_of(lengths, page_size, num_pages)):
            continue
        call = Call(sample.q, sample.k, sample.v, **sample.options)
        if spec.form != "dense" or metadata:
            sequences = read_sequences(spec, **sample.step)
            call.batch = lay_out(route, route, sequences, examples(metadata), page_size, num_pages).batch
            call.state = route.kernel.plan(call.batch)
        yield sample, partial(route.kernel.run, call)
