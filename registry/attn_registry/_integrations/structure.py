"""A mask that is known by its structure: causality, a window, padding and packing.

It is worked out once for a forward pass, and all layers share it.
"""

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
    #: The varlen plans made for it so far.
    plans: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def keys(self) -> slice:
        """Those that any query reaches."""
        end = self.kv_len if self.written is None else min(self.kv_len, int(self.written))
        left = self.window[0] if self.window and self.sequences is None else None
        return slice(0 if left is None else max(0, end - self.q_len - left), end)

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
        return {"causal": self.causal, "window": self.cutting_window}

    @cached_property
    def key_mask(self) -> Tensor | None:
        """(batch, 1, 1, keys), or None without padding."""
        if self.keep is None or bool((keep := self.keep[:, self.keys]).all()):
            return None
        return keep[:, None, None]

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
        assert self.key_mask is not None, "a dense call needs no packing"
        device, keep = self.key_mask.device, self.key_mask[:, 0, 0].cpu()
        batch, key = (each.to(device) for each in keep.nonzero(as_tuple=True))
        parts = self._parts(keep, device)
        return None if parts is None else Packing((batch, key), _offsets(keep), parts)

    def _parts(self, keep: Tensor, device: torch.device) -> list[Part] | None:
        if self.cutting_window is None and (not self.causal or self.q_len == 1):
            return [Part(False, None, range(0, len(keep) * self.q_len + 1, self.q_len))]
        # Distances must survive the packing, and each real query must be its own key.
        one_run = bool(
            (keep.int().diff(prepend=torch.zeros_like(keep[:, :1], dtype=torch.int)) == 1).sum(1).le(1).all()
        )
        if (self.cutting_window is not None and not one_run) or self.q_len > keep.shape[1]:
            return None
        real, before = keep[:, -self.q_len :], keep.cumsum(1)[:, -self.q_len :]
        trailing = ~real & (before == before[:, -1:]) & (before > 0)
        if (~real & ~trailing & (before > 0)).any() or (
            self.cutting_window and not self.causal and self.q_len < keep.shape[1]
        ):
            return None
        parts = [Part(self.causal, real.flatten().nonzero().flatten().to(device), _offsets(real))]
        if self.cutting_window is None and trailing.any():
            # Padding on the right sees every real key, and models such as CLIP use what it gives.
            parts.append(Part(False, trailing.flatten().nonzero().flatten().to(device), _offsets(trailing)))
        return parts


def _offsets(marked: Tensor) -> list[int]:
    return [0, *accumulate(marked.sum(1).tolist())]
