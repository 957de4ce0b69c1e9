"""From a program's number to its sequence, and from rows and keys to their values."""

from typing import NamedTuple

import triton
import triton.language as tl

from .problem import Problem, View, narrow, wide


class Sequence(NamedTuple):
    index: tl.tensor
    kv_head: tl.tensor
    #: Its first query and key, among all of the batch.
    q_start: tl.tensor
    kv_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor


class Rows(NamedTuple):
    token: tl.tensor
    head: tl.tensor
    #: Rows past the sequence's end repeat its last token, so that they can be loaded without a mask.
    real: tl.tensor
    #: The row's place in a contiguous (tokens, heads) tensor.
    place: tl.tensor


@triton.jit
def find_block(
    problem: Problem,
    offsets: tl.tensor,
    length: tl.tensor,
    program: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A program's sequence, and its block there. On the packed forms, a sequence may get one block too many."""
    if offsets is None:
        blocks = tl.cdiv(narrow(length) * PER_TOKEN, BLOCK)
        index, block = program // blocks, program % blocks
    else:
        # Sequence s starts at program (its first row // BLOCK + s), so a ragged batch launches no idle grid.
        index, end = program * 0, narrow(problem.sequences)
        while end - index > 1:
            middle = (index + end) // 2
            reached = tl.load(offsets + middle).to(tl.int64) * PER_TOKEN // BLOCK + middle <= program
            index, end = tl.where(reached, middle, index), tl.where(reached, end, middle)
        block = program - index - (tl.load(offsets + index).to(tl.int64) * PER_TOKEN // BLOCK).to(tl.int32)
    return index, block


@triton.jit
def sequence_at(problem: Problem, index: tl.tensor, kv_head: tl.tensor, S: tl.constexpr) -> Sequence:
    if S.form == "dense":
        q_len, kv_len = narrow(problem.q_len), narrow(problem.kv_len)
        q_start, kv_start = index.to(tl.int64) * q_len, index.to(tl.int64) * kv_len
    else:
        q_start, kv_start = tl.load(problem.cu_seqlens_q + index), tl.load(problem.cu_seqlens_k + index)
        q_len = tl.load(problem.cu_seqlens_q + index + 1) - q_start
        kv_len = tl.load(problem.cu_seqlens_k + index + 1) - kv_start
    return Sequence(index.to(tl.int64), kv_head, q_start.to(tl.int64), kv_start.to(tl.int64), q_len, kv_len)


@triton.jit
def rows_from(sequence: Sequence, first: tl.tensor, S: tl.constexpr) -> Rows:
    row = first + tl.arange(0, S.rows)
    token = tl.minimum(row // S.group, sequence.q_len - 1)
    head = sequence.kv_head * S.group + row % S.group
    return Rows(token, head, row < sequence.q_len * S.group, (sequence.q_start + token) * S.heads + head)


@triton.jit
def load_rows(starts: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    offset = column if STEP == 1 else column.to(tl.int64) * STEP
    if SIZE == PADDED:
        values = tl.load(starts[:, None] + offset)
    else:
        values = tl.load(starts[:, None] + offset, mask=column < SIZE, other=0.0)
    return values


@triton.jit
def store_rows(data: tl.tensor, place: tl.tensor, real: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    """Into a contiguous tensor."""
    column = tl.arange(0, values.shape[1])[None, :]
    inside = real[:, None] & (column < SIZE)
    tl.store(data + place[:, None] * SIZE + column, values.to(data.dtype.element_ty), mask=inside)


@triton.jit
def load_queries(problem: Problem, sequence: Sequence, rows: Rows, S: tl.constexpr) -> tl.tensor:
    q = problem.q
    outer = sequence.index if S.form == "dense" else sequence.q_start
    base = q.data + outer * wide(q.outer) * S.q_alignment
    offset = _times(rows.token, q.token, S) + _times(rows.head, q.head, S)
    return load_rows(base + offset * S.q_alignment, S.size, S.padded, 1)


@triton.jit
def load_keys(problem: Problem, sequence: Sequence, key: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """K and V, in the query's dtype."""
    if S.page_size:
        # Unsigned division needs no correction for the sign.
        page, token = key.to(tl.uint32) // S.page_size, key.to(tl.uint32) % S.page_size
        column = page.to(tl.int32) if S.table_step == 1 else page.to(tl.int64) * S.table_step
        outer = tl.load(problem.page_table + sequence.index * wide(problem.table_stride) + column)
    else:
        outer = sequence.index if S.form == "dense" else sequence.kv_start
        token = key
    k = load_rows(_starts(problem.k, outer, token, sequence.kv_head, S), S.size, S.padded, S.k_step)
    v = load_rows(_starts(problem.v, outer, token, sequence.kv_head, S), S.size_v, S.padded_v, S.v_step)
    if S.e4m3_bytes:
        k, v = _from_e4m3(k), _from_e4m3(v)
    return k.to(problem.q.data.dtype.element_ty), v.to(problem.q.data.dtype.element_ty)


@triton.jit
def _starts(view: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """What all rows share is summed apart, so that it leaves the loop."""
    shared, offset = head * wide(view.head), _times(token, view.token, S)
    if S.page_size:
        offset += _times(outer, view.outer, S)
    else:
        shared += outer * wide(view.outer)
    return view.data + shared * S.kv_alignment + offset * S.kv_alignment


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A 64-bit product, which from two 32-bit factors is one instruction."""
    return index.to(tl.uint32).to(tl.int64) * (wide(stride) if S.far else wide(stride) & 0xFFFFFFFF)


@triton.jit
def _from_e4m3(byte: tl.tensor) -> tl.tensor:
    """Moved into a float16's fields, the bits mean the same but for the exponent's bias, subnormals included."""
    bits = byte.to(tl.uint16)
    return (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
