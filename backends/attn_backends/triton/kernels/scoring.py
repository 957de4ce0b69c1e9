"""Which blocks a tile visits, and its scores there. Every kernel shares this, forward and backward."""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Sequence
from .patterns import Ties, has_tree, node_of, span_around
from .problem import Problem, narrow, wide, within

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Run(NamedTuple):
    """The keys or rows from `first` up to `end`. In the blocks from `inner` up to `inner_end`, none is hidden."""

    first: tl.tensor
    end: tl.tensor
    inner: tl.tensor
    inner_end: tl.tensor


@triton.jit
def reach_of(
    problem: Problem, sequence: Sequence, low: tl.tensor, high: tl.tensor, OF_KEYS: tl.constexpr, S: tl.constexpr
) -> Run:
    """The keys that the tokens `low` to `high` see; or, OF_KEYS, the tokens that see the keys `low` to `high`."""
    shift = sequence.kv_len - sequence.q_len
    # Spans and chunks are runs of positions, which tokens are `shift` behind.
    behind = shift if OF_KEYS else 0
    if S.has_tree:
        # Any token of a tree may be a root.
        low = tl.where(has_tree(problem, sequence), 0, low)
    if OF_KEYS:
        low, high, total = low - shift, high - shift, sequence.q_len
        before, after = narrow(problem.rules.right), narrow(problem.rules.left)
    else:
        low, high, total = low + shift, high + shift, sequence.kv_len
        before, after = narrow(problem.rules.left), narrow(problem.rules.right)
    first, inner, end, inner_end = total * 0, total * 0, total, total
    if S.has_right if OF_KEYS else S.has_left:
        first, inner = within(low - before, 0, total), within(high - before, 0, total)
    if S.has_left if OF_KEYS else S.has_right:
        end, inner_end = within(high + after + 1, 0, total), within(low + after + 1, 0, total)
    if S.has_spans:
        low_start, low_end = span_around(problem, sequence, low + behind)
        high_start, high_end = span_around(problem, sequence, high + behind)
        first, inner = within(low_start - behind, 0, first), within(high_start - behind, 0, inner)
        end, inner_end = within(high_end - behind, end, total), within(low_end - behind, inner_end, total)
    if S.has_tree:
        inner_end = tl.where(has_tree(problem, sequence), within(shift, 0, inner_end), inner_end)
    if S.has_chunk:
        size = narrow(problem.rules.chunk)
        lowest, highest = _chunk_start(low + behind, size) - behind, _chunk_start(high + behind, size) - behind
        first, inner = within(lowest, first, total), within(highest, inner, total)
        end, inner_end = within(highest + size, 0, end), within(lowest + size, 0, inner_end)
    return Run(first, end, inner, inner_end)


@triton.jit
def _chunk_start(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Division rounds towards 0 here. A query before the first key is in a chunk without keys."""
    return tl.where(position < 0, -size, position // size * size)


@triton.jit
def blocks_of(run: Run, EDGE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A loop's start and end, and a gap for `past_gap`. The edges on both sides of the inner blocks share a loop."""
    start = run.first // BLOCK * BLOCK
    inner = tl.cdiv(tl.maximum(run.inner, run.first), BLOCK) * BLOCK
    gap = tl.maximum(tl.minimum(run.inner_end, run.end) // BLOCK * BLOCK - inner, 0)
    if EDGE:
        end = tl.where(run.end > run.first, run.end - gap, start)
    else:
        start, end = inner, inner + gap
    return start, end, inner, gap


@triton.jit
def past_gap(at: tl.tensor, inner: tl.tensor, gap: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    return tl.where(at >= inner, at + gap, at) if EDGE else at


@triton.jit
def loadable(key: tl.tensor, run: Run, EDGE: tl.constexpr) -> tl.tensor:
    """Keys outside the run repeat its ends. Their own slots may hold NaN, which a weight of 0 would not hide."""
    return within(key, run.first, run.end - 1) if EDGE else key


@triton.jit
def score_unit(sequence: Sequence, S: tl.constexpr) -> tl.tensor:
    """What turns a result of `scores` into a base-2 logit."""
    return sequence.scale * LOG2_E if S.folded else 1.0


@triton.jit
def scores(
    problem: Problem,
    sequence: Sequence,
    dots: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    ties: Ties,
    OF_KEYS: tl.constexpr,
    EDGE: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores from q.k, and the soft cap's derivative. Indices broadcast to the tile, whose rows may be OF_KEYS."""
    prefix = sequence.kv_len - sequence.q_len
    position, key_position = prefix + (ties.depth if S.has_tree else token), key
    if S.has_tree and EDGE:
        key_depth, subtree, subtree_end = node_of(problem, sequence, key - prefix)
        key_position = prefix + key_depth
    score, derivative = dots, 1.0
    if S.has_softcap:
        capped = _tanh(dots * (sequence.scale / problem.rules.softcap))
        score, derivative = capped * (problem.rules.softcap * LOG2_E), 1 - capped * capped
    elif not S.folded:
        score = dots * (sequence.scale * LOG2_E)
    if problem.inputs.slopes is not None:
        slope = tl.load(problem.inputs.slopes + head).to(tl.float32) * LOG2_E
        score -= slope * tl.abs(position - key_position).to(tl.float32)

    if S.mask != "":
        mask = problem.strides.mask
        row = sequence.index * wide(mask.outer) + token * wide(mask.token) + head * wide(mask.head)
        given = tl.load(problem.inputs.mask + row + key, mask=key < sequence.kv_len, other=0)
        if S.mask == "boolean":
            score = tl.where(given != 0, score, -float("inf"))
        else:
            # Models mask with the lowest finite float, which must not overflow on its way to base 2.
            bias = given.to(tl.float32)
            score += tl.where(bias == -float("inf"), bias, tl.maximum(bias, -2e38) * LOG2_E)

    if EDGE:
        last = sequence.kv_len - 1
        visible = key_position <= (tl.minimum(position + narrow(problem.rules.right), last) if S.has_right else last)
        if S.has_left:
            visible &= key_position >= position - narrow(problem.rules.left)
        if S.has_tree:
            visible &= (subtree <= ties.order) & (ties.order < subtree_end)
        if S.has_spans:
            other = position if OF_KEYS else key
            visible |= (ties.span_start <= other) & (other < ties.span_end)
        if S.has_chunk:
            start = _chunk_start(position, narrow(problem.rules.chunk))
            visible &= (key_position >= start) & (key_position < start + narrow(problem.rules.chunk))
        score = tl.where(visible, score, -float("inf"))
    return score, derivative


@triton.jit
def kept(problem: Problem, noise: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which weights survive dropout: a hash of the key, under its row's random bits, whatever the tile.

    Philox would take five times the instructions for each score.
    """
    bits = tl.add(_product(key.to(tl.uint32), 0x9E3779B1), noise.to(tl.uint32), sanitize_overflow=False)
    bits = _product(bits ^ (bits >> 16), 0x85EBCA6B)
    bits = _product(bits ^ (bits >> 13) ^ (noise >> 32).to(tl.uint32), 0xC2B2AE35)
    return bits >= wide(problem.rules.threshold).to(tl.uint32)


@triton.jit
def _product(bits: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return tl.mul(bits, tl.full((), FACTOR, tl.uint32), sanitize_overflow=False)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # By default, float32 inputs would be rounded to TF32.
    return tl.dot(a, b, total, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential form cancels, and a large cap would magnify that, so a series takes over."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 1 / 64, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
