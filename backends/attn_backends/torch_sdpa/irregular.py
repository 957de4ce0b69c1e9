"""Spans, trees and selected keys: a run of queries at a time, with a mask for just the keys in that run's reach."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_registry import Pattern
from attn_registry.toolkit import Call, Result, tree_visibility

from .dense import attend, joined
from .problem import Rules

_ROWS = 256


class Visibility(NamedTuple):
    """What the queries of one request see. Its pattern has the request's spans."""

    pattern: Pattern
    q_len: int
    kv_len: int
    tree: Tensor | None = None

    def positions(self, rows: slice) -> tuple[int, int]:
        """The lowest and the highest that these queries can have."""
        shift = self.kv_len - self.q_len
        return shift + rows.start * (self.tree is None), shift + rows.stop - 1

    def reach(self, rows: slice) -> slice:
        lowest, highest = self.positions(rows)
        first = self.pattern.first_key(lowest)
        return slice(first, max(first, self.pattern.end_key(highest, self.kv_len)))

    def sees_whole_reach(self, rows: slice) -> bool:
        lowest, highest = self.positions(rows)
        common = slice(self.pattern.first_key(highest), self.pattern.end_key(lowest, self.kv_len))
        return self.tree is None and common == self.reach(rows)

    def compare(self, rows: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each query sees each of its (..., n) keys, and their distance."""
        if self.tree is not None:
            return tree_visibility(self.pattern._replace(spans=()), self.tree, self.kv_len, keys, rows)
        lowest, highest = self.positions(rows)
        own = self.pattern._replace(spans=tuple((a, b) for a, b in self.pattern.spans if a <= highest and b > lowest))
        positions = torch.arange(lowest, highest + 1, device=keys.device)[:, None]
        return (keys >= own.first_key(positions)) & (keys < own.end_key(positions, self.kv_len)), positions - keys


def in_tiles(rows: slice, height: int = _ROWS) -> Iterator[slice]:
    return (slice(start, min(start + height, rows.stop)) for start in range(rows.start, rows.stop, height))


def recomputed(tile: Callable[[], Result], call: Call) -> Result:
    """Plain autograd would keep every tile's mask, or its gathered keys, until the backward pass."""
    result: Result = checkpoint(tile, use_reentrant=False) if call.needs_grad else tile()
    return result


def attend_irregular(call: Call, visibility: Visibility, rules: Rules) -> Result:
    """`call` is dense, and all of its batch has the one visibility."""
    parts = []
    for rows, plain in _runs(visibility, call.key_indices is not None):
        if plain or (call.key_indices is call.alibi_slopes is None and visibility.sees_whole_reach(rows)):
            keys = slice(0, visibility.reach(rows).stop) if plain else visibility.reach(rows)
            own = rules._replace(pattern=visibility.pattern._replace(spans=()) if plain else Pattern())
            inputs = call.q[:, rows], call.k[:, keys], call.v[:, keys]
            parts.append(attend(*inputs, own, _cut(call.mask, rows, keys), call.sinks, call.alibi_slopes))
        else:
            parts += [recomputed(partial(_tile, call, visibility, rules, tile), call) for tile in in_tiles(rows)]
    return joined(parts, 1, rules.want_lse)


def _runs(visibility: Visibility, selected: bool) -> Iterator[tuple[slice, bool]]:
    """The queries, cut at the edges of spans; and whether a run is plain causal attention over the keys so far."""
    pattern, q_len, kv_len, tree = visibility
    if selected or tree is not None:
        yield slice(0, q_len), False
        return
    shift = kv_len - q_len
    edges = sorted({0, q_len, *(max(0, edge - shift) for span in pattern.spans for edge in span)})
    starts = {max(0, start - shift) for start, end in pattern.spans if end > shift}
    for start, end in itertools.pairwise(edges):
        yield slice(start, end), pattern.right == 0 and start not in starts


def _tile(call: Call, visibility: Visibility, rules: Rules, rows: slice) -> Result:
    keys = visibility.reach(rows)
    visible, distance = visibility.compare(rows, torch.arange(keys.start, keys.stop, device=call.q.device))
    visible = visible[None]
    if call.key_indices is not None:
        visible = visible & _among(call.key_indices[:, rows].long() - keys.start, keys.stop - keys.start)
    mask = as_mask(visible[:, None], distance, _cut(call.mask, rows, keys), call)
    return attend(call.q[:, rows], call.k[:, keys], call.v[:, keys], under_mask(rules, call), mask, call.sinks)


def _among(indices: Tensor, count: int) -> Tensor:
    """From (..., n) indices to (..., count) flags. The padding goes to a column of its own."""
    flags = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return flags.scatter_(-1, indices.where((indices >= 0) & (indices < count), count), True)[..., :count]


def _cut(mask: Tensor | None, rows: slice, keys: slice) -> Tensor | None:
    if mask is None:
        return None
    return mask[:, :, rows if mask.shape[2] > 1 else slice(None), keys if mask.shape[3] > 1 else slice(None)]


def as_mask(visible: Tensor, distance: Tensor, given: Tensor | None, call: Call) -> Tensor:
    """(batch, heads, queries, keys), with the caller's mask and ALiBi in it. The axes of 1 stay if they can."""
    if given is not None and given.dtype == torch.bool:
        visible, given = visible & given, None
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.to(torch.promote_types(call.q.dtype, torch.float32))
        alibi = -slopes[:, None, None] * distance.abs()
        given = alibi if given is None else alibi + given
    return visible if given is None else given.where(visible, -torch.inf)


def under_mask(rules: Rules, call: Call) -> Rules:
    return rules._replace(pattern=Pattern(), ragged=True, wide_bias=call.alibi_slopes is not None)
