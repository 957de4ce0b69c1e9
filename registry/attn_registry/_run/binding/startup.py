"""One small call through a kernel, before any request: to warm it up, or to check it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from ..._batch.build import build_batch
from ..._batch.metadata import checked_metadata
from ..._batch.sequences import read_on_host
from ..._checking.compare import check_against_reference
from ..._checking.samples import Sample, make_sample, sample_extent
from ..._data.errors import PluginError
from ..._data.text import listed
from ..._select.parsing import examples
from ...toolkit import Call, Result
from .backends import LoadedBackend

# Queries and keys. They are tried in order, until the backend's limits allow one.
_LENGTHS = ((19, 37), (32, 32), (1, 37), (256, 256), (2, 2), (1024, 1024))


def warm_up(backend: LoadedBackend) -> None:
    with _plain_mode(backend):
        backend.kernel.warmup()
        for _, run in itertools.islice(_small_calls(backend), 1):
            run()


def check_at_startup(backend: LoadedBackend) -> None:
    """Raises if the kernel cannot launch, or gives wrong numbers."""
    with _plain_mode(backend):
        for sample, run in _small_calls(backend):
            return check_against_reference(backend.assessment, sample, run)
    lacking = _without_example(backend)
    cause = f"its metadata {listed(lacking, 'and')} has no example" if lacking else "its limits allow no small call"
    raise PluginError(f"it cannot be checked, because {cause}. To use it unchecked, pass verify=False")


@contextmanager
def _plain_mode(backend: LoadedBackend) -> Iterator[None]:
    """Whatever modes the model is being built or called under."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled("grad" in backend.assessment.setup.spec.needs),
        torch.device("cpu"),
        backend.on_device(),
        torch.autocast(backend.device.type, enabled=False),
    ):
        yield


def _without_example(backend: LoadedBackend) -> list[str]:
    declared = backend.declaration.metadata
    return [entry.name for entry in declared if entry.required and entry.name not in examples(declared)]


def _small_calls(backend: LoadedBackend) -> Iterator[tuple[Sample, Callable[[], Result]]]:
    assessment, declaration = backend.assessment, backend.declaration
    spec = assessment.setup.spec
    for q_len, kv_len in () if _without_example(backend) else _LENGTHS:
        lengths = (1 if spec.form == "decode" else q_len,) * 2, (kv_len,) * 2
        sample = make_sample(assessment, *lengths)
        extent = sample_extent(spec, sample, *lengths)
        if assessment.exceeded(extent):
            continue
        call = Call(sample.q, sample.k, sample.v, **sample.options)
        if sample.step or declaration.metadata:
            metadata = checked_metadata(declaration, examples(declaration.metadata))
            sequences = read_on_host(spec, **sample.step)
            call.batch, _ = build_batch(assessment, sequences, metadata, extent.page_size, extent.num_pages)
            call.state = backend.kernel.plan(call.batch)
        yield sample, partial(backend.run, call)
