"""From Transformers' block ids, which mark an image's tokens or a prefix, to spans."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

Spans: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]


def spans_of(blocks: Tensor, queries: range, longest: int | None) -> Spans | None:
    """For each row, the runs of one id that hold a query; or empty, if no row has any.

    None if such an id also lies elsewhere, or its run is too long or goes on past the last query.
    """
    found = []
    for row in blocks.cpu():
        ids, counts = (each.tolist() for each in torch.unique_consecutive(row, return_counts=True))
        own, end = [], 0
        for block, count in zip(ids, counts, strict=True):
            start, end = end, end + count
            if block < 0 or end <= queries.start or start >= queries.stop:
                continue
            if ids.count(block) > 1 or end > queries.stop or count > (longest or count):
                return None
            own += [(start, end)] * (count > 1)
        found.append(tuple(own))
    return tuple(found) if any(found) else ()


def among(spans: Spans, first: int, keep: Tensor | None = None) -> Spans:
    """The same spans, counted from the key `first`, and among the keys that a (batch, keys) mask keeps."""
    if keep is None:
        return tuple(tuple((start - first, end - first) for start, end in row) for row in spans)
    rows = zip(spans, pad(keep.cumsum(1), (1, 0)).tolist(), strict=True)
    moved = ([(before[start - first], before[end - first]) for start, end in row] for row, before in rows)
    return tuple(tuple((start, end) for start, end in row if start < end) for row in moved)
