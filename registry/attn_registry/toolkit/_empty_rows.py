"""Hides the queries that see no key from kernels whose result for them is undefined."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.options import PLAN_OPTIONS
from .._data.spec import Spec
from ._kernel import ON_DEVICE, Batch, Indices, Result
from ._tables import request_tables


def dense_batch(size: int, q_len: int, kv_len: int, device: torch.device) -> Batch:
    """Describe a dense call as sequences, for a kernel that takes only packed ones.

    Args:
        size: The batch size.
        q_len: The queries of each sequence.
        kv_len: The keys of each sequence.
        device: The kernel's.

    Returns:
        A batch for q, k and v with their first two axes flattened.
    """
    table = torch.empty((size, 0), dtype=torch.int32, device="cpu")
    return _batch((q_len,) * size, (kv_len,) * size, table, _on(device, table), None)


class EmptyRowFilter:
    """Takes the queries that see no key out of a step, for a kernel whose result for them is undefined.

    Give the kernel `batch` and `queries(q)`, and pass its result through `restored`. Where every query sees a key,
    it costs nothing. The kernel's capability must have `needs_host_lengths`.

    Args:
        spec: The kernel's.
        batch: The step.

    Attributes:
        batch: A step in which every query sees a key.
    """

    def __init__(self, spec: Spec, batch: Batch) -> None:
        self._spec = spec
        self.batch, self._moves = self._arrange(batch)

    def update(self, batch: Batch) -> None:
        """Follow a graph plan's update. Every tensor on the device keeps its address.

        Args:
            batch: The next step of a fixed batch.
        """
        fresh, moves = self._arrange(batch)
        held = (*vars(self.batch.device).values(), *self._moves)
        for old, new in zip(held, (*vars(fresh.device).values(), *moves), strict=True):
            old.copy_(new)
        self.batch = dataclasses.replace(fresh, device=self.batch.device)

    def queries(self, q: Tensor) -> Tensor:
        """Select the rows that the kernel is to attend for.

        Args:
            q: (T, H, D) queries of the whole step.

        Returns:
            Those of `batch`.
        """
        return q.index_select(0, self._moves[1]) if len(self._moves) > 1 else q

    def restored(self, out: Tensor, lse: Tensor | None, sinks: Tensor | None = None) -> Result:
        """Put the kernel's result back in the step's order.

        Args:
            out: The kernel's output for `queries(q)`. It may be overwritten.
            lse: Its LSE, if any.
            sinks: (H,) sink logits, if the kernel has applied them.

        Returns:
            `(out, lse)` for all T rows. Those without keys get 0, and an LSE of -inf or of their sink.
        """
        if not self._moves:
            return out, lse
        empty = self._moves[0][:, None]
        if len(self._moves) > 1:
            out, lse = out.index_select(0, self._moves[2]), None if lse is None else lse.index_select(0, self._moves[2])
        if lse is not None:
            lse = torch.where(empty, -torch.inf if sinks is None else sinks.float(), lse)
        return out.masked_fill_(empty[..., None], 0), lse

    def _arrange(self, batch: Batch) -> tuple[Batch, tuple[Tensor, ...]]:
        """The moves: which rows are empty; and, unless all stay in place, which go and where each returns from."""
        pattern, device = self._spec.pattern, batch.device.kv_lens.device
        lengths = list(zip(batch.q_lens, batch.kv_lens, strict=True))
        kept = [rows - pattern.rows_without_keys(rows, keys) for rows, keys in lengths]
        if not batch.fixed and all(kept) and tuple(kept) == batch.q_lens:
            return batch, ()

        empty = [at < rows - count for (rows, _), count in zip(lengths, kept, strict=True) for at in range(rows)]
        if self._spec.form == "decode" or batch.fixed:
            requests = list(range(len(lengths)))
        else:
            # Packed keys cannot be skipped, so there a request without queries stays.
            requests = [at for at, (_, keys) in enumerate(lengths) if kept[at] or (keys and not self._spec.paged)]
        if self._spec.form == "decode" or not any(kept):
            # These rows attend to a key that means nothing, and are overwritten afterwards.
            requests = requests or [0]
            kept = [int(self._spec.form == "decode" or at == requests[0]) for at in range(len(lengths))]
        kv_lens = [max(batch.kv_lens[at], int(self._spec.paged or kept[at] > 0)) for at in requests]
        arranged = _subset(batch, requests, [kept[at] for at in requests], kv_lens)
        if self._spec.form == "decode":
            return arranged, (_on(device, torch.tensor(empty, dtype=torch.bool, device="cpu")),)

        total = batch.max_q_len if batch.fixed else len(empty)
        hidden = torch.tensor(empty + [True] * (total - len(empty)), dtype=torch.bool, device="cpu")
        going = hidden.int().argsort(stable=True)[: total if batch.fixed else sum(arranged.q_lens)]
        returning = ((~hidden).cumsum(0) - 1).clamp(min=0)
        return arranged, tuple(_on(device, each) for each in (hidden, going, returning))


#: Its name in the first release.
Sighted = EmptyRowFilter


def _subset(batch: Batch, requests: list[int], q_lens: Sequence[int], kv_lens: Sequence[int]) -> Batch:
    """Some of the requests, with other lengths."""
    host_table, table = batch.host.page_table, batch.device.page_table
    if len(requests) < batch.size:
        host_table = host_table if host_table is ON_DEVICE else host_table[requests]
        table = table[_on(table.device, torch.tensor(requests, device="cpu"))]
    options = {each.name: getattr(batch, each.name) for each in PLAN_OPTIONS}
    subsets: dict[str, Any] = {name: tuple(rows[at] for at in requests) for name, rows in options.items() if rows}
    subsets |= request_tables(subsets, table.device)
    return dataclasses.replace(_batch(q_lens, kv_lens, host_table, table, batch), **subsets)


def _batch(
    q_lens: Sequence[int], kv_lens: Sequence[int], host_table: Tensor, table: Tensor, like: Batch | None
) -> Batch:
    lists = {
        "cu_seqlens_q": [0, *itertools.accumulate(q_lens)],
        "cu_seqlens_k": [0, *itertools.accumulate(kv_lens)],
        "kv_lens": kv_lens,
    }
    host = {name: torch.tensor(values, dtype=torch.int32, device="cpu") for name, values in lists.items()}
    bounds = like if like is not None and like.fixed else None
    return Batch(
        q_lens=tuple(q_lens),
        kv_lens=tuple(kv_lens),
        max_q_len=bounds.max_q_len if bounds else max(q_lens),
        max_kv_len=bounds.max_kv_len if bounds else max(kv_lens),
        page_size=like.page_size if like else None,
        host=Indices(**host, page_table=host_table),
        device=Indices(**{name: _on(table.device, values) for name, values in host.items()}, page_table=table),
        fixed=bounds is not None,
        metadata=like.metadata if like else {},
        device_plan=like is not None and like.device_plan,
    )


def _on(device: torch.device, values: Tensor) -> Tensor:
    return values.to(device, non_blocking=device.type == "cuda", copy=True)
