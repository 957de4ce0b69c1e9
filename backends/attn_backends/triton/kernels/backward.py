"""The backward kernels. Each gradient has one program that sums it in a fixed order, so no atomics are needed.

With weights w and their gradient g = grad_out . v (times dropout's factor), a score's gradient is
w * (g - delta), where a row's delta is grad_out . out, less the gradient of its LSE.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Sequence, load_keys, load_rows, query_starts, rows_from, store_rows
from .patterns import ties_of_keys, ties_of_rows
from .problem import Problem
from .scoring import LOG2_E, Run, blocks_of, dot, kept, loadable, past_gap, reach_of, score_unit, scores
from .tasks import Schedule, find_block


class Saved(NamedTuple):
    """Contiguous tensors, by row."""

    out: tl.tensor
    lse: tl.tensor
    grad_out: tl.tensor
    grad_lse: tl.tensor
    #: `query_gradients` writes it, and `key_gradients` reads it.
    delta: tl.tensor


@triton.jit
def query_gradients(problem: Problem, schedule: Schedule, saved: Saved, grad_q: tl.tensor, S: tl.constexpr) -> None:
    """An item is a tile of rows."""
    sequence, first_row, busy = find_block(problem, schedule, problem.step.cu_seqlens_q, S.group, S.rows, S)
    if busy & (first_row < sequence.q_len * S.group):
        end_row = tl.minimum(first_row + S.rows, sequence.q_len * S.group)
        rows = rows_from(sequence, first_row, end_row, S.rows, S)
        run = reach_of(problem, sequence, first_row // S.group, (end_row - 1) // S.group, False, S)
        lse = tl.load(saved.lse + rows.place)
        grad_out = load_rows(saved.grad_out + rows.place * S.size_v, S.size_v, S.padded_v)
        out = load_rows(saved.out + rows.place * S.size_v, S.size_v, S.padded_v)
        delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
        if saved.grad_lse is not None:
            delta -= tl.load(saved.grad_lse + rows.place)
        delta = tl.where(lse == -float("inf"), 0, delta)
        tl.store(saved.delta + rows.place, delta, mask=rows.real)

        q, shift = load_rows(query_starts(problem, sequence, rows, S), S.size, S.padded), _shift(lse)
        ties, total = ties_of_rows(problem, sequence, rows.token, S), tl.full((S.rows, S.padded), 0, tl.float32)
        for edge in tl.static_range(2):
            start, end, inner, gap = blocks_of(run, edge, S.keys)
            if start < end:
                for at in range(start, end, S.keys):
                    key = tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.keys)) + tl.arange(0, S.keys)
                    k, v = load_keys(problem, sequence, loadable(key, run, edge), S)
                    dots, token, head = dot(q, tl.trans(k), None), rows.token[:, None], rows.head[:, None]
                    score, derivative = scores(problem, sequence, dots, token, head, key[None, :], ties, False, edge, S)
                    weight = _weights(sequence, score, shift[:, None], S)
                    grad_weight = dot(grad_out, tl.trans(v), None)
                    if S.dropout:
                        grad_weight *= _dropout(problem, rows.place[:, None], key[None, :])
                    grad_score = weight * (grad_weight - delta[:, None]) * derivative
                    total = dot(grad_score.to(k.dtype), k, total)
        store_rows(grad_q, rows.place, rows.real, total * sequence.scale, S.size)


@triton.jit
def key_gradients(
    problem: Problem, schedule: Schedule, saved: Saved, grad_k: tl.tensor, grad_v: tl.tensor, S: tl.constexpr
) -> None:
    """An item is a tile of keys. Scores lie keys first, so that no product needs them transposed."""
    sequence, first_key, busy = find_block(problem, schedule, problem.step.cu_seqlens_k, 1, S.keys, S)
    if busy & (first_key < sequence.kv_len):
        key, last_key = first_key + tl.arange(0, S.keys), tl.minimum(first_key + S.keys, sequence.kv_len) - 1
        k, v = load_keys(problem, sequence, tl.minimum(key, last_key), S)
        ties, tokens = (
            ties_of_keys(problem, sequence, key, S),
            reach_of(problem, sequence, first_key, last_key, True, S),
        )
        run = Run(tokens.first * S.group, tokens.end * S.group, tokens.inner * S.group, tokens.inner_end * S.group)

        total_k, total_v = tl.full((S.keys, S.padded), 0, tl.float32), tl.full((S.keys, S.padded_v), 0, tl.float32)
        for edge in tl.static_range(2):
            start, end, inner, gap = blocks_of(run, edge, S.rows)
            if start < end:
                for at in range(start, end, S.rows):
                    first_row = tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.rows))
                    rows = rows_from(sequence, first_row, sequence.q_len * S.group, S.rows, S)
                    q = load_rows(query_starts(problem, sequence, rows, S), S.size, S.padded)
                    grad_out = load_rows(saved.grad_out + rows.place * S.size_v, S.size_v, S.padded_v)
                    lse = tl.load(saved.lse + rows.place, mask=rows.real, other=-float("inf"))
                    delta = tl.load(saved.delta + rows.place)
                    dots, token, head = dot(k, tl.trans(q), None), rows.token[None, :], rows.head[None, :]
                    score, derivative = scores(problem, sequence, dots, token, head, key[:, None], ties, True, edge, S)
                    weight = _weights(sequence, score, _shift(lse)[None, :], S)
                    factor = 1.0
                    if S.dropout:
                        factor = _dropout(problem, rows.place[None, :], key[:, None])
                    total_v = dot((weight * factor).to(q.dtype), grad_out, total_v)
                    grad_score = weight * (dot(v, tl.trans(grad_out), None) * factor - delta[None, :]) * derivative
                    total_k = dot(grad_score.to(q.dtype), q, total_k)

        place = (sequence.kv_start + key) * (S.heads // S.group) + sequence.kv_head
        store_rows(grad_k, place, key <= last_key, total_k * sequence.scale, S.size)
        store_rows(grad_v, place, key <= last_key, total_v, S.size_v)


@triton.jit
def _dropout(problem: Problem, place: tl.tensor, key: tl.tensor) -> tl.tensor:
    """What the forward pass multiplied each weight by."""
    return tl.where(kept(problem, tl.load(problem.inputs.noise + place), key), problem.rules.boost, 0.0)


@triton.jit
def _shift(lse: tl.tensor) -> tl.tensor:
    """In base 2, and such that a row without keys gets weights of 0."""
    return tl.where(lse == -float("inf"), float("inf"), lse * LOG2_E)


@triton.jit
def _weights(sequence: Sequence, score: tl.tensor, shift: tl.tensor, S: tl.constexpr) -> tl.tensor:
    logit = score * score_unit(sequence, S) - shift
    # Under a mask of -1e38, the LSE's rounding error alone would overflow.
    return tl.exp2(tl.minimum(logit, 0) if S.mask == "additive" else logit)
