"""A long window on a CPU as one call: its tiles all look alike, so they become a batch of overlapping views."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_registry.toolkit import Result, visible_keys

from .fused import Fused
from .problem import Inputs, Rules


class Regular(NamedTuple):
    """The queries whose windows neither end of the keys cuts, as `tiles` of `rows` each."""

    start: int
    tiles: int
    rows: int
    left: int
    right: int

    @property
    def stop(self) -> int:
        return self.start + self.tiles * self.rows


def find_regular(inputs: Inputs, rules: Rules) -> Regular | None:
    """None if they are few."""
    q, left, right = inputs.q, rules.pattern.left, rules.pattern.right
    if left is None or right is None or inputs.mask is not None or not q.is_cpu or inputs.needs_grad:
        return None
    # A tile computes its own height in hidden keys. Tiles cost no calls here, so they can be short.
    rows = 32 if left + right < 512 else 64 if left + right < 1024 else 256
    start = max(0, left - (inputs.k.shape[2] - q.shape[2]))
    count = (q.shape[2] - right - start) // rows
    return Regular(start, count, rows, left, right) if count >= 4 * len(q) else None


def attend_regular(inputs: Inputs, rules: Rules, fused: Fused, regular: Regular) -> Result:
    """Returns (batch, length, heads, ...), with the length before the heads."""
    (q, k, v, _, _), (start, count, rows, left, right) = inputs, regular
    width, first = left + rows + right, start + k.shape[2] - q.shape[2] - left
    bias = torch.where(visible_keys((left, right), rows, width, q.device, left), q.new_zeros(()), -torch.inf)

    def tiled(one: Tensor, at: int, length: int) -> Tensor:
        return one[:, at:].unfold(1, length, rows)[:, :count].permute(1, 0, 3, 2)

    outs, lses = [], []
    for queries, keys, values in zip(q, k, v, strict=True):
        views = tiled(queries, start, rows), tiled(keys, first, width), tiled(values, first, width)
        out, lse = fused.run(*views, bias, False, rules)
        outs.append(out.transpose(1, 2).flatten(0, 1)[None])
        lses += [] if lse is None or not rules.want_lse else [lse.transpose(1, 2).flatten(0, 1)[None]]
    return outs[0] if len(outs) == 1 else torch.cat(outs), torch.cat(lses) if lses else None
