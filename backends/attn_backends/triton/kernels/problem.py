"""The two arguments that every kernel takes: the call's `Problem`, and the `Static` facts that it is compiled for."""

from typing import NamedTuple

import triton
import triton.language as tl


def opaque(number: int) -> int:
    """Hides a length or a stride from Triton, so that changing it never compiles anything.

    Triton compiles anew when an integer in a tuple becomes 1, a multiple of 16, or 64 bits wide. These are
    always odd, and always 64 bits wide.
    """
    return 2 * number + (1 << 32) + 1


@triton.jit
def wide(number: tl.tensor) -> tl.tensor:
    """Undoes `opaque`. Offsets stay 64 bits wide, because a cache may hold more than 2^31 elements."""
    return (number - (1 << 32)) >> 1


@triton.jit
def narrow(number: tl.tensor) -> tl.tensor:
    return wide(number).to(tl.int32)


class View(NamedTuple):
    """A tensor and three `opaque` strides, in units of its alignment."""

    data: tl.tensor
    #: Steps over a dense batch, a cache's pages, or a packed tensor's tokens.
    outer: tl.tensor
    token: tl.tensor
    head: tl.tensor


class Problem(NamedTuple):
    """What may change from call to call. Integers are `opaque`, and absent tensors are None."""

    q: View
    k: View
    v: View
    #: Its keys are contiguous.
    mask: View
    sinks: tl.tensor
    slopes: tl.tensor
    cu_seqlens_q: tl.tensor
    cu_seqlens_k: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor
    sequences: tl.tensor
    #: On the dense form alone.
    q_len: tl.tensor
    kv_len: tl.tensor
    left: tl.tensor
    right: tl.tensor
    chunk: tl.tensor
    #: With the cache's k_scale folded in.
    scale: tl.tensor
    softcap: tl.tensor
    v_scale: tl.tensor


class Static(NamedTuple):
    """What a kernel is compiled for. No length is among it."""

    form: str
    heads: int
    group: int
    size: int
    size_v: int
    #: The two head sizes, as powers of two.
    padded: int
    padded_v: int
    page_size: int
    #: Every row of q, and of K and V, starts on a multiple of this many elements.
    q_alignment: int
    kv_alignment: int
    #: The strides along the head size. Only a cache can have another than 1, because it is never copied.
    k_step: int
    v_step: int
    #: The stride along a row of the page table, which a device plan never copies either.
    table_step: int
    #: A stride within a tile needs 64 bits, which makes each row's address twice as dear.
    far: bool
    has_left: bool
    has_right: bool
    has_chunk: bool
    has_softcap: bool
    #: "", "boolean" or "additive".
    mask: str
    #: Scores stay unscaled until exp2, where one fused multiply-add scales and shifts them.
    folded: bool
    #: The cache is e4m3 and arrives as bytes, because the card has no such type.
    e4m3_bytes: bool
    #: The tile. A row is one query head of one token; the heads of a group are neighbours.
    rows: int
    keys: int
