"""Chunked attention as problems without chunks. Each chunk is one, and the whole chunks together are a batch."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from attn_registry import Pattern

# torch's GPU kernels put the batch on a grid axis of at most 65,535.
_LARGEST_BATCH = 1 << 15


class Piece(NamedTuple):
    """Neighbouring chunks of equal length, with chunks folded into the batch axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None


def split_chunks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern) -> Iterator[Piece]:
    """In the order of their queries, each of which must see a key. A chunk's last query sits at its last key."""
    assert pattern.chunk is not None
    size, kv_len, shift = pattern.chunk, k.shape[1], k.shape[1] - q.shape[1]
    first = shift
    while first < kv_len:
        start = pattern.first_key(first)
        whole = (kv_len - first) // size if first >= 0 and (first + pattern.offset) % size == 0 else 0
        count = max(1, min(whole, _LARGEST_BATCH // len(q)))
        end = min(kv_len, first - (first + pattern.offset) % size + count * size)
        rows, keys = slice(first - shift, end - shift), slice(start, end)
        own = [each.reshape(len(q) * count, -1, *each.shape[2:]) for each in (q[:, rows], k[:, keys], v[:, keys])]
        yield Piece(own[0], own[1], own[2], None if mask is None else _diagonal_blocks(mask, rows, keys, len(q), count))
        first = end


def _diagonal_blocks(mask: Tensor, rows: slice, keys: slice, batch: int, count: int) -> Tensor:
    by_row, by_key = (size > 1 for size in mask.shape[2:])
    mask = mask[:, :, rows if by_row else slice(None), keys if by_key else slice(None)]
    if count == 1:
        return mask
    blocks = mask.unflatten(3, (count if by_key else 1, -1)).unflatten(2, (count if by_row else 1, -1))
    diagonal: Tensor = blocks.expand(batch, -1, count, -1, count, -1).diagonal(dim1=2, dim2=4)
    return diagonal.movedim(-1, 1).flatten(0, 1)
