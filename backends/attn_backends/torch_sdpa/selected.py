"""A few keys out of many: each query gathers its own, and is a dense problem by itself."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from attn_registry.toolkit import Batch, Call, Result, with_sinks

from .dense import attend, joined
from .gather import blocks_at_once, checked_pages, gather_caches
from .irregular import Visibility, as_mask, in_tiles, recomputed, under_mask
from .problem import Rules

# Up to this many keys for each selected one, queries that share their reads under a mask are the faster.
_MASKED_UP_TO = 8


def is_sparse(indices: Tensor, visibility: Visibility) -> bool:
    return visibility.kv_len > indices.shape[-1] * min(visibility.q_len, _MASKED_UP_TO)


def attend_dense(call: Call, visibility: Visibility, rules: Rules) -> Result:
    """k and v are read as caches, with one page for each sequence."""

    def tile(sequence: int, rows: slice) -> Result:
        assert call.key_indices is not None
        keys, visible, distance = _compared(call.key_indices[sequence, rows], visibility, rows)
        given = None
        if call.mask is not None:
            whole = call.mask.expand(len(call.q), -1, visibility.q_len, visibility.kv_len)[sequence, :, rows]
            given = whole.gather(2, keys.expand(len(whole), -1, -1)).transpose(0, 1)[:, :, None]
        slots = sequence * visibility.kv_len + keys
        return _attend_slots(call, call.q[sequence, rows], slots, visible, distance, given, rules)

    height = blocks_at_once(call, call.key_indices.shape[-1] if call.key_indices is not None else 1)
    tiles = [
        (sequence, rows) for sequence in range(len(call.q)) for rows in in_tiles(slice(0, visibility.q_len), height)
    ]
    out, lse = joined([recomputed(partial(tile, *each), call) for each in tiles], 0, rules.want_lse)
    return out.view(*call.q.shape[:3], -1), None if lse is None else lse.view(call.q.shape[:3])


def attend_request(call: Call, batch: Batch, request: int, own: slice, visibility: Visibility, rules: Rules) -> Result:
    """`own` is the request's rows of q."""
    assert call.key_indices is not None
    parts = []
    for rows in in_tiles(slice(0, visibility.q_len)):
        keys, visible, distance = _compared(call.key_indices[own][rows], visibility, rows)
        slots = _slots(call, batch.device.page_table[request][keys // call.k.shape[1]], keys, visible)
        parts.append(_attend_slots(call, call.q[own][rows], slots, visible, distance, None, rules))
    return joined(parts, 0, rules.want_lse)


def attend_single_queries(call: Call, batch: Batch, requests: Tensor, rows: Tensor, rules: Rules) -> Result:
    """Requests with one query each, at these rows of q. No length is read on the host."""
    assert call.key_indices is not None
    keys, last = call.key_indices[rows].long(), batch.device.kv_lens[requests, None].long() - 1
    visible = (keys >= rules.pattern.first_key(last)) & (keys <= last)
    keys = _padding_repeats_a_key(keys, visible)
    table = batch.device.page_table
    pages = table[requests[:, None], (keys // call.k.shape[1]).clamp_(max=table.shape[1] - 1)]
    return _attend_slots(call, call.q[rows], _slots(call, pages, keys, visible), visible, last - keys, None, rules)


def _compared(indices: Tensor, visibility: Visibility, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    keys = indices.long().clamp(0, visibility.kv_len - 1)
    visible, distance = visibility.compare(rows, keys)
    visible &= keys == indices
    return _padding_repeats_a_key(keys, visible), visible, distance


def _padding_repeats_a_key(keys: Tensor, visible: Tensor) -> Tensor:
    """A hidden NaN would still spoil the sum, so only keys that the query sees are read, or else key 0."""
    some, first = visible.max(-1, keepdim=True)
    return keys.where(visible, keys.gather(-1, first)) * some


def _slots(call: Call, pages: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    size = call.k.shape[1]
    return checked_pages(pages.long() * visible.any(-1, keepdim=True), call.k) * size + keys % size


def _attend_slots(
    call: Call, q: Tensor, slots: Tensor, visible: Tensor, distance: Tensor, given: Tensor | None, rules: Rules
) -> Result:
    """q is (queries, heads, size), and the next three (queries, n)."""
    rules = under_mask(rules, call)._replace(want_lse=rules.want_lse or call.sinks is not None)

    def blocks(at_once: int) -> Iterator[Result]:
        for rows, (k, v) in zip(in_tiles(slice(0, len(q)), at_once), gather_caches(call, slots, at_once), strict=True):
            own = None if given is None else given[rows]
            mask = as_mask(visible[rows, None, None], distance[rows, None, None], own, call)
            yield attend(q[rows, None], k.transpose(1, 2), v.transpose(1, 2), rules, mask)

    out, lse = joined(list(blocks(blocks_at_once(call, slots.shape[1]))), 0, rules.want_lse)
    empty = ~visible.any(-1, keepdim=True)
    out, lse = (
        out[:, 0].masked_fill(empty[..., None], 0),
        None if lse is None else lse[:, 0].masked_fill(empty, -torch.inf),
    )
    return (out, lse) if call.sinks is None or lse is None else with_sinks(out, lse, call.sinks)
