"""From a sequence's number to its lengths, and from rows and keys to their values."""

from typing import NamedTuple

import triton
import triton.language as tl

from .problem import MOST_ROWS, Axes, Problem, narrow, wide, within


class Sequence(NamedTuple):
    """One sequence, under one KV head."""

    index: tl.tensor
    kv_head: tl.tensor
    #: Its first query and key, among all of the batch. A paged sequence has no first key.
    q_start: tl.tensor
    kv_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    #: The softmax's scale, times the cache's.
    scale: tl.tensor


class Rows(NamedTuple):
    token: tl.tensor
    head: tl.tensor
    #: Rows past the end repeat the last token, so that they can be loaded without a mask.
    real: tl.tensor
    #: The row's place in a contiguous (tokens, heads) tensor.
    place: tl.tensor


@triton.jit
def sequence_at(problem: Problem, index: tl.tensor, kv_head: tl.tensor, S: tl.constexpr) -> Sequence:
    """Whatever the index tensors hold, the sequence lies within q, and within k or its row of the page table."""
    step, outer = problem.step, index.to(tl.int64)
    if S.form == "dense":
        q_len, kv_len = narrow(step.tokens), narrow(step.keys)
        q_start, kv_start = outer * q_len, outer * kv_len
    else:
        q_start, q_len = _run_at(step.cu_seqlens_q + index, narrow(step.tokens), S.group)
        if S.page_size:
            kv_start, kv_len = outer * 0, within(tl.load(step.kv_lens + index), 0, narrow(step.keys))
        else:
            kv_start, kv_len = _run_at(step.cu_seqlens_k + index, narrow(step.keys), 1)
    scale = problem.rules.scale * cache_scale(problem.inputs.k_scale, kv_head, S.k_scale_step)
    return Sequence(outer, kv_head, q_start, kv_start, q_len, kv_len, scale)


@triton.jit
def _run_at(offsets: tl.tensor, total: tl.tensor, PER_TOKEN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = within(tl.load(offsets), 0, total)
    return start.to(tl.int64), tl.minimum(within(tl.load(offsets + 1), start, total) - start, MOST_ROWS // PER_TOKEN)


@triton.jit
def cache_scale(scale: tl.tensor, kv_head: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return scale if STEP < 0 else tl.load(scale + kv_head.to(tl.int64) * STEP)


@triton.jit
def rows_from(sequence: Sequence, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr) -> Rows:
    row = first + tl.arange(0, COUNT)
    token = tl.minimum(row // S.group, (end - 1) // S.group)
    head = sequence.kv_head * S.group + row % S.group
    return Rows(token, head, row < end, (sequence.q_start + token) * S.heads + head)


@triton.jit
def load_rows(
    starts: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr = 1, wanted: tl.tensor = None
) -> tl.tensor:
    """Padding, and the rows that are not `wanted`, are 0."""
    column = tl.arange(0, PADDED)[None, :]
    places = starts[:, None] + (column if STEP == 1 else column.to(tl.int64) * STEP)
    if wanted is not None:
        values = tl.load(places, mask=wanted[:, None] & (column < SIZE), other=0.0)
    elif SIZE == PADDED:
        values = tl.load(places)
    else:
        values = tl.load(places, mask=column < SIZE, other=0.0)
    return values


@triton.jit
def store_rows(data: tl.tensor, place: tl.tensor, real: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    """Into a contiguous tensor."""
    column = tl.arange(0, values.shape[1])[None, :]
    inside = real[:, None] & (column < SIZE)
    tl.store(data + place[:, None] * SIZE + column, values.to(data.dtype.element_ty), mask=inside)


@triton.jit
def query_starts(problem: Problem, sequence: Sequence, rows: Rows, S: tl.constexpr) -> tl.tensor:
    strides = problem.strides.q
    outer = sequence.index if S.form == "dense" else sequence.q_start
    base = problem.inputs.q + outer * wide(strides.outer) * S.q_alignment
    return base + (_times(rows.token, strides.token, S) + _times(rows.head, strides.head, S)) * S.q_alignment


@triton.jit
def load_keys(
    problem: Problem, sequence: Sequence, key: tl.tensor, S: tl.constexpr, wanted: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """K and V, in the query's dtype. Of a latent K, only the columns after V."""
    inputs, strides = problem.inputs, problem.strides
    outer, token = _slot(problem, sequence, key, S)
    k_starts = _starts(inputs.k, strides.k, outer, token, sequence.kv_head, S)
    if S.latent:
        v_starts, k_starts = k_starts, k_starts + S.size_v * S.k_step
    else:
        v_starts = _starts(inputs.v, strides.v, outer, token, sequence.kv_head, S)
    k = load_rows(k_starts, S.size, S.padded, S.k_step, wanted)
    v = load_rows(v_starts, S.size_v, S.padded_v, S.v_step, wanted)
    if S.e4m3_bytes:
        k, v = _from_e4m3(k), _from_e4m3(v)
    return k.to(inputs.q.dtype.element_ty), v.to(inputs.q.dtype.element_ty)


@triton.jit
def copy_keys(
    problem: Problem, sequence: Sequence, first: tl.tensor, k_map: tl.tensor, v_map: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One whole block of K and V, through tensor descriptors of (batch or pages, heads, tokens, head size)."""
    outer, token = _slot(problem, sequence, first, S)
    if S.form == "varlen":
        outer, token = outer * 0, outer + token
    at = [outer.to(tl.int32), sequence.kv_head, token.to(tl.int32), 0]
    return k_map.load(at).reshape(S.keys, S.padded), v_map.load(at).reshape(S.keys, S.padded_v)


@triton.jit
def _slot(problem: Problem, sequence: Sequence, key: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A key's place along the outer axis, and along the tokens."""
    step = problem.step
    if S.page_size:
        # Unsigned division needs no correction for the sign, and an unsigned minimum catches negative ids too.
        page, token = key.to(tl.uint32) // S.page_size, key.to(tl.uint32) % S.page_size
        column = page.to(tl.int32) if S.table_step == 1 else page.to(tl.int64) * S.table_step
        given = tl.load(step.page_table + sequence.index * wide(step.table_stride) + column)
        outer = tl.minimum(given.to(tl.uint32), (wide(step.pages) - 1).to(tl.uint32))
    else:
        outer, token = sequence.index if S.form == "dense" else sequence.kv_start, key
    return outer, token


@triton.jit
def _starts(
    data: tl.tensor, strides: Axes, outer: tl.tensor, token: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """What all rows share is summed apart, so that it leaves the loop."""
    shared, offset = head * wide(strides.head), _times(token, strides.token, S)
    if S.page_size:
        offset += _times(outer, strides.outer, S)
    else:
        shared += outer * wide(strides.outer)
    return data + shared * S.kv_alignment + offset * S.kv_alignment


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A 64-bit product, which from two 32-bit factors is one instruction."""
    return index.to(tl.uint32).to(tl.int64) * (wide(stride) if S.far else wide(stride) & 0xFFFFFFFF)


@triton.jit
def _from_e4m3(byte: tl.tensor) -> tl.tensor:
    """Moved into a float16's fields, the bits mean the same but for the exponent's bias, subnormals included."""
    bits = byte.to(tl.uint16)
    return (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
