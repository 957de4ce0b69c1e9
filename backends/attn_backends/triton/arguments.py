"""From a call to the kernels' arguments."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_registry import AttentionError, Setup, Spec
from attn_registry.toolkit import Batch, Call, aligned

from .kernels.problem import MOST_ROWS, Axes, Inputs, Problem, Rules, Static, Step, Strides, opaque
from .tiles import padded

_MOST_ROWS: int = MOST_ROWS.value
INT32_MAX = (1 << 31) - 1
_FAR = opaque(1 << 31)
# isinstance is slow to find that something is no tensor.
_NO_TENSORS = {type(None), float, int}
_NO_AXES = Axes(*[opaque(0)] * 3)


class Sizes(NamedTuple):
    sequences: int
    #: The length of q's axis of tokens. And of k's, or the keys that a row of the page table can hold.
    tokens: int
    keys: int
    #: Bounds on one sequence.
    max_q_len: int
    max_kv_len: int
    #: The entries in a row of `key_indices`.
    selected: int = 0


class Layout(NamedTuple):
    """All that calls with one `signature` and one plan share. It holds none of their tensors."""

    strides: Strides
    step: Step
    rules: Rules
    #: The tile is still to be filled in.
    static: Static
    sizes: Sizes

    @property
    def lanes(self) -> int:
        """As in `Schedule`."""
        static = self.static
        return int(static.heads // static.group * (self.sizes.sequences if static.form == "dense" else 1))

    def problem(self, inputs: Inputs) -> Problem:
        return Problem(inputs, self.strides, self.step, self.rules)


class Arguments:
    def __init__(self, setup: Setup) -> None:
        self._spec, self._rules, self.static = setup.spec, _rules(setup.spec), static_of(setup)

    def inputs(self, call: Call) -> Inputs:
        """Copies only what a kernel cannot read in place, and never a cache."""
        static, k, v = self.static, call.k, call.v
        q = aligned(call.q, static.q_alignment)
        if static.e4m3_bytes:
            k, v = k.view(torch.uint8), v.view(torch.uint8)
        elif static.form in ("dense", "varlen"):
            k, v = aligned(k, static.kv_alignment), aligned(v, static.kv_alignment)
        mask, sinks, slopes, indices = call.mask, call.sinks, call.alibi_slopes, call.key_indices
        return Inputs(
            q,
            k,
            v,
            None if mask is None else _readable_mask(mask, k.shape[1]),
            None if sinks is None else sinks.contiguous(),
            None if slopes is None else slopes.contiguous(),
            indices if indices is None or indices.stride(-1) == 1 else indices.contiguous(),
            # torch's generator draws them, so that its seed, checkpointing and CUDA graphs all work as usual.
            q.new_empty(q.shape[:-1], dtype=torch.int64).random_() if call.dropout else None,
            call.k_scale if call.k_scales is None else call.k_scales,
            call.v_scale if call.v_scales is None else call.v_scales,
        )

    def layout(self, inputs: Inputs, batch: Batch | None, with_lse: bool = False) -> Layout:
        static, q, k = self._static_for(inputs, batch), inputs.q, inputs.k
        if batch is None or static.form == "dense":
            sizes = Sizes(len(q), q.shape[1], k.shape[1], q.shape[1], k.shape[1])
        else:
            keys = min(batch.device.page_table.shape[1] * static.page_size, _MOST_ROWS) if static.page_size else len(k)
            sizes = Sizes(batch.size, len(q), keys, min(batch.max_q_len, len(q)), batch.max_kv_len)
        if static.selects:
            sizes = sizes._replace(selected=inputs.key_indices.shape[-1])
        _check_sizes(sizes, static.group)

        strides = _strides(inputs, static)
        within_tile = *strides.q[1:], *(each for axes in strides[1:3] for each in axes[0 if static.page_size else 1 :])
        static = static._replace(far=max(within_tile) >= _FAR, with_lse=with_lse)
        return Layout(strides, _step(batch, sizes, len(k), static), self._rules, static, sizes)

    def _static_for(self, inputs: Inputs, batch: Batch | None) -> Static:
        static, k, v, mask = self.static, inputs.k, inputs.v, inputs.mask
        if batch is not None:
            static = static._replace(has_spans=batch.span_table is not None, has_tree=batch.tree_table is not None)
        if batch is not None and self._spec.paged:
            table = batch.device.page_table
            static = static._replace(table_step=table.stride(1) if table.shape[1] > 1 else 1)
            alignment = math.gcd(16 // k.element_size(), *k.stride()[:3], *v.stride()[:3])
            static = static._replace(
                page_size=k.shape[1], kv_alignment=alignment, k_step=k.stride(3), v_step=v.stride(3)
            )
        kind = "" if mask is None else "boolean" if mask.dtype == torch.uint8 else "additive"
        k_step, v_step = (each.stride(0) if isinstance(each, Tensor) else -1 for each in inputs[-2:])
        return static._replace(
            mask=kind,
            folded=static.folded and kind != "additive" and inputs.slopes is None,
            dropout=inputs.noise is not None,
            selects=inputs.key_indices is not None,
            k_scale_step=k_step,
            v_scale_step=v_step,
        )


def signature(inputs: Inputs) -> Hashable:
    """All of the inputs that a `Layout` reads, or that Triton compiles for."""
    q, k, v, *others = inputs
    optional = [
        None if type(each) in _NO_TENSORS else (each.dtype, each.shape, each.stride(), each.data_ptr() & 15)
        for each in others
    ]
    return (
        q.shape, k.shape, q.stride(), k.stride(), v.stride(),
        q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15, *optional,
    )  # fmt: skip


def kinds(*arguments: Any) -> Hashable:
    """What Triton compiles for, in each of these tensors. Our numbers are all alike to it."""
    return tuple([None if type(each) in _NO_TENSORS else (each.dtype, each.data_ptr() & 15) for each in arguments])


class BlockMap(NamedTuple):
    """A tensor descriptor, less the address."""

    fields: dict[str, Any]

    def of(self, tensor: Tensor) -> Any:
        """For a tensor with the first one's `signature`, so the constructor's slow checks would pass again."""
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(self.fields, base=tensor)
        return descriptor


def block_map(tensor: Tensor, keys: int) -> BlockMap | None:
    """For blocks of `keys` rows of one head of K or V. None if the copy engine cannot address the tensor."""
    whole = (tensor if tensor.ndim == 4 else tensor[None]).transpose(1, 2)
    steps = [stride * tensor.element_size() for stride in whole.stride()[:3]]
    if (
        whole.stride(3) != 1
        or tensor.data_ptr() % 16
        or not all(0 < step < 1 << 40 and step % 16 == 0 for step in steps)
    ):
        return None
    checked = TensorDescriptor(tensor, [*whole.shape], [*whole.stride()], [1, 1, keys, padded(tensor.shape[-1])])
    return BlockMap(vars(checked) | {"base": None})


def _rules(spec: Spec) -> Rules:
    pattern = spec.pattern
    return Rules(
        left=opaque(min(pattern.left or 0, 2 * _MOST_ROWS)),
        right=opaque(min(pattern.right or 0, 2 * _MOST_ROWS)),
        chunk=opaque(min(pattern.chunk or 0, _MOST_ROWS + 1)),
        scale=spec.softmax_scale,
        softcap=spec.softcap or 1.0,
        threshold=opaque(int(spec.dropout * 2**32)),
        boost=1 / (1 - spec.dropout),
    )


def static_of(setup: Setup) -> Static:
    spec, platform = setup.spec, setup.platform
    has_e4m3 = platform.sm >= 89 if platform.sm else platform.arch == "gfx950"
    size = spec.head_size - spec.head_size_v if spec.latent else spec.head_size
    return Static(
        form=spec.form,
        heads=spec.num_heads,
        group=spec.group_size,
        latent=spec.latent,
        size=size,
        size_v=spec.head_size_v,
        padded=padded(size),
        padded_v=padded(spec.head_size_v),
        q_alignment=math.gcd(spec.head_size, 8),
        kv_alignment=math.gcd(spec.head_size, spec.head_size_v, 8),
        has_left=spec.pattern.left is not None,
        has_right=spec.pattern.right is not None,
        has_chunk=spec.pattern.chunk is not None,
        has_softcap=spec.softcap is not None,
        folded=spec.softcap is None and spec.softmax_scale > 0,
        e4m3_bytes=spec.kv_dtype == "fp8_e4m3" and not has_e4m3,
    )


def _step(batch: Batch | None, sizes: Sizes, pages: int, static: Static) -> Step:
    indices = None if batch is None or static.form == "dense" else batch.device
    paged = indices if static.page_size else None
    span_offsets, spans = (batch and batch.span_table) or (None, None)
    tree_offsets, tree = (batch and batch.tree_table) or (None, None)
    return Step(
        cu_seqlens_q=indices and indices.cu_seqlens_q,
        cu_seqlens_k=None if paged else indices and indices.cu_seqlens_k,
        kv_lens=paged and paged.kv_lens,
        page_table=paged and paged.page_table,
        table_stride=opaque(paged.page_table.stride(0) if paged else 0),
        sequences=opaque(sizes.sequences),
        tokens=opaque(min(sizes.tokens, INT32_MAX)),
        keys=opaque(min(sizes.keys, INT32_MAX)),
        pages=opaque(min(pages, INT32_MAX)),
        selected=opaque(sizes.selected),
        span_offsets=span_offsets,
        spans=spans,
        tree_offsets=tree_offsets,
        tree=tree,
    )


def _check_sizes(sizes: Sizes, group: int) -> None:
    q_len, kv_len = sizes.max_q_len, max(sizes.max_kv_len, sizes.selected)
    if max(q_len * group, kv_len) > _MOST_ROWS:
        raise AttentionError(
            f"A sequence has {q_len:,} queries in groups of {group} over {kv_len:,} keys, and triton takes "
            f"{_MOST_ROWS:,} of each. Split it, and join the parts with merge_attention."
        )


def _strides(inputs: Inputs, static: Static) -> Strides:
    def axes(tensor: Tensor, alignment: int) -> Axes:
        strides = tensor.stride()
        return Axes(*(opaque(strides[axis] // alignment) for axis in (0, -3, -2)))

    mask, indices, mask_axes, index_axes = inputs.mask, inputs.key_indices, _NO_AXES, _NO_AXES
    if mask is not None:
        mask_axes = Axes(*(opaque(mask.stride(axis) if mask.shape[axis] > 1 else 0) for axis in (0, 2, 1)))
    if indices is not None:
        index_axes = Axes(opaque(indices.stride(0)), opaque(indices.stride(-2)), opaque(0))
    k, v = (axes(each, static.kv_alignment) for each in (inputs.k, inputs.v))
    return Strides(axes(inputs.q, static.q_alignment), k, v, mask_axes, index_axes)


def _readable_mask(mask: Tensor, kv_len: int) -> Tensor:
    if mask.shape[3] != kv_len or (kv_len > 1 and mask.stride(3) != 1):
        once = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
        mask = once.expand(*once.shape[:3], kv_len).contiguous()
    return mask.view(torch.uint8) if mask.dtype == torch.bool else mask
