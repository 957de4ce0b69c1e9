"""Which keys each query sees. Causality, windows and packing all come down to one span for each query."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_registry import Pattern

BLOCK = 128


class Layout(NamedTuple):
    """Only tensors, so that no change of lengths or window compiles anything."""

    #: For each query: its first and last visible key, and its own position among the keys.
    first: Tensor
    last: Tensor
    position: Tensor
    #: For each block of queries: how many blocks of keys it sees in part and in whole, and which.
    #: Then the same for each block of keys, for the backward pass. The order is that of BlockMask's arguments.
    tables: tuple[Tensor, ...]


def lay_out(q_lens: Sequence[int], kv_lens: Sequence[int], pattern: Pattern, device: torch.device) -> Layout:
    """On the CPU, from the lengths alone. torch's create_block_mask would evaluate every query and key."""
    queries, keys = torch.tensor(q_lens, device="cpu"), torch.tensor(kv_lens, device="cpu")
    ends = keys.cumsum(0)
    starts, lengths = (ends - keys).repeat_interleave(queries), keys.repeat_interleave(queries)
    position = torch.arange(len(starts), device="cpu") + (ends - queries.cumsum(0)).repeat_interleave(queries)
    first, last = (
        starts + pattern.first_key(position - starts),
        starts + pattern.end_key(position - starts, lengths) - 1,
    )

    # The last block is filled up with its last query, which changes neither extreme.
    rows = torch.arange(-(-len(first) // BLOCK) * BLOCK, device="cpu").clamp(max=len(first) - 1).view(-1, BLOCK)
    starts = torch.arange(0, int(ends[-1]), BLOCK, device="cpu")
    firsts, lasts = first[rows].aminmax(dim=1, keepdim=True), last[rows].aminmax(dim=1, keepdim=True)
    full = (firsts.max <= starts) & (starts + BLOCK - 1 <= lasts.min)
    partial = (firsts.min < starts + BLOCK) & (starts <= lasts.max) & ~full
    # The CPU kernel divides by zero for a block of queries with no block of keys, so each gets one to mask.
    partial[:, 0] |= ~(partial | full).any(1)
    if device.type == "cpu":
        # An axis of size 1 would get a graph of its own.
        partial, full = (pad(each, (0, int(len(starts) == 1), 0, int(len(rows) == 1))) for each in (partial, full))
    tables = tuple(table.to(device) for blocks in (partial, full, partial.T, full.T) for table in _listed(blocks))
    return Layout(_padded(first).to(device), _padded(last).to(device), _padded(position).to(device), tables)


def _padded(values: Tensor) -> Tensor:
    """To one of a few lengths. The CPU compiler generates broken code when a captured tensor's size varies."""
    length = 1 << 12
    while length < len(values):
        length *= 8
    return pad(values.int(), (0, length - len(values)))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().contiguous().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]
