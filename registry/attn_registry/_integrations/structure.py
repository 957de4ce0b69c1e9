"""A mask that is known by its structure: causality, a window or chunks, padding, packing and images.

It is worked out once for a forward pass, and all layers share it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.locks import cached_property
from .._data.pattern import Window
from .spans import Spans, spans_of


class Part(NamedTuple):
    """One varlen call over the kept keys."""

    causal: bool
    #: Its queries, among the batch's as one run. None for all of them.
    rows: Tensor | None
    cu_seqlens_q: Sequence[int]


class Packing(NamedTuple):
    #: The (batch, key) indices of the keys that count. None for all of them.
    keys: tuple[Tensor, Tensor] | None
    cu_seqlens_k: Sequence[int]
    parts: Sequence[Part]


@dataclass(eq=False)
class Structure:
    """The last query sits at the last key, unless keys past `written` are a static cache's unwritten slots."""

    causal: bool
    window: Window | None
    q_len: int
    kv_len: int
    #: (batch, keys); False is padding.
    keep: Tensor | None = None
    #: (batch, tokens): which packed sequence each belongs to. Or the offsets of queries and of keys.
    sequences: Tensor | tuple[Tensor, Tensor] | None = None
    written: Tensor | int | None = None
    #: Under the causal rule, and without a window.
    chunk: int | None = None
    #: (batch,): the key at which each row's first chunk starts. None where each packed sequence starts its own.
    chunk_origins: Tensor | None = None
    #: (batch, tokens), with packed sequences: what distances and chunks are measured in.
    positions: Tensor | None = None
    #: (batch, keys), under the causal rule: tokens that have the same entry, of 0 or more, see each other.
    blocks: Tensor | None = None
    window_cuts_blocks: bool = False
    #: The varlen plans made for it so far.
    plans: dict[Any, Any] = field(default_factory=dict)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Its fields that may hold values on a device, in their order. Offsets are never among them."""
        assert not isinstance(self.sequences, tuple)
        written = torch.full((), self.written, device="cpu") if isinstance(self.written, int) else self.written
        return self.keep, self.sequences, written, self.chunk_origins, self.positions, self.blocks

    def is_plain(self) -> bool:
        """Whether `causal` says it all."""
        rules = self.window is None and self.chunk is None and self.blocks is None
        return rules and self.keep is None and self.sequences is None and self.written is None

    def to(self, device: torch.device | str) -> Structure:
        keep, sequences, written, origins, positions, blocks = [
            None if each is None else each.to(device) for each in self.tensors()
        ]
        rules = (self.causal, self.window, self.q_len, self.kv_len)
        return Structure(
            *rules, keep, sequences, written, self.chunk, origins, positions, blocks, self.window_cuts_blocks
        )

    def without_needless_packing(self) -> Structure:
        """Under a compiler, Transformers takes every batch for a packed one."""
        if not isinstance(self.sequences, Tensor):
            return self
        rules = (self.causal, self.window, self.q_len, self.kv_len)
        keep = None if self.keep is None or bool(self.keep.all()) else self.keep
        if bool(self.sequences.diff().any()) or not self._positions_count_tokens:
            return Structure(*rules, keep, self.sequences, chunk=self.chunk, positions=self.positions)
        origins = None if self.chunk is None else torch.zeros_like(self.sequences[:, 0])
        return Structure(*rules, keep, chunk=self.chunk, chunk_origins=origins)

    def mask(self, device: torch.device | str, batch: int = 1) -> Tensor:
        """(batch or 1, 1, queries, keys). Only offsets need `batch`."""
        end = self.kv_len if self.written is None else self.written
        key = torch.arange(self.kv_len, device=device)[None]
        query = torch.arange(self.q_len, device=device)[None] + (end - self.q_len)
        of_query = of_key = self.sequences
        if isinstance(self.sequences, tuple):
            of_query, positions = documents(self.sequences[0], batch, self.q_len)
            of_key, _ = documents(self.sequences[1], batch, self.kv_len)
            query, key = (query, key) if self.chunk is None else (positions, positions)
        elif self.positions is not None:
            query = key = self.positions
        elif self.chunk_origins is not None:
            query, key = query - self.chunk_origins[:, None], key - self.chunk_origins[:, None]
        query, key = query[:, :, None], key[:, None]

        left, right = self.window or (None, None)
        seen = (
            key <= query if self.causal else torch.ones(self.q_len, self.kv_len, dtype=torch.bool, device=device)[None]
        )
        if left is not None:
            seen = seen & (key >= query - left)
        if right is not None:
            seen = seen & (key <= query + right)
        if self.blocks is not None:
            own = self.blocks[:, query[0, :, 0], None]
            together = (own == self.blocks[:, None]) & (own >= 0)
            seen = seen | (
                together & (key >= query - left) if self.window_cuts_blocks and left is not None else together
            )
        if self.chunk is not None:
            seen = seen & (key // self.chunk == query // self.chunk)
        if isinstance(of_query, Tensor) and isinstance(of_key, Tensor):
            seen = seen & (of_query[:, :, None] == of_key[:, None])
        return (seen if self.keep is None else seen & self.keep[:, None])[:, None]

    @cached_property
    def _positions_count_tokens(self) -> bool:
        """Whether each packed sequence is one run, counted as varlen does: by token, with chunks from its start."""
        assert isinstance(self.sequences, Tensor)
        steps = self.sequences.diff(prepend=self.sequences[:, :1] - 1)
        regular = steps >= 0
        if self.positions is not None:
            at_start = self.positions % (self.chunk or 1) == 0
            regular &= torch.where(steps == 0, self.positions.diff(prepend=self.positions[:, :1]) == 1, at_start)
        return bool(regular.all())

    @cached_property
    def keys(self) -> slice:
        """Those that any query reaches."""
        first = self._end - self.q_len
        if self._chunk_starts:
            return slice(max(0, min(first, *self._chunk_starts)), self._end)
        left = self.window[0] if self.window and self.sequences is None else None
        starts = [row[0][0] for row in self.spans or () if row]
        return slice(0 if left is None else max(0, min([first - left, *starts])), self._end)

    @cached_property
    def spans(self) -> Spans | None:
        """Those of `blocks` that hold a query. It is empty without any, and None where only a mask can say it."""
        if self.blocks is None:
            return ()
        longest = self.window[0] if self.window and self.window_cuts_blocks else None
        return spans_of(self.blocks, range(self._end - self.q_len, self._end), None if longest is None else longest + 1)

    @cached_property
    def _end(self) -> int:
        return self.kv_len if self.written is None else min(self.kv_len, int(self.written))

    @cached_property
    def _chunk_starts(self) -> list[int]:
        """For each row, the key at which the chunk of its first real query starts."""
        if self.chunk is None or self.chunk_origins is None:
            return []
        first = self._end - self.q_len
        return [origin + max(0, first - origin) // self.chunk * self.chunk for origin in self.chunk_origins.tolist()]

    @cached_property
    def cutting_chunk(self) -> int | None:
        """The chunk size, if any row's queries lie in more than one chunk."""
        return self.chunk if self.chunk and self._end - min(self._chunk_starts, default=0) > self.chunk else None

    @property
    def needs_varlen(self) -> bool:
        """A dense call cannot say it: sequences are packed, or rows' chunks do not start at the first of `keys`."""
        if self.sequences is not None:
            return True
        return self.cutting_chunk is not None and any(start != self.keys.start for start in self._chunk_starts)

    @cached_property
    def cutting_window(self) -> Window | None:
        """The window, if it hides any of `keys` from any query."""
        if self.window is None:
            return None
        left, right = self.window
        cuts_left = left is not None and self.keys.stop - self.keys.start - 1 > left
        return self.window if cuts_left or (not self.causal and right is not None and self.q_len - 1 > right) else None

    @cached_property
    def options(self) -> dict[str, Any]:
        """What a spec can say of it, for a call over `keys`."""
        return {"causal": self.causal, "window": self.cutting_window, "chunk": self.cutting_chunk}

    @cached_property
    def key_mask(self) -> Tensor | None:
        """(batch, 1, 1, keys), or None without padding."""
        keep = None if self.keep is None else self.keep[:, self.keys]
        if self.chunk_origins is not None and max(self._chunk_starts) > self.keys.start:
            device = self.chunk_origins.device
            keys = torch.arange(self.keys.start, self.keys.stop, device=device)
            in_reach = keys >= torch.tensor(self._chunk_starts, device=device)[:, None]
            keep = in_reach if keep is None else keep & in_reach
        return None if keep is None or bool(keep.all()) else keep[:, None, None]

    @cached_property
    def packing(self) -> Packing | None:
        """None where only a mask can say it: under the causal rule, for padding among the queries or in a window."""
        if isinstance(self.sequences, tuple):
            cu_seqlens_q, cu_seqlens_k = (each.tolist() for each in self.sequences)
            return Packing(None, cu_seqlens_k, [Part(self.causal, None, cu_seqlens_q)])
        if self.sequences is not None:
            if self.keep is not None or not self._positions_count_tokens:
                return None
            starts = self.sequences.diff(prepend=self.sequences[:, :1] - 1).flatten().nonzero().flatten().tolist()
            offsets = [*starts, self.sequences.numel()]
            return Packing(None, offsets, [Part(self.causal, None, offsets)])
        if self.key_mask is None:
            return None
        device, keep = self.key_mask.device, self.key_mask[:, 0, 0].cpu()
        batch, key = (each.to(device) for each in keep.nonzero(as_tuple=True))
        parts = self._parts(keep, device)
        return None if parts is None else Packing((batch, key), _offsets(keep), parts)

    def _parts(self, keep: Tensor, device: torch.device) -> list[Part] | None:
        by_distance = self.cutting_window is not None or self.cutting_chunk is not None
        if not by_distance and (not self.causal or self.q_len == 1):
            return [Part(False, None, range(0, len(keep) * self.q_len + 1, self.q_len))]
        # Distances must survive the packing, and each real query must be its own key.
        one_run = bool(
            (keep.int().diff(prepend=torch.zeros_like(keep[:, :1], dtype=torch.int)) == 1).sum(1).le(1).all()
        )
        if (by_distance and not one_run) or self.q_len > keep.shape[1]:
            return None
        # A packed row's chunks start at its first key.
        firsts = (keep.int().argmax(1) + self.keys.start).tolist()
        if self.cutting_chunk and any(map(operator.ne, firsts, self._chunk_starts)):
            return None
        real, before = keep[:, -self.q_len :], keep.cumsum(1)[:, -self.q_len :]
        trailing = ~real & (before == before[:, -1:]) & (before > 0)
        if (~real & ~trailing & (before > 0)).any() or (
            self.cutting_window and not self.causal and self.q_len < keep.shape[1]
        ):
            return None
        parts = [Part(self.causal, real.flatten().nonzero().flatten().to(device), _offsets(real))]
        if not by_distance and trailing.any():
            # Padding on the right sees every real key, and models such as CLIP use what it gives.
            parts.append(Part(False, trailing.flatten().nonzero().flatten().to(device), _offsets(trailing)))
        return parts


def documents(cu_seqlens: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Each token's packed sequence, and its position in that. Both are (batch, length)."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, length)
    sequences = torch.searchsorted(cu_seqlens, tokens, right=True)
    return sequences, tokens - cu_seqlens[sequences - 1]


def _offsets(marked: Tensor) -> list[int]:
    return [0, *accumulate(marked.sum(1).tolist())]
