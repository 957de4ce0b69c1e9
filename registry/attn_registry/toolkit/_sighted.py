"""Hides the queries that see no key from kernels whose result for them is undefined."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._data.spec import Spec
from ._kernel import Batch, Indices, Result


def dense_batch(size: int, q_len: int, kv_len: int, device: torch.device) -> Batch:
    """A dense call as sequences, for a kernel that takes only packed ones."""
    return _batch((q_len,) * size, (kv_len,) * size, torch.empty((size, 0), device="cpu"), None, device)


class Sighted:
    """A step in which every query sees a key, and the way there and back. Where all did, it costs nothing.

    Give the kernel `batch` and `queries(q)`, and pass its result through `restored`.
    """

    def __init__(self, spec: Spec, batch: Batch) -> None:
        self._spec = spec
        self.batch, self._moves = self._arrange(batch)

    def update(self, batch: Batch) -> None:
        """For a fixed batch. Every tensor on the device keeps its address."""
        fresh, moves = self._arrange(batch)
        held = (*vars(self.batch.device).values(), *self._moves)
        for old, new in zip(held, (*vars(fresh.device).values(), *moves), strict=True):
            old.copy_(new)
        self.batch = dataclasses.replace(fresh, device=self.batch.device)

    def queries(self, q: Tensor) -> Tensor:
        return q.index_select(0, self._moves[1]) if len(self._moves) > 1 else q

    def restored(self, out: Tensor, lse: Tensor | None, sinks: Tensor | None = None) -> Result:
        """The rows without keys get 0, and an LSE of -inf or of their sink."""
        if not self._moves:
            return out, lse
        blind = self._moves[0][:, None]
        if len(self._moves) > 1:
            out, lse = out.index_select(0, self._moves[2]), None if lse is None else lse.index_select(0, self._moves[2])
        if lse is not None:
            lse = torch.where(blind, -torch.inf if sinks is None else sinks.float(), lse)
        return out.masked_fill_(blind[..., None], 0), lse

    def _arrange(self, batch: Batch) -> tuple[Batch, tuple[Tensor, ...]]:
        """The moves: which rows are blind; and, unless all stay in place, which go and where each returns from."""
        right, device = self._spec.reach[1], batch.device.kv_lens.device
        lengths = list(zip(batch.q_lens, batch.kv_lens, strict=True))
        seeing = [0 if not keys else rows if right is None else min(rows, keys + right) for rows, keys in lengths]
        if not batch.fixed and all(seeing) and tuple(seeing) == batch.q_lens:
            return batch, ()

        blind = [at < rows - kept for (rows, _), kept in zip(lengths, seeing, strict=True) for at in range(rows)]
        if self._spec.form == "decode" or batch.fixed:
            requests = list(range(len(lengths)))
        else:
            # Packed keys cannot be skipped, so there a request without queries stays.
            requests = [at for at, (_, keys) in enumerate(lengths) if seeing[at] or (keys and not self._spec.paged)]
        if self._spec.form == "decode" or not any(seeing):
            # These rows attend to a key that means nothing, and are overwritten afterwards.
            requests = requests or [0]
            seeing = [int(self._spec.form == "decode" or at == requests[0]) for at in range(len(lengths))]
        kv_lens = [max(batch.kv_lens[at], int(self._spec.paged or seeing[at] > 0)) for at in requests]
        arranged = _batch([seeing[at] for at in requests], kv_lens, batch.host.page_table[requests], batch, device)
        if batch.delimiters:
            arranged = dataclasses.replace(arranged, delimiters=tuple(batch.delimiters[at] for at in requests))
        if self._spec.form == "decode":
            return arranged, (_on(device, torch.tensor(blind, dtype=torch.bool, device="cpu")),)

        total = batch.max_q_len if batch.fixed else len(blind)
        hidden = torch.tensor(blind + [True] * (total - len(blind)), dtype=torch.bool, device="cpu")
        going = hidden.int().argsort(stable=True)[: total if batch.fixed else sum(arranged.q_lens)]
        returning = ((~hidden).cumsum(0) - 1).clamp(min=0)
        return arranged, tuple(_on(device, each) for each in (hidden, going, returning))


def _batch(
    q_lens: Sequence[int], kv_lens: Sequence[int], table: Tensor, like: Batch | None, device: torch.device
) -> Batch:
    lists = {
        "cu_seqlens_q": [0, *itertools.accumulate(q_lens)],
        "cu_seqlens_k": [0, *itertools.accumulate(kv_lens)],
        "kv_lens": kv_lens,
    }
    host = {name: torch.tensor(values, dtype=torch.int32, device="cpu") for name, values in lists.items()}
    host["page_table"] = table.int()
    bounds = like if like is not None and like.fixed else None
    return Batch(
        q_lens=tuple(q_lens),
        kv_lens=tuple(kv_lens),
        max_q_len=bounds.max_q_len if bounds else max(q_lens),
        max_kv_len=bounds.max_kv_len if bounds else max(kv_lens),
        page_size=like.page_size if like else None,
        host=Indices(**host),
        device=Indices(**{name: _on(device, values) for name, values in host.items()}),
        fixed=bounds is not None,
        metadata=like.metadata if like else {},
    )


def _on(device: torch.device, values: Tensor) -> Tensor:
    return values.to(device, non_blocking=device.type == "cuda", copy=True)
