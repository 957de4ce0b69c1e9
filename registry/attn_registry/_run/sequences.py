"""A step's lengths and pages: read once, checked on the host, and laid out for kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.spec import INT32_MAX, Spec
from .._data.text import listed
from ..toolkit import Indices

Ints: TypeAlias = Tensor | Sequence[int]
Table: TypeAlias = Tensor | Sequence[Sequence[int]]


_INDEX_DTYPES = (torch.int32, torch.int64)
_REQUIRED = {
    "dense": (),
    "varlen": ("cu_seqlens_q", "cu_seqlens_k"),
    "prefill": ("page_table", "kv_lens"),
    "decode": ("page_table", "kv_lens"),
}


@dataclass(frozen=True)
class Sequences:
    q_lens: tuple[int, ...] = ()
    kv_lens: tuple[int, ...] = ()
    #: Our own copy of the page table, on the CPU.
    table: Tensor | None = None
    delimiters: tuple[tuple[int, ...], ...] | None = None

    def padded(self, size: int, q_len: int) -> "Sequences":
        """With requests that have no keys added, up to `size`."""
        extra = size - len(self.kv_lens)
        table = None if self.table is None else torch.nn.functional.pad(self.table, (0, 0, 0, extra))
        return Sequences(self.q_lens + (q_len,) * extra, self.kv_lens + (0,) * extra, table)


def read_sequences(spec: Spec, delimiters: Table | None = None, **given: Any) -> Sequences:
    """Takes cu_seqlens_q, cu_seqlens_k, page_table and kv_lens, each of which may be None."""
    given = {name: value for name, value in given.items() if value is not None}
    required = _REQUIRED[spec.form]
    takes = (*required, "cu_seqlens_q") if spec.paged else required
    for name in sorted(given.keys() - takes):
        raise AttentionError(f"{name} has no meaning in the {spec.form} form, which takes {listed(takes, 'and')}.")
    if missing := [name for name in required if name not in given]:
        raise AttentionError(f"The {spec.form} form needs {listed(missing, 'and')}.")
    if delimiters is not None and "multi_item" not in spec.needs:
        raise AttentionError(
            "delimiters was passed, but the backend was chosen for a spec that does not need 'multi_item'. "
            "Build the layer with Spec(..., form='prefill', needs=['multi_item'])."
        )
    if spec.form == "dense":
        return Sequences()

    if spec.paged:
        keys, kv_lens, table = "kv_lens", _lengths(given["kv_lens"]), _table(given["page_table"])
        if len(table) != len(kv_lens):
            raise AttentionError(f"page_table has {len(table)} rows, but kv_lens has {len(kv_lens)} requests.")
    else:
        keys, kv_lens, table = "cu_seqlens_k", _steps("cu_seqlens_k", given["cu_seqlens_k"]), None
    q_lens = _steps("cu_seqlens_q", given["cu_seqlens_q"]) if "cu_seqlens_q" in given else (1,) * len(kv_lens)
    if len(q_lens) != len(kv_lens):
        raise AttentionError(
            f"cu_seqlens_q describes {len(q_lens)} sequences, but {keys} describes {len(kv_lens)}. "
            "Offsets have one entry more than there are sequences."
        )
    if spec.form == "decode" and any(length != 1 for length in q_lens):
        raise AttentionError("cu_seqlens_q must give each request one query in the decode form. Use 'prefill'.")
    for name, lengths in (("cu_seqlens_q", q_lens), (keys, kv_lens)):
        if sum(lengths) > INT32_MAX:
            raise AttentionError(f"{name} covers {sum(lengths):,} tokens; the limit is {INT32_MAX:,}. Split the batch.")
    return Sequences(q_lens, kv_lens, table, None if delimiters is None else _delimiters(delimiters, kv_lens))


def reached_pages(spec: Spec, sequences: Sequences, page_size: int | None, width: int | None = None) -> Tensor:
    """The page table with -1 wherever no query reaches: past a request's end, or behind its window.

    While the page size is open, this holds only what is reached whatever the size.
    """
    left = spec.reach[0]
    if sequences.table is None or (page_size is None and left is not None):
        return torch.empty((len(sequences.kv_lens), 0), dtype=torch.int64, device="cpu")
    if page_size is None:
        page_size = max([1, *sequences.kv_lens])
    spans = [
        (
            0 if left is None else max(0, keys - queries - left) // page_size,
            -(-keys // page_size) if queries else 0,
        )
        for queries, keys in zip(sequences.q_lens, sequences.kv_lens, strict=True)
    ]
    columns = sequences.table.shape[1]
    for row, (_, end) in enumerate(spans):
        if end > columns:
            raise AttentionError(
                f"kv_lens[{row}] is {sequences.kv_lens[row]}, which takes {end} pages of {page_size}, "
                f"but page_table has only {columns} columns."
            )
    if width is None:
        width = max([1, *(-(-keys // page_size) for keys in sequences.kv_lens)])
    table = torch.nn.functional.pad(sequences.table[:, :width], (0, max(0, width - columns)))
    first, last = torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1, 2, 1).unbind(1)
    column = torch.arange(width, device="cpu")
    reached = (column >= first) & (column < last)
    if (wrong := reached & ((table < 0) | (table > INT32_MAX))).any():
        row, at = wrong.nonzero()[0].tolist()
        raise AttentionError(
            f"page_table[{row}, {at}] is {int(table[row, at])}, but request {row} has "
            f"{sequences.kv_lens[row]} tokens and reads that page. Put a page id there, or correct kv_lens."
        )
    return table.masked_fill(~reached, -1)


def check_page_ids(pages: Tensor, num_pages: int | None) -> None:
    if num_pages is not None and (wrong := pages >= num_pages).any():
        row, at = wrong.nonzero()[0].tolist()
        raise AttentionError(
            f"page_table[{row}, {at}] is {int(pages[row, at])}, but the cache has only {num_pages} pages."
        )


class IndexBuffer:
    """A batch's index tensors in one allocation, so that one copy takes them to the device."""

    def __init__(self, sequences: Sequences, pages: Tensor) -> None:
        size = len(sequences.kv_lens)
        # Each part starts on a 16-byte boundary, as vendor kernels expect.
        self._stride = (size + 4) // 4 * 4
        self._shape = pages.shape
        rows = [
            [0, *itertools.accumulate(sequences.q_lens)],
            [0, *itertools.accumulate(sequences.kv_lens)],
            list(sequences.kv_lens),
        ]
        head = [value for row in rows for value in row + [0] * (self._stride - len(row))]
        self.values = torch.cat([torch.tensor(head, device="cpu"), pages.clamp(min=0).flatten()]).int()

    def views(self, values: Tensor) -> Indices:
        size, stride = self._shape[0], self._stride
        return Indices(
            cu_seqlens_q=values[: size + 1],
            cu_seqlens_k=values[stride : stride + size + 1],
            kv_lens=values[2 * stride : 2 * stride + size],
            page_table=values[3 * stride :].view(self._shape),
        )


