"""How many programs share each sequence's keys.

A batch's work is its tiles times their keys. A share is that work over the programs that would fill the card, and
a sequence is split into as many whole shares as it holds. So no program gets two shares, however skewed the
batch is, and there are never more partial results than those programs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attn_registry import Spec
from attn_registry.toolkit import Batch

from .tiles import Tile, padded

# The merge walks through a tile's splits in series.
MOST_SPLITS = 256


class Work(NamedTuple):
    """For one lane: bounds on its tasks, on the tiles that are split, and on their partial results."""

    tasks: int
    split_tiles: int
    parts: int
    #: `Schedule.shares` for a ragged batch, or else the tiles and the splits of each.
    shares: Tensor | None = None
    tiles: int = 1
    splits: int = 1


class Sharing(NamedTuple):
    spec: Spec
    rows: int
    #: The programs that fill the card.
    programs: int
    #: With fewer keys, a program would spend longer on its partial result than on them.
    least_keys: int

    @classmethod
    def of(cls, spec: Spec, tile: Tile, processors: int) -> "Sharing":
        # Four small tiles share a processor, and with two rounds of them an uneven last one costs little.
        results = tile.rows * padded(spec.head_size_v)
        each = 8 if results <= 4096 and tile.rows <= 32 else 2 if results <= 8192 else 1
        return cls(spec, tile.rows, each * processors, max(128, 4 * tile.rows))

    def most_keys(self, kv_len: int) -> int:
        """That one query sees. A span may reach back past the window."""
        pattern = self.spec.pattern
        return (pattern._replace(left=None) if "spans" in self.spec.needs else pattern).most_keys(kv_len)

    def even(self, lanes: int, tiles: int, keys: int) -> Work:
        """Where all tiles have about as many keys."""
        splits = max(1, min(self.programs // (lanes * tiles), keys // self.least_keys, MOST_SPLITS))
        split_tiles = tiles if splits > 1 else 0
        return Work(tiles * splits, split_tiles, split_tiles * splits, None, tiles, splits)

    def table(self, batch: Batch, on_host: bool) -> Tensor:
        """`Schedule.shares`. On the device nothing is read back, and any values there give a table within `bounds`."""
        indices = batch.host if on_host else batch.device
        # The arithmetic suits NumPy too, which takes a fifth of torch's time on arrays so small.
        offsets, kv_lens = (
            each.numpy().astype(np.int64) if on_host else each.long()
            for each in (indices.cu_seqlens_q, indices.kv_lens)
        )
        q_lens, keys = (
            (offsets[1:] - offsets[:-1]).clip(0, batch.max_q_len),
            kv_lens.clip(0, self.most_keys(batch.max_kv_len)),
        )
        tiles = (q_lens * self.spec.group_size + (self.rows - 1)) // self.rows
        share = (((keys * tiles).sum() + (self._lane_programs - 1)) // self._lane_programs).clip(self.least_keys)
        splits = (keys // share).clip(1, MOST_SPLITS)
        split_tiles = tiles * (splits > 1)
        table: Any = (
            np.zeros((batch.size + 1, 4), np.int64)
            if on_host
            else indices.kv_lens.new_zeros((batch.size + 1, 4), dtype=torch.int64)
        )
        for column, counts in enumerate((tiles * splits, split_tiles, split_tiles * splits)):
            table[1:, column] = counts.cumsum(0)
        table[:-1, 3] = splits
        return torch.from_numpy(table) if on_host else table

    def bounds(self, batch: Batch, tokens: int, table: Tensor) -> Work:
        """Where only the device knows the lengths."""
        tiles = tokens * self.spec.group_size // self.rows + batch.size
        may_split = self.most_keys(batch.max_kv_len) >= 2 * self.least_keys and self._lane_programs > 1
        parts = min(self._lane_programs, tiles * MOST_SPLITS) if may_split else 0
        return Work(tiles + parts, min(tiles, parts // 2), parts, table)

    @property
    def _lane_programs(self) -> int:
        return max(1, self.programs // self.spec.num_kv_heads)


class Shares:
    """One step's tables. There is one for each tile that a call has used, which is nearly always the planned one."""

    def __init__(self) -> None:
        self._tables: dict[Sharing, tuple[Tensor, Work | None]] = {}

    def add(self, sharing: Sharing, batch: Batch) -> None:
        if batch.has_host_lengths and not batch.fixed:
            table = sharing.table(batch, on_host=True)
            tasks, split_tiles, parts, _ = table[-1].tolist()
            table = table.to(batch.device.kv_lens.device, non_blocking=True)
            self._tables[sharing] = table, Work(tasks, split_tiles, parts, table)
        else:
            # `update` writes to it, perhaps outside inference mode.
            with torch.inference_mode(False):
                self._tables[sharing] = sharing.table(batch, on_host=False), None

    def work(self, sharing: Sharing, batch: Batch, tokens: int) -> Work:
        if sharing not in self._tables:
            self.add(sharing, batch)
        table, exact = self._tables[sharing]
        return exact or sharing.bounds(batch, tokens, table)

    def update(self, batch: Batch) -> None:
        for sharing, (table, _) in self._tables.items():
            table.copy_(sharing.table(batch, batch.has_host_lengths), non_blocking=True)
