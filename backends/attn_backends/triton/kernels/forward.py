"""The forward kernels: FlashAttention-2's online softmax, and flash-decoding's split over keys."""

import triton
import triton.language as tl

from .addressing import (
    Rows,
    Sequence,
    find_block,
    load_keys,
    load_queries,
    load_rows,
    rows_from,
    sequence_at,
    store_rows,
)
from .problem import Problem, narrow
from .scoring import LN_2, LOG2_E, Span, blocks_of, dot, loadable, past_gap, reach_of, score_unit, scores


@triton.jit
def query_tile(problem: Problem, S: tl.constexpr) -> tuple[Sequence, tl.tensor]:
    """This program's sequence and first row. Late rows see the most keys, so they start first."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, block = find_block(problem, problem.cu_seqlens_q, problem.q_len, program, S.group, S.rows)
    return sequence_at(problem, index, tl.program_id(1), S), block * S.rows


@triton.jit
def keys_in_reach(problem: Problem, sequence: Sequence, first_row: tl.tensor, S: tl.constexpr) -> Span:
    last_token = tl.minimum((first_row + S.rows - 1) // S.group, sequence.q_len - 1)
    return reach_of(problem, sequence, first_row // S.group, last_token, False, S)


@triton.jit
def attend(problem: Problem, out: tl.tensor, lse: tl.tensor, S: tl.constexpr) -> None:
    """Dense, varlen and paged prefill. The grid is (tiles of rows, KV heads)."""
    sequence, first_row = query_tile(problem, S)
    if first_row < sequence.q_len * S.group:
        rows = rows_from(sequence, first_row, S)
        span = keys_in_reach(problem, sequence, first_row, S)
        result, log_total = _attend_span(problem, sequence, rows, span, True, S)
        store_rows(out, rows.place, rows.real, result, S.size_v)
        if lse is not None:
            tl.store(lse + rows.place, log_total * LN_2, mask=rows.real)


@triton.jit
def decode(problem: Problem, parts: tl.tensor, part_lses: tl.tensor, least_keys: tl.tensor, S: tl.constexpr) -> None:
    """One query's whole group over a share of its keys. The grid is (requests x tiles of a group, KV heads, splits)."""
    tiles: tl.constexpr = (S.group + S.rows - 1) // S.rows
    split, splits = tl.program_id(2), tl.num_programs(2)
    sequence = sequence_at(problem, tl.program_id(0) // tiles, tl.program_id(1), S)
    rows = rows_from(sequence, tl.program_id(0) % tiles * S.rows, S)
    whole = keys_in_reach(problem, sequence, tl.program_id(0) * 0, S)

    # Shares follow the request's own length, which under a CUDA graph only the device knows.
    start = whole.first // S.keys * S.keys
    share = tl.cdiv(tl.maximum(tl.cdiv(whole.end - start, splits), narrow(least_keys)), S.keys) * S.keys
    first = tl.maximum(start + split * share, whole.first)
    end = tl.minimum(start + (split + 1) * share, whole.end)
    place = rows.place * splits + split
    if (first < end) | (split == 0):
        result, log_total = _attend_span(problem, sequence, rows, Span(first, end, first, end), split == 0, S)
        store_rows(parts, place, rows.real, result, S.size_v)
        tl.store(part_lses + place, log_total, mask=rows.real)
    else:
        tl.store(part_lses + place, -float("inf"), mask=rows.real)


@triton.jit
def merge(
    parts: tl.tensor,
    part_lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Joins one row's splits, 16 at a time. The grid is (requests x heads)."""
    row, count = tl.program_id(0).to(tl.int64), narrow(splits)
    peak = tl.full((1,), -float("inf"), tl.float32)
    total, result = tl.full((1,), 0, tl.float32), tl.full((1, PADDED), 0, tl.float32)
    for start in range(0, count, 16):
        split = start + tl.arange(0, 16)
        logit = tl.load(part_lses + row * count + split, mask=split < count, other=-float("inf"))
        # A split without keys has written no values. The first always has, and stands in with weight 0.
        written = tl.where(logit == -float("inf"), 0, split)
        values = load_rows(parts + (row * count + written) * SIZE, SIZE, PADDED, 1)
        weight, decay, peak = _weigh(logit[None, :], 1.0, peak, True)
        total = total * decay + tl.sum(weight, 1)
        result = result * decay[:, None] + tl.sum(tl.trans(weight) * values, 0)[None, :]

    total = tl.where(total == 0, 1, total)
    place = row + tl.arange(0, 1)
    store_rows(out, place, place >= 0, result / total[:, None], SIZE)
    if lse is not None:
        tl.store(lse + place, (peak + tl.log2(total)) * LN_2)


@triton.jit
def _attend_span(
    problem: Problem, sequence: Sequence, rows: Rows, span: Span, with_sinks: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' output over the span's keys, and their log-sum-exp in base 2."""
    q = load_queries(problem, sequence, rows, S)
    # A sink is a first key whose value is zero. Without one, the total of 1 decays to 0 at the first block.
    peak = tl.full((S.rows,), -float("inf"), tl.float32)
    if problem.sinks is not None:
        peak = tl.where(with_sinks, tl.load(problem.sinks + rows.head).to(tl.float32) * LOG2_E, peak)
    total, result = tl.full((S.rows,), 1, tl.float32), tl.full((S.rows, S.padded_v), 0, tl.float32)

    for edge in tl.static_range(2):
        start, end, inner, gap = blocks_of(span, edge, S.keys)
        # Around a loop that may not run, ptxas would otherwise serialise Hopper's matrix instructions.
        if start < end:
            for at in range(start, end, S.keys):
                # Before Triton 3.8 a field of S is a plain int, which multiple_of does not take.
                key = tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.keys)) + tl.arange(0, S.keys)
                k, v = load_keys(problem, sequence, loadable(key, span, edge), S)
                dots = dot(q, tl.trans(k), None)
                score, _ = scores(
                    problem, sequence, dots, rows.token[:, None], rows.head[:, None], key[None, :], edge, S
                )
                weight, decay, peak = _weigh(score, score_unit(problem, S), peak, edge or S.mask != "")
                total = total * decay + tl.sum(weight, 1)
                result = dot(weight.to(v.dtype), v, result * decay[:, None])

    total = tl.where(total == 0, 1, total)
    return result * (problem.v_scale / total)[:, None], peak + tl.log2(total)


@triton.jit
def _weigh(
    score: tl.tensor, unit: tl.tensor, peak: tl.tensor, MAY_BE_EMPTY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: the new weights, the factor for what came before, and the new peak."""
    new_peak = tl.maximum(peak, tl.max(score, 1) * unit)
    # A row that has seen no key yet would subtract infinity from itself.
    shift = tl.where(new_peak == -float("inf"), 0, new_peak) if MAY_BE_EMPTY else new_peak
    return tl.exp2(score * unit - shift[:, None]), tl.exp2(peak - shift), new_peak