def _integers(name: str, values: object, ndim: int) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise AttentionError(f"{name} must be a tensor or a list of whole numbers ({error}).") from None
    if tensor.ndim != ndim or (tensor.dtype not in _INDEX_DTYPES and tensor.numel()):
        raise AttentionError(
            f"{name} must be {ndim}-D, of int32 or int64, but has shape {tuple(tensor.shape)} and {tensor.dtype}."
        )
    if tensor.is_meta:
        raise AttentionError(f"{name} is on the meta device, and has no values to plan with. Pass a list.")
    return tensor


def _lengths(values: object) -> tuple[int, ...]:
    lengths = tuple(_integers("kv_lens", values, 1).tolist())
    if min(lengths, default=0) < 0:
        raise AttentionError(f"kv_lens[{lengths.index(min(lengths))}] is {min(lengths)}. An empty request has 0.")
    return lengths


def _steps(name: str, values: object) -> tuple[int, ...]:
    offsets = _integers(name, values, 1).tolist()
    example = "For lengths 3 and 2, pass [0, 3, 5]."
    if offsets[:1] != [0]:
        raise AttentionError(f"{name} must start with 0, but starts with {offsets[:1]}. {example}")
    lengths = tuple(end - start for start, end in itertools.pairwise(offsets))
    if min(lengths, default=0) < 0:
        at = lengths.index(min(lengths))
        raise AttentionError(f"{name} must never fall, but goes from {offsets[at]} to {offsets[at + 1]}. {example}")
    return lengths


def _delimiters(values: Table, kv_lens: Sequence[int]) -> tuple[tuple[int, ...], ...] | None:
    if not isinstance(values, Tensor | Sequence) or len(values) != len(kv_lens):
        raise AttentionError(f"delimiters must hold a list of positions for each of the {len(kv_lens)} requests.")
    rows = tuple(tuple(_integers(f"delimiters[{at}]", row, 1).tolist()) for at, row in enumerate(values))
    for at, (row, length) in enumerate(zip(rows, kv_lens, strict=True)):
        for before, after in itertools.pairwise((-1, *row, length)):
            if before >= after:
                raise AttentionError(
                    f"delimiters[{at}] must rise, from 0 to below its request's {length} tokens, "
                    f"but has {before if after == length else after}. For a request without items, pass []."
                )
    return rows if any(rows) else None


def _table(values: object) -> Tensor:
    if isinstance(values, list | tuple) and all(isinstance(row, list | tuple) for row in values):
        width = max(map(len, values), default=0)
        values = [[*row, *[-1] * (width - len(row))] for row in values] or torch.empty((0, 0), device="cpu")
    return _integers("page_table", values, 2).to("cpu", torch.int64, copy=True)
