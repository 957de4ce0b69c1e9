"""The two arguments that every kernel takes: the call's `Problem`, and the `Static` facts that it is compiled for."""

from typing import NamedTuple

import triton
import triton.language as tl

#: Positions are 32-bit, and a kernel adds a window's side to them.
MOST_ROWS = tl.constexpr((1 << 29) - 1)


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


@triton.jit
def within(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


class Axes(NamedTuple):
    """A tensor's three `opaque` strides, in units of its alignment."""

    #: Steps over a dense batch, a cache's pages, or a packed tensor's tokens.
    outer: tl.tensor
    token: tl.tensor
    head: tl.tensor


class Strides(NamedTuple):
    q: Axes
    k: Axes
    v: Axes
    #: The last axis of these two is contiguous.
    mask: Axes
    key_indices: Axes


class Step(NamedTuple):
    """Where the sequences lie. No value in these tensors is trusted, since a device plan checks none."""

    cu_seqlens_q: tl.tensor
    cu_seqlens_k: tl.tensor
    kv_lens: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor
    pages: tl.tensor
    #: As in the host's `Sizes`.
    sequences: tl.tensor
    tokens: tl.tensor
    keys: tl.tensor
    selected: tl.tensor
    #: The host's `RequestTable`s. It has checked these, but not always against the lengths.
    span_offsets: tl.tensor
    spans: tl.tensor
    tree_offsets: tl.tensor
    tree: tl.tensor


class Rules(NamedTuple):
    """The spec's numbers."""

    left: tl.tensor
    right: tl.tensor
    chunk: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor
    #: Dropout keeps a weight whose 32 random bits reach the threshold, and multiplies it by the boost.
    threshold: tl.tensor
    boost: tl.tensor


class Inputs(NamedTuple):
    """What differs between calls that look alike."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    mask: tl.tensor
    sinks: tl.tensor
    slopes: tl.tensor
    key_indices: tl.tensor
    #: With dropout, 64 random bits for each row.
    noise: tl.tensor
    #: Numbers, or tensors as `Static` says.
    k_scale: tl.tensor
    v_scale: tl.tensor


class Problem(NamedTuple):
    """What may change without compiling. Integers are `opaque`, and absent tensors are None."""

    inputs: Inputs
    strides: Strides
    step: Step
    rules: Rules


class Static(NamedTuple):
    """What a kernel is compiled for. No length is among it. The fields with defaults depend on the call."""

    form: str
    heads: int
    group: int
    #: A latent row is V and then `size` columns more. Otherwise `size` is all of K.
    latent: bool
    size: int
    size_v: int
    #: The two sizes, as powers of two.
    padded: int
    padded_v: int
    #: Every row of q, and of K and V, starts on a multiple of this many elements.
    q_alignment: int
    kv_alignment: int
    has_left: bool
    has_right: bool
    has_chunk: bool
    has_softcap: bool
    #: Scores stay unscaled until exp2, where one fused multiply-add scales and shifts them.
    folded: bool
    #: The cache is e4m3 and arrives as bytes, because the card has no such type.
    e4m3_bytes: bool
    page_size: int = 0
    #: The strides along the head size. Only a cache can have another than 1, because it is never copied.
    k_step: int = 1
    v_step: int = 1
    #: The stride along a row of the page table, which a device plan never copies either.
    table_step: int = 1
    #: A stride within a tile needs 64 bits, which makes each row's address twice as dear.
    far: bool = False
    #: "", "boolean" or "additive".
    mask: str = ""
    dropout: bool = False
    selects: bool = False
    with_lse: bool = False
    has_spans: bool = False
    has_tree: bool = False
    #: The stride of each scale's tensor, or -1 where it is a number.
    k_scale_step: int = -1
    v_scale_step: int = -1
    #: The tile. A row is one query head of one token; the heads of a group are neighbours.
    rows: int = 0
    keys: int = 0
