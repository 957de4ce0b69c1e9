"""A page table on the host. Work and memory follow its entries, never the batch times its longest row."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._data.errors import AttentionError
from .._data.pattern import Pattern, Spans
from .._data.values import INT32_MAX
from .integers import integers, sent_to

Row: TypeAlias = NDArray[np.int64]

# From this many cells on, a table that is mostly empty is not written or copied whole.
_LARGE_TABLE = 1 << 18
_NO_PAGES: Row = np.empty(0, np.int64)


def read_rows(table: object, kv_lens: Sequence[int], page_size: int | None) -> tuple[Row, ...]:
    """A copy of each row, as far as its request can use it."""
    ragged = isinstance(table, list | tuple) and all(isinstance(row, list | tuple) for row in table)
    rows = table if ragged and isinstance(table, Sequence) else integers("page_table", table, 2)
    check_row_count(len(rows), len(kv_lens))
    counts = [-(-length // (page_size or 1)) for length in kv_lens]
    if isinstance(rows, Tensor):
        values = rows[:, : max(counts, default=0)].cpu().numpy()
        return tuple(row[:count].astype(np.int64) for row, count in zip(values, counts, strict=True))
    try:
        return tuple(np.asarray(array("q", row[:count])) for row, count in zip(rows, counts, strict=True))
    except (TypeError, OverflowError) as error:
        raise AttentionError(f"page_table must be 2-D, and hold whole numbers ({error}).") from None


def check_row_count(rows: int, requests: int) -> None:
    if rows != requests:
        raise AttentionError(f"page_table has {rows} rows, but kv_lens has {requests} requests.")


def too_few_columns(request: int, kv_len: int, page_size: int, columns: int) -> AttentionError:
    return AttentionError(
        f"kv_lens[{request}] is {kv_len}, which takes {-(-kv_len // page_size)} pages of {page_size}, "
        f"but page_table has only {columns} in that row."
    )


@dataclass(frozen=True)
class ReachedPages:
    """The entries that some query reads: not those past a request's end, or behind its window."""

    #: For each request: its first such column, and the page ids from there on.
    starts: Sequence[int]
    rows: Sequence[Row]
    #: All rows, end to end.
    ids: Row
    highest: int

    @classmethod
    def of(
        cls,
        table: Sequence[Row],
        q_lens: Sequence[int],
        kv_lens: Sequence[int],
        pattern: Pattern,
        spans: Sequence[Spans] | None,
        page_size: int,
    ) -> ReachedPages:
        starts, rows = [], []
        for request, (row, q_len, kv_len) in enumerate(zip(table, q_lens, kv_lens, strict=True)):
            end = -(-kv_len // page_size) if q_len else 0
            if end > len(row):
                raise too_few_columns(request, kv_len, page_size, len(row))
            own = pattern._replace(spans=spans[request]) if spans else pattern
            starts.append(own.first_key(kv_len - q_len) // page_size)
            rows.append(row[starts[-1] : end])
        ids = np.concatenate([_NO_PAGES, *rows])
        pages = cls(starts, rows, ids, int(ids.max(initial=-1)))
        if ids.min(initial=0) < 0 or pages.highest > INT32_MAX:
            request, entry = pages._first((ids < 0) | (ids > INT32_MAX))
            raise AttentionError(
                f"{entry}, but request {request} has {kv_lens[request]} tokens and reads that page. "
                "Put a page id there, or correct kv_lens."
            )
        return pages

    def check_ids(self, num_pages: int | None) -> None:
        if num_pages is not None and self.highest >= num_pages:
            raise AttentionError(f"{self._first(self.ids >= num_pages)[1]}, but the cache has only {num_pages} pages.")

    def tables(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The (requests, width) int32 table, with 0 in the other entries: on the host, and on the device."""
        cells = len(self.rows) * width
        sparse = cells >= max(_LARGE_TABLE, 4 * len(self.ids))
        # The system zeroes mapped memory only where it is touched.
        table = np.frombuffer(mmap.mmap(-1, 4 * cells), np.int32) if sparse else np.zeros(cells, np.int32)
        offsets = [request * width + start for request, start in enumerate(self.starts)]
        for offset, row in zip(offsets, self.rows, strict=True):
            table[offset : offset + len(row)] = row
        host = torch.from_numpy(table).view(len(self.rows), width)
        if device.type == "cpu" or not sparse:
            return host, sent_to(device, host)

        places = np.concatenate([np.arange(at, at + len(row)) for at, row in zip(offsets, self.rows, strict=True)])
        where, ids = sent_to(device, torch.from_numpy(np.stack([places, self.ids])))
        return host, ids.new_zeros(cells, dtype=torch.int32).index_copy_(0, where, ids.int()).view(host.shape)

    def _first(self, wrong: NDArray[np.bool_]) -> tuple[int, str]:
        """The request of the first wrong id, and that entry in words."""
        at, ends = int(wrong.argmax()), np.cumsum([len(row) for row in self.rows])
        request = int(np.searchsorted(ends, at, side="right"))
        column = self.starts[request] + at - int(ends[request]) + len(self.rows[request])
        return request, f"page_table[{request}, {column}] is {self.ids[at]}"
