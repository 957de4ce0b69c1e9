"""The backward kernels. Each gradient has one program that sums it in a fixed order, so no atomics are needed.

With weights w and their gradient g = grad_out . v, a score's gradient is w * (g - delta), where a row's delta
is grad_out . out, less the gradient of its LSE.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import find_block, load_keys, load_queries, load_rows, rows_from, sequence_at, store_rows
from .forward import keys_in_reach, query_tile
from .problem import Problem
from .scoring import LOG2_E, Span, blocks_of, dot, loadable, past_gap, reach_of, score_unit, scores


class Saved(NamedTuple):
    """Contiguous tensors, by row."""

    out: tl.tensor
    lse: tl.tensor
    grad_out: tl.tensor
    grad_lse: tl.tensor
    #: `query_gradients` writes it, and `key_gradients` reads it.
    delta: tl.tensor


@triton.jit
def query_gradients(problem: Problem, saved: Saved, grad_q: tl.tensor, S: tl.constexpr) -> None:
    """The grid is (tiles of rows, KV heads)."""
    sequence, first_row = query_tile(problem, S)
    if first_row < sequence.q_len * S.group:
        rows = rows_from(sequence, first_row, S)
        span = keys_in_reach(problem, sequence, first_row, S)
        lse = tl.load(saved.lse + rows.place)
        grad_out = load_rows(saved.grad_out + rows.place * S.size_v, S.size_v, S.padded_v, 1)
        out = load_rows(saved.out + rows.place * S.size_v, S.size_v, S.padded_v, 1)
        delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
        if saved.grad_lse is not None:
            delta -= tl.load(saved.grad_lse + rows.place)
        delta = tl.where(lse == -float("inf"), 0, delta)
        tl.store(saved.delta + rows.place, delta, mask=rows.real)

        q, shift = load_queries(problem, sequence, rows, S), _shift(lse)
        total = tl.full((S.rows, S.padded), 0, tl.float32)
        for edge in tl.static_range(2):
            start, end, inner, gap = blocks_of(span, edge, S.keys)
            if start < end:
                for at in range(start, end, S.keys):
                    key = tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.keys)) + tl.arange(0, S.keys)
                    k, v = load_keys(problem, sequence, loadable(key, span, edge), S)
                    dots, token, head = dot(q, tl.trans(k), None), rows.token[:, None], rows.head[:, None]
                    score, derivative = scores(problem, sequence, dots, token, head, key[None, :], edge, S)
                    weight = _weights(problem, score, shift[:, None], S)
                    grad_score = weight * (dot(grad_out, tl.trans(v), None) - delta[:, None]) * derivative
                    total = dot(grad_score.to(k.dtype), k, total)
        store_rows(grad_q, rows.place, rows.real, total * problem.scale, S.size)


@triton.jit
def key_gradients(problem: Problem, saved: Saved, grad_k: tl.tensor, grad_v: tl.tensor, S: tl.constexpr) -> None:
    """The grid is (tiles of keys, KV heads). Scores lie keys first, so that no product needs them transposed."""
    index, block = find_block(problem, problem.cu_seqlens_k, problem.kv_len, tl.program_id(0), 1, S.keys)
    sequence, first_key = sequence_at(problem, index, tl.program_id(1), S), block * S.keys
    if first_key < sequence.kv_len:
        key, last_key = first_key + tl.arange(0, S.keys), tl.minimum(first_key + S.keys, sequence.kv_len) - 1
        k, v = load_keys(problem, sequence, tl.minimum(key, last_key), S)
        tokens = reach_of(problem, sequence, first_key, last_key, True, S)
        span = Span(tokens.first * S.group, tokens.end * S.group, tokens.inner * S.group, tokens.inner_end * S.group)

        total_k, total_v = tl.full((S.keys, S.padded), 0, tl.float32), tl.full((S.keys, S.padded_v), 0, tl.float32)
        for edge in tl.static_range(2):
            start, end, inner, gap = blocks_of(span, edge, S.rows)
            if start < end:
                for at in range(start, end, S.rows):
                    rows = rows_from(sequence, tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.rows)), S)
                    q = load_queries(problem, sequence, rows, S)
                    grad_out = load_rows(saved.grad_out + rows.place * S.size_v, S.size_v, S.padded_v, 1)
                    lse = tl.load(saved.lse + rows.place, mask=rows.real, other=-float("inf"))
                    delta = tl.load(saved.delta + rows.place)
                    dots, token, head = dot(k, tl.trans(q), None), rows.token[None, :], rows.head[None, :]
                    score, derivative = scores(problem, sequence, dots, token, head, key[:, None], edge, S)
                    weight = _weights(problem, score, _shift(lse)[None, :], S)
                    total_v = dot(weight.to(q.dtype), grad_out, total_v)
                    grad_score = weight * (dot(v, tl.trans(grad_out), None) - delta[None, :]) * derivative
                    total_k = dot(grad_score.to(q.dtype), q, total_k)

        place = (sequence.kv_start + key) * (S.heads // S.group) + sequence.kv_head
        store_rows(grad_k, place, key <= last_key, total_k * problem.scale, S.size)
        store_rows(grad_v, place, key <= last_key, total_v, S.size_v)


@triton.jit
def _shift(lse: tl.tensor) -> tl.tensor:
    """In base 2, and such that a row without keys gets weights of 0."""
    return tl.where(lse == -float("inf"), float("inf"), lse * LOG2_E)


@triton.jit
def _weights(problem: Problem, score: tl.tensor, shift: tl.tensor, S: tl.constexpr) -> tl.tensor:
    logit = score * score_unit(problem, S) - shift
    # Under a mask of -1e38, the LSE's rounding error alone would overflow.
    return tl.exp2(tl.minimum(logit, 0) if S.mask == "additive" else logit)
