"""From a program's number to its task: which rows of which sequence, over which share of the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Sequence, sequence_at
from .problem import Problem, narrow

#: The columns of `Schedule.shares`. The first three count what all earlier sequences have, under one KV head.
TASKS, SPLIT_TILES, PARTS, SPLITS, COLUMNS = (tl.constexpr(each) for each in range(5))


class Schedule(NamedTuple):
    """A launch is `items` tasks in each of `lanes`. A lane is a KV head, and on the dense form a sequence too."""

    #: (sequences + 1, COLUMNS) for a ragged batch. If it is None, all have the same tiles and splits.
    shares: tl.tensor
    tiles: tl.tensor
    splits: tl.tensor
    items: tl.tensor
    lanes: tl.tensor
    #: So many lanes take turns, as their keys fit in the L2 cache together.
    together: tl.tensor


class Task(NamedTuple):
    sequence: Sequence
    #: A program without work has no rows.
    first_row: tl.tensor
    end_row: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    #: The number of its partial result, and the distance to that of the next split.
    part: tl.tensor
    part_step: tl.tensor


@triton.jit
def program_number() -> tl.tensor:
    """A long grid is folded into rows, and its last row may have programs to spare."""
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def find_task(problem: Problem, schedule: Schedule, program: tl.tensor, COUNTED: tl.constexpr, S: tl.constexpr) -> Task:
    """The items are all TASKS, or the first task of each of the SPLIT_TILES."""
    lanes, kv_heads = narrow(schedule.lanes), S.heads // S.group
    lane, item, idle = _lane_and_item(schedule, program)
    index, part = lane // kv_heads, item
    if schedule.shares is None:
        tiles, splits = narrow(schedule.tiles), narrow(schedule.splits)
    else:
        index = _last_reached(schedule.shares + COUNTED, COLUMNS, narrow(problem.step.sequences), item)
        own = schedule.shares + index.to(tl.int64) * COLUMNS
        item -= tl.load(own + COUNTED).to(tl.int32)
        count, splits = (tl.load(own + COLUMNS + COUNTED) - tl.load(own + COUNTED)).to(tl.int32), tl.load(own + SPLITS)
        splits, part = splits.to(tl.int32), tl.load(own + PARTS).to(tl.int32) + item
        tiles, idle = tl.maximum(count // splits if COUNTED == TASKS else count, 1), idle | (item >= count)

    # The tiles of one split are neighbours, so that all but the first find its keys in the L2 cache.
    split, tile = item // tiles, item % tiles
    if not S.selects:
        sequence = sequence_at(problem, index, lane % kv_heads, S)
        first_row, end_row = tile * S.rows, sequence.q_len * S.group
    else:
        sequence, first_row, end_row = _rows_of_one_token(problem, index, lane % kv_heads, tile, S)
    end_row = tl.where(idle, first_row, tl.minimum(end_row, first_row + S.rows))
    return Task(sequence, first_row, end_row, split, splits, part * lanes + lane, tiles * lanes)


@triton.jit
def _lane_and_item(schedule: Schedule, program: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Late rows see the most keys, so the last items start first."""
    items, lanes, together = narrow(schedule.items), narrow(schedule.lanes), narrow(schedule.together)
    number = tl.minimum(program, items * lanes - 1)
    first_lane = number // (together * items) * together
    width, rest = tl.minimum(together, lanes - first_lane), number - first_lane * items
    return first_lane + rest % width, items - 1 - rest // width, number < program


@triton.jit
def _rows_of_one_token(
    problem: Problem, index: tl.tensor, kv_head: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Each token selects its own keys, so a tile holds only heads."""
    tiles: tl.constexpr = (S.group + S.rows - 1) // S.rows
    token = tile // tiles
    if S.form != "dense":
        index = _last_reached(problem.step.cu_seqlens_q, 1, narrow(problem.step.sequences), token)
    sequence = sequence_at(problem, index, kv_head, S)
    if S.form != "dense":
        token -= sequence.q_start.to(tl.int32)
    first_row = token * S.group + tile % tiles * S.rows
    return sequence, first_row, tl.where((token >= 0) & (token < sequence.q_len), (token + 1) * S.group, first_row)


@triton.jit
def _last_reached(rising: tl.tensor, STRIDE: tl.constexpr, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The last of `count` entries that is at most `value`, or else the first."""
    index, end = value * 0, count
    while end - index > 1:
        middle = index + (end - index) // 2
        reached = tl.load(rising + middle.to(tl.int64) * STRIDE) <= value
        index, end = tl.where(reached, middle, index), tl.where(reached, end, middle)
    return index


@triton.jit
def find_block(
    problem: Problem,
    schedule: Schedule,
    offsets: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """For the backward pass, which splits nothing: a sequence, a block's start in it, and whether to work at all."""
    kv_heads: tl.constexpr = S.heads // S.group
    lane, block, idle = _lane_and_item(schedule, program_number())
    index = lane // kv_heads
    if offsets is not None:
        # Sequence s starts at item (its first row // BLOCK + s), so it may get one block too many, but no more.
        end = narrow(problem.step.sequences)
        while end - index > 1:
            middle = index + (end - index) // 2
            reached = tl.load(offsets + middle).to(tl.int64) * PER_TOKEN // BLOCK + middle <= block
            index, end = tl.where(reached, middle, index), tl.where(reached, end, middle)
        block -= index + (tl.load(offsets + index).to(tl.int64) * PER_TOKEN // BLOCK).to(tl.int32)
    first = block * BLOCK
    return sequence_at(problem, index, lane % kv_heads, S), first, ~idle & (first >= 0)
