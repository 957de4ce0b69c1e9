"""One dense attention problem, and the tiles that it is cut into. Every form ends up as these."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_registry import Pattern


class Rules(NamedTuple):
    scale: float
    pattern: Pattern
    softcap: float | None
    deterministic: bool
    dropout: float = 0.0
    want_lse: bool = False
    #: Lengths change from call to call, so a kernel that plans for each shape would be slow.
    ragged: bool = False
    #: The mask holds ALiBi, which 16 bits would be too coarse for.
    wide_bias: bool = False


class Inputs(NamedTuple):
    """q, k and v are (batch, heads, length, size), as torch's kernels take them."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    slopes: Tensor | None = None

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in self)


class Tile(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice
    queries: slice
    keys: slice
    #: Where the tile's first query sits among the tile's keys.
    position: int

    def cut(self, inputs: Inputs) -> Inputs:
        q, k, v, mask, slopes = inputs
        keys = (self.batch, self.kv_heads, self.keys)
        if mask is not None:
            spans = zip((*self.rows, self.keys), mask.shape, strict=True)
            mask = mask[tuple(span if size > 1 else slice(None) for span, size in spans)]
        return Inputs(q[self.rows], k[keys], v[keys], mask, None if slopes is None else slopes[self.heads])

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        return self.batch, self.heads, self.queries


def tiles(inputs: Inputs, rules: Rules, rows: int, max_scores: int | None) -> Iterator[Tile]:
    """Runs of `rows` queries, each with just the keys that it can see.

    With `max_scores`, heads and the batch are cut too, until a tile's score matrix is about that large.
    """
    batch, kv_heads, kv_len, _ = inputs.k.shape
    q_len, group, pattern = inputs.q.shape[2], inputs.group, rules.pattern
    batch_step, head_step = batch, kv_heads
    if max_scores is not None:
        left, right = pattern.left, pattern.right
        keys = kv_len if left is None or right is None else min(kv_len, rows + left + right)
        rows = min(rows, q_len, max(16, max_scores // (group * keys)))
        # The backward pass holds about four such matrices at once.
        fit = max(1, max_scores // (group * rows * keys * (4 if inputs.needs_grad else 1)))
        batch_step, head_step = max(1, fit // kv_heads), min(fit, kv_heads)

    for b in range(0, batch, batch_step):
        for h in range(0, kv_heads, head_step):
            for start in range(0, q_len, rows):
                end, position = min(start + rows, q_len), start + kv_len - q_len
                first, last = pattern.first_key(position), pattern.end_key(position + end - start - 1, kv_len)
                yield Tile(
                    batch=slice(b, b + batch_step),
                    heads=slice(h * group, (h + head_step) * group),
                    kv_heads=slice(h, h + head_step),
                    queries=slice(start, end),
                    keys=slice(first, last),
                    position=position - first,
                )
