"""Builds one backend's `Batch`, with its index tensors on the device."""

import dataclasses
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._select.assess import Assessment
from ..toolkit import Batch, Indices, RequestTable
from ..toolkit._kernel import ON_DEVICE
from ..toolkit._tables import request_tables
from .integers import sent_to
from .pages import ReachedPages, read_rows, too_few_columns
from .sequences import DeviceSequences, HostSequences, Sequences


def as_needed_by(backends: Sequence[Assessment], sequences: Sequences) -> Sequences:
    """Reads what these backends need on the host, as far as it lies there already."""
    setup = backends[0].setup
    if isinstance(sequences, DeviceSequences):
        wanted = setup.platform.device != "cpu" or any(each.needs_host_lengths for each in backends)
        if not (wanted and sequences.on_cpu):
            return sequences
        sequences = sequences.read(setup.spec)
    table = sequences.table
    if isinstance(table, Tensor) and table.is_cpu and not all(each.takes_device_plans for each in backends):
        return dataclasses.replace(sequences, table=read_rows(table, sequences.kv_lens, setup.spec.page_size))
    return sequences


def build_batch(
    backend: Assessment,
    sequences: Sequences,
    metadata: Mapping[str, Any],
    page_size: int | None,
    num_pages: int | None,
    width: int | None = None,
) -> tuple[Batch, ReachedPages | None]:
    """The batch and, from a table on the host, its checked page ids. `width` is that table's, if it is fixed."""
    _refuse_reading_back(backend, sequences)
    spec, device = backend.setup.spec, torch.device(backend.setup.platform.device)
    pages, max_kv_len = None, sequences.max_kv_len
    if isinstance(sequences, HostSequences):
        host, lengths = _host_lengths(sequences, device)
        known: dict[str, Any] = {"q_lens": sequences.q_lens, "kv_lens": sequences.kv_lens}
        pages = sequences.reached_pages(spec, page_size)
    else:
        host, lengths = None, _device_lengths(sequences, device)
        known = {"q_lens": ON_DEVICE, "kv_lens": ON_DEVICE}
    tables = request_tables(sequences.options, device) if sequences.options else {}
    known |= {**sequences.options, **tables}

    if pages is not None:
        pages.check_ids(num_pages)
        host_table, table = pages.tables(width or max(1, -(-max_kv_len // (page_size or 1))), device)
    elif isinstance(sequences.table, Tensor) and page_size:
        host_table, table = ON_DEVICE, _table_in_place(sequences, sequences.table, lengths, page_size)
        if backend.capability is not None and backend.capability.needs_zeroed:
            used = table[:, : max(1, -(-max_kv_len // page_size))]
            table = _without_unreached(spec, used, lengths, tables.get("span_table"), page_size)
        max_kv_len = min(max_kv_len, table.shape[1] * page_size)
    else:
        host_table, table = (torch.empty((sequences.size, 0), dtype=torch.int32, device=at) for at in ("cpu", device))

    batch = Batch(
        **known,
        max_q_len=sequences.max_q_len,
        max_kv_len=max_kv_len,
        page_size=page_size,
        host=ON_DEVICE if host is None else Indices(**host, page_table=host_table),
        device=Indices(**lengths, page_table=table),
        fixed=False,
        metadata=metadata,
        device_plan=host is None or host_table is ON_DEVICE,
    )
    return batch, pages


def _refuse_reading_back(backend: Assessment, sequences: Sequences) -> None:
    name, otherwise = backend.candidate.name, "add 'device_plan' to the spec's needs, so that another backend is chosen"
    lengths_on_device = isinstance(sequences, DeviceSequences)
    if not backend.takes_device_plans and (lengths_on_device or isinstance(sequences.table, Tensor)):
        raise AttentionError(
            f"{name} is written for contract {backend.candidate.backend.contract}, which has no device plans. "
            f"Leave out max_q_len and max_kv_len, or {otherwise}."
        )
    if lengths_on_device and backend.needs_host_lengths:
        raise AttentionError(
            f"{name} needs the lengths on the host, and a device plan reads nothing back. Pass the lengths and "
            f"offsets as lists or CPU tensors (the page table may stay on the device), or {otherwise}."
        )


def _host_lengths(sequences: HostSequences, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """On the host and on the device. They share one allocation, so that one copy takes them there."""
    size = sequences.size
    # Each row starts on a 16-byte boundary, as vendor kernels expect.
    values = np.zeros((3, (size + 4) // 4 * 4), np.int32)
    values[0, 1 : size + 1], values[2, :size] = array("i", sequences.q_lens), array("i", sequences.kv_lens)
    values[1, 1 : size + 1] = values[2, :size]
    values[:2].cumsum(1, out=values[:2])
    places = {"cu_seqlens_q": (0, slice(size + 1)), "cu_seqlens_k": (1, slice(size + 1)), "kv_lens": (2, slice(size))}
    host = {name: torch.from_numpy(values[place]) for name, place in places.items()}
    if device.type == "cpu":
        return host, host
    rows = sent_to(device, torch.from_numpy(values))
    return host, {name: rows[place] for name, place in places.items()}


def _device_lengths(sequences: DeviceSequences, device: torch.device) -> dict[str, Tensor]:
    """Contiguous int32 tensors are used as they are. What the caller's form leaves out is computed from them."""
    lengths = {name: _on(device, name, values).int().contiguous() for name, values in sequences.lengths.items()}
    if "kv_lens" in lengths:
        lengths["cu_seqlens_k"] = pad(lengths["kv_lens"].cumsum(0, dtype=torch.int32), (1, 0))
    else:
        lengths["kv_lens"] = lengths["cu_seqlens_k"].diff()
    if "cu_seqlens_q" not in lengths:
        lengths["cu_seqlens_q"] = torch.arange(sequences.size + 1, dtype=torch.int32, device=device)
    return lengths


def _table_in_place(sequences: Sequences, table: Tensor, lengths: Mapping[str, Tensor], page_size: int) -> Tensor:
    if isinstance(sequences, HostSequences) and sequences.max_kv_len > table.shape[1] * page_size:
        for request, (q_len, kv_len) in enumerate(zip(sequences.q_lens, sequences.kv_lens, strict=True)):
            if q_len and kv_len > table.shape[1] * page_size:
                raise too_few_columns(request, kv_len, page_size, table.shape[1])
    return _on(lengths["kv_lens"].device, "page_table", table)


def _without_unreached(
    spec: Spec, table: Tensor, lengths: Mapping[str, Tensor], spans: RequestTable | None, page_size: int
) -> Tensor:
    """For a kernel that loads unused slots, and so would follow whatever lies in unused entries."""
    q_lens, kv_lens = (each[: len(table), None] for each in (lengths["cu_seqlens_q"].diff(), lengths["kv_lens"]))
    starts = torch.arange(0, table.shape[1] * page_size, page_size, device=table.device)
    reached = starts < kv_lens * (q_lens > 0)
    if spec.pattern.most_keys(limit := table.shape[1] * page_size) < limit:
        position = (kv_lens - q_lens)[:, 0]
        first = spec.pattern.first_key(position)
        if spans is not None:
            start, end = spans.rows.unbind(1)
            owner = torch.searchsorted(spans.offsets[1:], torch.arange(len(start), device=table.device), right=True)
            widest = spec.pattern._replace(left=None).first_key(position)[owner].maximum(start)
            first = first.scatter_reduce(0, owner, widest.where(position[owner] < end, first[owner]), "amin")
        reached &= starts > first[:, None] - page_size
    return (table * reached).int().contiguous()


def _on(device: torch.device, name: str, values: Tensor) -> Tensor:
    if values.device.type == device.type and device.index in (None, values.device.index):
        return values
    if not values.is_cpu:
        raise AttentionError(f"{name} is on {values.device}, but the layer is on {device}. Move it there.")
    return sent_to(device, values)
