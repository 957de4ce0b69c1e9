"""Spans and trees, read from the host's tables. Neither ever becomes a mask in memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Sequence
from .problem import Problem


class Ties(NamedTuple):
    """What spans and trees say about the side of a tile that stays put: its rows, or for dK and dV its keys."""

    #: The span that each is in, which may be empty.
    span_start: tl.tensor
    span_end: tl.tensor
    #: A row's place in its tree.
    depth: tl.tensor
    order: tl.tensor


@triton.jit
def ties_of_rows(problem: Problem, sequence: Sequence, token: tl.tensor, S: tl.constexpr) -> Ties:
    start, end, depth, order = 0, 0, 0, 0
    if S.has_spans:
        start, end = span_around(problem, sequence, token + (sequence.kv_len - sequence.q_len))
        start, end = start[:, None], end[:, None]
    if S.has_tree:
        depth, order, _ = node_of(problem, sequence, token)
        depth, order = depth[:, None], order[:, None]
    return Ties(start, end, depth, order)


@triton.jit
def ties_of_keys(problem: Problem, sequence: Sequence, key: tl.tensor, S: tl.constexpr) -> Ties:
    start, end = 0, 0
    if S.has_spans:
        start, end = span_around(problem, sequence, key)
        start, end = start[:, None], end[:, None]
    return Ties(start, end, 0, 0)


@triton.jit
def span_around(problem: Problem, sequence: Sequence, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The span that holds each position, or else an empty one at that position."""
    step = problem.step
    first = tl.load(step.span_offsets + sequence.index)
    count = tl.load(step.span_offsets + sequence.index + 1) - first
    spans, at, rest = step.spans + first.to(tl.int64) * 2, position * 0, count
    while rest > 1:
        half = rest // 2
        at, rest = tl.where(tl.load(spans + (at + half) * 2) <= position, at + half, at), rest - half
    start = tl.load(spans + at * 2, mask=at < count, other=0)
    end = tl.minimum(tl.load(spans + at * 2 + 1, mask=at < count, other=0), sequence.kv_len)
    inside = (start <= position) & (position < end)
    return tl.where(inside, start, position), tl.where(inside, end, position)


@triton.jit
def has_tree(problem: Problem, sequence: Sequence) -> tl.tensor:
    offsets = problem.step.tree_offsets + sequence.index
    return tl.load(offsets + 1) - tl.load(offsets) == sequence.q_len


@triton.jit
def node_of(problem: Problem, sequence: Sequence, token: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A new token's depth, and the range of its subtree in the order of a walk. Older tokens count back from -1."""
    listed = (token >= 0) & (token < tl.where(has_tree(problem, sequence), sequence.q_len, 0))
    node = problem.step.tree + (tl.load(problem.step.tree_offsets + sequence.index) + token).to(tl.int64) * 3
    depth, start = tl.load(node, mask=listed, other=0), tl.load(node + 1, mask=listed, other=0)
    end = tl.load(node + 2, mask=listed, other=0)
    return tl.where(listed, depth, token), tl.where(listed, start, token), tl.where(listed, end, sequence.q_len)
