"""Plans whose buffers keep their addresses, so that a CUDA graph can be replayed on new lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._batch.build import as_needed_by
from ..._batch.integers import Ints, SpansLike, Table, TreeLike
from ..._batch.sequences import DeviceSequences, HostSequences, Sequences, read_sequences
from ..._batch.slots import new_token_slots
from ..._data import option_kinds
from ..._data.errors import AttentionError
from ..._data.options import PLAN_OPTIONS
from ..._data.text import listed
from ..._data.values import whole
from ...toolkit import Batch, Indices, RequestTable
from ..binding.backends import BoundLayer, LoadedBackend
from ..binding.layer import SharedLayer
from .plan import Plan, capturing, exportable
from .step import Step, unplanned_step

_TABLES = [each.table.field for each in PLAN_OPTIONS if each.table]


class Bounds(NamedTuple):
    batch_size: int
    max_kv_len: int
    max_tokens: int


class GraphPlan(Plan):
    """A plan with fixed buffers, for a CUDA graph. `Attention.graph_plan` makes it, with every request empty.

    Calls always pass `max_tokens` rows of q (`batch_size` in decode). The rows past a smaller batch are
    padding, and their output is 0.
    """

    def __init__(
        self, layer: SharedLayer, bounds: Bounds, metadata: Mapping[str, Any] | None, num_pages: int | None
    ) -> None:
        self._bounds = bounds
        self._pad_q_len = int(layer.spec.form == "decode")
        empty = HostSequences(table=() if layer.spec.paged else None)
        super().__init__(layer, empty.padded(bounds.batch_size, self._pad_q_len), metadata, num_pages)
        # Its lengths change, so a compiled backward pass cannot rebuild it from the token.
        self._token[1] = True

    @property
    def indices(self) -> Indices:
        """The fixed index tensors on the device, which the runner's own captured code may read.

        Raises:
            AttentionError: They do not exist yet, because the layer's device or page size is still open.
        """
        for step in self._steps.values():
            return step.batch.device
        raise AttentionError(
            "The buffers do not exist until the layer's device and page size are known. "
            "Give the layer a device and the spec a page_size, or call the layer once."
        )

    def update(
        self,
        *,
        page_table: Table | None = None,
        kv_lens: Ints | None = None,
        cu_seqlens_q: Ints | None = None,
        cu_seqlens_k: Ints | None = None,
        num_pages: int | None = None,
        spans: SpansLike | None = None,
        tree: TreeLike | None = None,
        metadata: Mapping[str, Any] | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
    ) -> None:
        """Write the next step into the buffers. A smaller batch is padded with empty requests.

        With the two bounds this is a device plan's update: tensors are copied into the buffers on the device,
        and none is read back or checked by value.

        Args:
            page_table: (B, pages) page ids, on the paged forms.
            kv_lens: (B,) keys of each request with the new tokens counted, on the paged forms.
            cu_seqlens_q: (B + 1,) offsets of the queries. Without it, each request has one query.
            cu_seqlens_k: (B + 1,) offsets of the keys, on the varlen form.
            num_pages: The size of the cache, to check the page ids against.
            spans: As in `Attention.plan`. There is room for 64 for each request, and one more for each token.
            tree: As in `Attention.plan`.
            metadata: Per-step facts that the backend declares. By default, the last step's stay.
            max_q_len: A bound on this step's queries in one sequence.
            max_kv_len: A bound on this step's keys in one sequence.

        Raises:
            AttentionError: The step is malformed, past the plan's bounds, or beyond the backend's limits. The
                buffers then keep the last step.
        """
        spec = self._layer.spec
        lengths = {"kv_lens": kv_lens, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        sequences = read_sequences(
            spec, max_q_len, max_kv_len, page_table=page_table, **lengths, spans=spans, tree=tree
        )
        self._check_bounds(sequences)
        sequences = sequences.padded(self._bounds.batch_size, self._pad_q_len)
        new_metadata = self._metadata if metadata is None else metadata
        # A replay runs no Python, so this is the last chance to check against the caches seen so far.
        stated = None if num_pages is None else whole("num_pages", num_pages, least=0)
        sizes = [stated, self._num_pages, *(cache_pages for _, _, cache_pages in self._steps_by_call)]
        pages = min((size for size in sizes if size is not None), default=None)
        if not self._steps:
            sequences.check_pages(spec, spec.page_size, pages)
        following = [self._next(step, sequences, new_metadata, pages) for step in self._steps.values()]

        self._sequences, self._metadata = sequences, new_metadata
        for step, fresh in zip(self._steps.values(), following, strict=True):
            _overwrite(step, fresh)
        if self._slots is not None and spec.page_size:
            self._slots.copy_(new_token_slots(self.indices, spec.page_size, self._bounds.max_tokens))

    def _tokens(self) -> int:
        return self._bounds.max_tokens

    def _next(self, step: Step, sequences: Sequences, metadata: object, num_pages: int | None) -> Step:
        backend, page_size = step.backend, step.batch.page_size
        if capturing(step.bound.device):
            raise AttentionError("update() cannot be captured in a CUDA graph. Call it before each replay.")
        sequences = as_needed_by([backend.assessment], sequences)
        if limits := backend.assessment.exceeded(sequences.extent(page_size, num_pages)):
            raise AttentionError(
                f"{backend.name} {listed(limits, 'and')}, and a graph plan cannot change its backend. "
                "Run this step with an ordinary plan."
            )
        return self._unplanned(step.bound, backend, sequences, metadata, page_size, num_pages)

    def _check_bounds(self, sequences: Sequences) -> None:
        if isinstance(sequences, HostSequences):
            tokens = sequences.totals[0]
        else:
            tokens = sequences.max_q_len if "cu_seqlens_q" in sequences.lengths else sequences.size
        found = Bounds(sequences.size, sequences.max_kv_len, tokens)
        for name, needed, bound in zip(Bounds._fields, found, self._bounds, strict=True):
            if needed > bound:
                raise AttentionError(
                    f"This step needs {name}={needed}, but the graph plan was made with {bound}. "
                    "Use a larger graph plan, or an ordinary plan."
                )
        for option in PLAN_OPTIONS if sequences.options else ():
            needed = sum(map(len, sequences.options.get(option.name, ())))
            if option.table and needed > (room := self._room_for(option.table)):
                raise AttentionError(
                    f"This step has {needed} entries in {option.name}, but the graph plan has room for {room}. "
                    "Use a larger graph plan, or an ordinary plan."
                )

    def _room_for(self, table: option_kinds.Table) -> int:
        return table.capacity(self._bounds.batch_size, self._bounds.max_tokens)

    def _check_rows(self, sequences: Sequences, q: Tensor, k: Tensor) -> None:
        if len(q) != self._bounds.max_tokens:
            raise AttentionError(
                f"q has {len(q)} rows, but this graph plan always takes {self._bounds.max_tokens}. "
                "Pad q; the padding's output is 0."
            )
        if not self._layer.spec.paged and isinstance(sequences, HostSequences) and len(k) < sequences.totals[1]:
            raise AttentionError(f"k has {len(k)} rows, but cu_seqlens_k ends at {sequences.totals[1]}.")

    def _check_capture(self, step: Step | None) -> None:
        if step is None:
            raise AttentionError("The graph plan has no buffers yet. Call the layer with it once before capture.")
        step.backend.require("cuda_graph", "A CUDA graph is being captured")

    def _backend(
        self, bound: BoundLayer, sequences: Sequences, page_size: int | None, num_pages: int | None
    ) -> LoadedBackend:
        size, longest, tokens = self._bounds
        fullest = HostSequences((max(1, tokens // size),) * size, (longest,) * size)
        backend = bound.backend_for(fullest.extent(page_size, num_pages))
        if bound.device.type == "cuda":
            backend.require("cuda_graph", "A graph plan is for CUDA graphs")
        return backend

    def _prepare(
        self,
        bound: BoundLayer,
        backend: LoadedBackend,
        sequences: Sequences,
        page_size: int | None,
        num_pages: int | None,
    ) -> Step:
        # Buffers made under inference_mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            step = self._unplanned(bound, backend, sequences, self._metadata, page_size, num_pages)
            size = self._bounds.batch_size
            shapes = {"cu_seqlens_q": (size + 1,), "cu_seqlens_k": (size + 1,), "kv_lens": (size,)}
            zeros = step.batch.device.kv_lens.new_zeros
            buffers = Indices(
                **{name: zeros(shape) for name, shape in shapes.items()},
                page_table=zeros((size, self._table_width(page_size))),
            )
            _copy_indices(buffers, step.batch.device, _columns_in_use(step))
            tables: dict[str, Any] = {
                table.field: RequestTable(zeros(size + 1), zeros((self._room_for(table), table.columns)))
                for each in PLAN_OPTIONS
                if (table := each.table) and each.feature in self._layer.spec.needs and step.batch.fixed
            }
            _copy_tables(tables, step.batch)
            step.batch = dataclasses.replace(step.batch, device=buffers, **tables)
            step.state = backend.plan(step.batch)
        return step

    def _table_width(self, page_size: int | None) -> int:
        return -(-self._bounds.max_kv_len // page_size) if page_size else 0

    def _unplanned(
        self,
        bound: BoundLayer,
        backend: LoadedBackend,
        sequences: Sequences,
        metadata: object,
        page_size: int | None,
        num_pages: int | None,
    ) -> Step:
        # Where nothing can be captured, any backend can follow a graph plan by planning each step anew.
        fixed = not backend.lacks("cuda_graph")
        if not fixed and isinstance(sequences, DeviceSequences):
            sequences = sequences.read(self._layer.spec)
        # With lengths that a device update has brought to the host, the number of tokens can be checked too.
        self._check_bounds(sequences)
        step = unplanned_step(bound, backend, sequences, metadata, page_size, num_pages, self._table_width(page_size))
        if fixed:
            bounds = {"max_q_len": self._pad_q_len or self._bounds.max_tokens, "max_kv_len": self._bounds.max_kv_len}
            step.batch = dataclasses.replace(step.batch, fixed=True, **bounds)  # type: ignore[arg-type]
        return step


exportable(GraphPlan)


def _overwrite(step: Step, fresh: Step) -> None:
    columns = _columns_in_use(fresh)
    if fresh.pages is not None:
        # A table from the host has zeros wherever it is not read, so it also clears the last step's entries.
        columns = max(columns, _columns_in_use(step)) if step.pages else step.batch.device.page_table.shape[1]
    _copy_indices(step.batch.device, fresh.batch.device, columns)
    tables = {name: table for name in _TABLES if step.batch.fixed and (table := getattr(step.batch, name))}
    _copy_tables(tables, fresh.batch)
    step.batch = dataclasses.replace(fresh.batch, device=step.batch.device, **tables)
    step.sequences, step.pages = fresh.sequences, fresh.pages
    if step.batch.fixed:
        with step.backend.on_device():
            step.backend.kernel.update(step.state, step.batch)
    else:
        step.state = step.backend.plan(step.batch)


def _copy_tables(buffers: Mapping[str, RequestTable], fresh: Batch) -> None:
    for name, buffer in buffers.items():
        if (table := getattr(fresh, name)) is None:
            buffer.offsets.zero_()
        else:
            buffer.offsets.copy_(table.offsets)
            buffer.rows[: len(table.rows)].copy_(table.rows)


def _columns_in_use(step: Step) -> int:
    return -(-step.sequences.max_kv_len // (step.batch.page_size or 1))


def _copy_indices(buffers: Indices, fresh: Indices, columns: int) -> None:
    for name in ("cu_seqlens_q", "cu_seqlens_k", "kv_lens"):
        getattr(buffers, name).copy_(getattr(fresh, name))
    table = fresh.page_table[:, :columns]
    buffers.page_table[: len(table), : table.shape[1]].copy_(table)
