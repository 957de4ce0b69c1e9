"""One step, made ready for one kernel."""

from dataclasses import dataclass
from typing import Any

from ..._batch.build import build_batch
from ..._batch.metadata import metadata_for
from ..._batch.pages import ReachedPages
from ..._batch.sequences import Sequences
from ...toolkit import Batch
from ..binding.backends import BoundLayer, LoadedBackend


@dataclass
class Step:
    """A plan, prepared for one kernel and page size."""

    bound: BoundLayer
    #: The layer's chosen backend, unless this step is beyond its limits.
    backend: LoadedBackend
    sequences: Sequences
    batch: Batch
    #: None in a device plan, and without a cache.
    pages: ReachedPages | None
    #: What the kernel's `plan` returned.
    state: Any = None


def unplanned_step(
    bound: BoundLayer,
    backend: LoadedBackend,
    sequences: Sequences,
    metadata: object,
    page_size: int | None,
    num_pages: int | None,
    width: int | None = None,
) -> Step:
    """A checked step with its indices on the device, which the kernel has yet to plan."""
    checked = metadata_for(backend.declaration, bound.chosen.declaration, metadata)
    batch, pages = build_batch(backend.assessment, sequences, checked, page_size, num_pages, width)
    return Step(bound, backend, sequences, batch, pages)
