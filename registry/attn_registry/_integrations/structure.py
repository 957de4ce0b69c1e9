"""A mask that is known by its structure: causality, a window or chunks, padding and packing.

It is worked out once for a forward pass, and all layers share it.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.pattern import Window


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
    #: The varlen plans made for it so far.
    plans: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def keys(self) -> slice:
        """Those that any query reaches."""
        first = self._end - self.q_len
        if self._chunk_starts:
            return slice(max(0, min(first, *self._chunk_starts)), self._end)
        left = self.window[0] if self.window and self.sequences is None else None
        return slice(0 if left is None else max(0, first - left), self._end)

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


def _offsets(marked: Tensor) -> list[int]:
    return [0, *accumulate(marked.sum(1).tolist())]
