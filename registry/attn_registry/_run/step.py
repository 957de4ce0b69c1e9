"""One step's sequences, made ready for one kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._data.errors import AttentionError
from .._data.findings import Extent
from .._data.text import listed
from .._select.parsing import check_options, with_defaults
from ..toolkit import Batch
from .binding import Route
from .sequences import IndexBuffer, Sequences, check_page_ids, reached_pages


@dataclass
class Step:
    """A plan, prepared for one kernel and page size."""

    #: The layer's backend, and the one that takes this step. They differ beyond the first one's limits.
    chosen: Route
    route: Route
    batch: Batch
    state: Any
    #: What `batch.device` views.
    storage: Tensor
    #: The page table, with -1 wherever no query reaches.
    pages: Tensor
    highest_page: int


def extent_of(sequences: Sequences, page_size: int | None, num_pages: int | None) -> Extent:
    return Extent(
        q_lens=sequences.q_lens,
        kv_lens=sequences.kv_lens,
        page_size=page_size,
        num_pages=num_pages,
        delimiters=sequences.delimiters,
    )


def dense_extent(q: Tensor, k: Tensor, mask: Tensor | None) -> Extent:
    return Extent(
        q_lens=(q.shape[1],) * len(q),
        kv_lens=(k.shape[1],) * len(q),
        mask_shape=None if mask is None else tuple(mask.shape),
        additive_mask=mask is not None and mask.is_floating_point(),
    )


def lay_out(
    chosen: Route,
    route: Route,
    sequences: Sequences,
    metadata: object,
    page_size: int | None,
    num_pages: int | None,
    width: int | None = None,
) -> Step:
    """A checked step with its indices on the device, which the kernel has yet to plan."""
    pages = reached_pages(route.pick.setup.spec, sequences, page_size, width)
    check_page_ids(pages, num_pages)
    buffer = IndexBuffer(sequences, pages)
    # CUDA stages a copy from ordinary memory before it returns, so the host buffer may go at once.
    storage = buffer.values.to(route.device, non_blocking=route.device.type == "cuda", copy=True)
    batch = Batch(
        q_lens=sequences.q_lens,
        kv_lens=sequences.kv_lens,
        max_q_len=max(sequences.q_lens, default=0),
        max_kv_len=max(sequences.kv_lens, default=0),
        page_size=page_size,
        host=buffer.views(buffer.values),
        device=buffer.views(storage),
        fixed=False,
        metadata=_metadata_for(chosen, route, metadata),
        delimiters=sequences.delimiters,
    )
    return Step(chosen, route, batch, None, storage, pages, int(pages.max()) if pages.numel() else -1)


def _metadata_for(chosen: Route, route: Route, metadata: object) -> Mapping[str, Any]:
    checked = checked_metadata(chosen, metadata)
    if route is chosen or not isinstance(metadata, Mapping):
        return checked
    # The runner wrote it for the chosen backend. One that stands in for a call gets what it knows.
    known = [entry.name for entry in route.pick.candidate.backend.metadata]
    return checked_metadata(route, {name: metadata[name] for name in known if name in metadata})


def checked_metadata(route: Route, metadata: object) -> Mapping[str, Any]:
    backend = route.pick.candidate.backend
    values = check_options(backend.metadata, metadata, "metadata", backend.name)
    if missing := [entry.name for entry in backend.metadata if entry.required and entry.name not in values]:
        raise AttentionError(
            f"{backend.name} needs the metadata {listed(missing, 'and')} at each step. "
            "Pass a plan made with attn.plan(metadata={...})."
        )
    return with_defaults(backend.metadata, values)
