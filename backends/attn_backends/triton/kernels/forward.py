"""The forward kernels: FlashAttention-2's online softmax, and flash-decoding's split over keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Rows, cache_scale, copy_keys, load_keys, load_rows, query_starts, rows_from, store_rows
from .patterns import Ties, ties_of_rows
from .problem import Problem, narrow, wide
from .scoring import LN_2, LOG2_E, Run, blocks_of, dot, kept, loadable, past_gap, reach_of, score_unit, scores
from .tasks import SPLIT_TILES, TASKS, Schedule, Task, find_task, program_number


class Queries(NamedTuple):
    rows: Rows
    ties: Ties
    #: The columns that meet K, and those that meet a latent row's V.
    for_k: tl.tensor
    for_v: tl.tensor
    noise: tl.tensor


class Softmax(NamedTuple):
    """By row: the largest logit so far, and the sums of the weights and of the weighted values, relative to it."""

    peak: tl.tensor
    total: tl.tensor
    result: tl.tensor


@triton.jit
def attend(
    problem: Problem,
    schedule: Schedule,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    k_map: tl.tensor,
    v_map: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A tile of rows over a share of its keys. Where that is all of them, the result is final."""
    task = find_task(problem, schedule, program_number(), TASKS, S)
    if task.first_row < task.end_row:
        inputs, rows = problem.inputs, rows_from(task.sequence, task.first_row, task.end_row, S.rows, S)
        queries = _load_queries(problem, task, rows, S)
        run = reach_of(problem, task.sequence, task.first_row // S.group, (task.end_row - 1) // S.group, False, S)
        # A sink is a first key whose value is zero. Without one, the total of 1 decays to 0 at the first block.
        peak = tl.full((S.rows,), -float("inf"), tl.float32)
        if inputs.sinks is not None:
            peak = tl.where(task.split == 0, tl.load(inputs.sinks + rows.head).to(tl.float32) * LOG2_E, peak)
        softmax = Softmax(peak, tl.full((S.rows,), 1, tl.float32), tl.full((S.rows, S.padded_v), 0, tl.float32))
        if S.selects:
            softmax = _over_selected(problem, task, queries, run, softmax, S)
        else:
            softmax = _over_run(problem, task, queries, run, softmax, k_map, v_map, S)

        factor = cache_scale(inputs.v_scale, task.sequence.kv_head, S.v_scale_step)
        if S.dropout:
            factor *= problem.rules.boost
        result, log_total = _normalised(softmax, factor)
        if task.splits == 1:
            _store_final(out, lse, rows, result, log_total, S)
        else:
            part, row = parts + task.part.to(tl.int64) * (S.rows * (S.size_v + 1)), tl.arange(0, S.rows)
            store_rows(part, row, rows.real, result, S.size_v)
            tl.store(part + S.rows * S.size_v + row, log_total, mask=rows.real)


@triton.jit
def merge(
    problem: Problem,
    schedule: Schedule,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    pieces: tl.tensor,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Joins the splits of a tile, whose rows go to `pieces` programs. A part is its rows' results, and their LSEs."""
    at_once: tl.constexpr = 16 // ROWS if ROWS < 4 else 4
    program, first = program_number() // narrow(pieces), program_number() % narrow(pieces) * ROWS
    task = find_task(problem, schedule, program, SPLIT_TILES, S)
    if task.first_row + first < task.end_row:
        rows = rows_from(task.sequence, task.first_row + first, task.end_row, ROWS, S)
        row, column = (first + tl.arange(0, ROWS))[:, None], tl.arange(0, S.padded_v)[None, None, :]
        peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
        result = tl.full((ROWS, S.padded_v), 0, tl.float32)
        for start in range(0, task.splits, at_once):
            split = (start + tl.arange(0, at_once))[None, :]
            part = parts + (task.part + split * task.part_step).to(tl.int64) * (S.rows * (S.size_v + 1))
            written = rows.real[:, None] & (split < task.splits)
            logit = tl.load(part + S.rows * S.size_v + row, mask=written, other=-float("inf"))
            places = (part + row * S.size_v)[:, :, None] + column
            values = tl.load(places, mask=written[:, :, None] & (column < S.size_v), other=0.0)
            weight, decay, peak = _weigh(logit, 1.0, peak, True)
            total = total * decay + tl.sum(weight, 1)
            result = result * decay[:, None] + tl.sum(weight[:, :, None] * values, 1)
        result, log_total = _normalised(Softmax(peak, total, result), 1.0)
        _store_final(out, lse, rows, result, log_total, S)


@triton.jit
def _load_queries(problem: Problem, task: Task, rows: Rows, S: tl.constexpr) -> Queries:
    starts = query_starts(problem, task.sequence, rows, S)
    for_k = load_rows(starts + S.size_v if S.latent else starts, S.size, S.padded)
    for_v = load_rows(starts, S.size_v, S.padded_v) if S.latent else 0
    noise = tl.load(problem.inputs.noise + rows.place)[:, None] if S.dropout else 0
    return Queries(rows, ties_of_rows(problem, task.sequence, rows.token, S), for_k, for_v, noise)


@triton.jit
def _share(task: Task, first: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The task's part of a run of keys, in whole blocks. It follows the lengths that the device finds."""
    start = first // S.keys * S.keys
    size = tl.cdiv(tl.maximum(end - start, 0), task.splits * S.keys) * S.keys
    return tl.maximum(start + task.split * size, first), tl.minimum(start + (task.split + 1) * size, end)


@triton.jit
def _over_run(
    problem: Problem,
    task: Task,
    queries: Queries,
    whole: Run,
    softmax: Softmax,
    k_map: tl.tensor,
    v_map: tl.tensor,
    S: tl.constexpr,
) -> Softmax:
    own_first, own_end = _share(task, whole.first, whole.end, S)
    run = Run(own_first, own_end, whole.inner, whole.inner_end)
    for edge in tl.static_range(2):
        start, end, inner, gap = blocks_of(run, edge, S.keys)
        # Around a loop that may not run, ptxas would otherwise serialise Hopper's matrix instructions.
        if start < end:
            # At an edge V takes one more block of shared memory, on its way through the mask.
            for at in tl.range(start, end, S.keys, num_stages=2 if edge and k_map is not None else None):
                # Before Triton 3.8 a field of S is a plain int, which multiple_of does not take.
                first = tl.multiple_of(past_gap(at, inner, gap, edge), tl.constexpr(S.keys))
                key = first + tl.arange(0, S.keys)
                if k_map is None:
                    k, v = load_keys(problem, task.sequence, loadable(key, run, edge), S)
                else:
                    k, v = copy_keys(problem, task.sequence, first, k_map, v_map, S)
                    if edge:
                        # The block is copied whole, and slots outside the run may hold NaN.
                        v = tl.where((key == loadable(key, run, True))[:, None], v, 0)
                softmax = _absorb(problem, task, queries, key, None, k, v, softmax, edge, S)
    return softmax


@triton.jit
def _over_selected(
    problem: Problem, task: Task, queries: Queries, run: Run, softmax: Softmax, S: tl.constexpr
) -> Softmax:
    sequence, strides = task.sequence, problem.strides.key_indices
    outer = sequence.index if S.form == "dense" else sequence.q_start
    own = problem.inputs.key_indices + outer * wide(strides.outer) + task.first_row // S.group * wide(strides.token)
    start, end = _share(task, task.split * 0, tl.where(run.first < run.end, narrow(problem.step.selected), 0), S)
    if start < end:
        for at in range(start, end, S.keys):
            entry = at + tl.arange(0, S.keys)
            given = tl.load(own + entry, mask=entry < end, other=-1)
            # This hides the padding, and also any index past the request.
            wanted = (given >= run.first) & (given < run.end)
            key = tl.where(wanted, given, run.first).to(tl.int32)
            k, v = load_keys(problem, sequence, key, S, wanted)
            softmax = _absorb(problem, task, queries, key, wanted, k, v, softmax, True, S)
    return softmax


@triton.jit
def _absorb(
    problem: Problem,
    task: Task,
    queries: Queries,
    key: tl.tensor,
    wanted: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    softmax: Softmax,
    EDGE: tl.constexpr,
    S: tl.constexpr,
) -> Softmax:
    """Adds one block of keys."""
    rows, dots = queries.rows, dot(queries.for_k, tl.trans(k), None)
    if S.latent:
        dots = dot(queries.for_v, tl.trans(v), dots)
    token, head = rows.token[:, None], rows.head[:, None]
    score, _ = scores(problem, task.sequence, dots, token, head, key[None, :], queries.ties, False, EDGE, S)
    if wanted is not None:
        score = tl.where(wanted[None, :], score, -float("inf"))
    weight, decay, peak = _weigh(score, score_unit(task.sequence, S), softmax.peak, EDGE or S.mask != "")
    total = softmax.total * decay + tl.sum(weight, 1)
    if S.dropout:
        weight = tl.where(kept(problem, queries.noise, key[None, :]), weight, 0)
    return Softmax(peak, total, dot(weight.to(v.dtype), v, softmax.result * decay[:, None]))


@triton.jit
def _weigh(
    score: tl.tensor, unit: tl.tensor, peak: tl.tensor, MAY_BE_EMPTY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: the new weights, the factor for what came before, and the new peak."""
    new_peak = tl.maximum(peak, tl.max(score, 1) * unit)
    # A row that has seen no key yet would subtract infinity from itself.
    shift = tl.where(new_peak == -float("inf"), 0, new_peak) if MAY_BE_EMPTY else new_peak
    return tl.exp2(score * unit - shift[:, None]), tl.exp2(peak - shift), new_peak


@triton.jit
def _normalised(softmax: Softmax, factor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows' output, and their log-sum-exp in base 2."""
    total = tl.where(softmax.total == 0, 1, softmax.total)
    return softmax.result * (factor / total)[:, None], softmax.peak + tl.log2(total)


@triton.jit
def _store_final(
    out: tl.tensor, lse: tl.tensor, rows: Rows, result: tl.tensor, log_total: tl.tensor, S: tl.constexpr
) -> None:
    store_rows(out, rows.place, rows.real, result, S.size_v)
    if S.with_lse:
        tl.store(lse + rows.place, log_total * LN_2, mask=rows.real)
