"""From a call to the kernels' arguments."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_registry import AttentionError, Setup, Spec
from attn_registry.toolkit import Call, aligned

from .kernels.problem import MOST_ROWS, Axes, Inputs, Problem, Rules, Static, Step, Strides, opaque
from .tiles import padded

_MOST_ROWS: int = MOST_ROWS.value
_INT32_MAX = (1 << 31) - 1
_FAR = opaque(1 << 31)
_NO_AXES = Axes(*[opaque(0)] * 3)


class Layout(NamedTuple):
    """All that calls with one `signature` and one plan share. It holds none of their tensors."""

    strides: Strides
    step: Step
    rules: Rules
    #: The tile is still to be filled in.
    static: Static
    sequences: int
    #: The lengths of q's and k's axes of tokens.
    tokens: int
    keys: int
    #: Bounds on one sequence.
    max_q_len: int
    max_kv_len: int
    #: The keys that each query selects, or None.
    selected: int | None

    def problem(self, inputs: Inputs) -> Problem:
        return Problem(inputs, self.strides, self.step, self.rules)


class Arguments:
    def __init__(self, setup: Setup) -> None:
        self._spec, self._rules, self.static = setup.spec, _rules(setup.spec), _static(setup)

    def inputs(self, call: Call) -> Inputs:
        """Copies only what a kernel cannot read in place, and never a cache."""
        static, k, v = self.static, call.k, call.v
        q = aligned(call.q, static.q_alignment)
        if static.e4m3_bytes:
            k, v = k.view(torch.uint8), v.view(torch.uint8)
        elif static.form in ("dense", "varlen"):
            k, v = aligned(k, static.kv_alignment), aligned(v, static.kv_alignment)
        mask, sinks, slopes, indices = call.mask, call.sinks, call.alibi_slopes, getattr(call, "key_indices", None)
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
            call.k_scale.contiguous() if isinstance(call.k_scale, Tensor) else call.k_scale,
            call.v_scale.contiguous() if isinstance(call.v_scale, Tensor) else call.v_scale,
        )

    def layout(self, inputs: Inputs, call: Call) -> Layout:
        spec, batch, q, k = self._spec, call.batch, inputs.q, inputs.k
        static, table = self._static_for(inputs), None
        if batch is None or spec.form == "dense":
            sequences, tokens, keys = len(q), q.shape[1], k.shape[1]
            indices, max_q_len, max_kv_len = None, tokens, keys
        else:
            sequences, tokens, keys = batch.size, len(q), len(k)
            indices, max_q_len, max_kv_len = batch.device, min(batch.max_q_len, tokens), batch.max_kv_len
            if spec.paged:
                table = indices.page_table
                static = static._replace(table_step=table.stride(1) if table.shape[1] > 1 else 1)
                keys = min(table.shape[1] * static.page_size, _MOST_ROWS)
        selected = None if inputs.key_indices is None else inputs.key_indices.shape[-1]
        _check_sizes(max_q_len, static.group, max(max_kv_len, selected or 0))

        strides = _strides(inputs, static)
        far = any(max(axes[1:] if axes is strides.q or not spec.paged else axes) >= _FAR for axes in strides[:3])
        step = Step(
            cu_seqlens_q=indices and indices.cu_seqlens_q,
            cu_seqlens_k=None if spec.paged else indices and indices.cu_seqlens_k,
            kv_lens=indices and indices.kv_lens if spec.paged else None,
            page_table=table,
            table_stride=opaque(0 if table is None else table.stride(0)),
            sequences=opaque(sequences),
            tokens=opaque(min(tokens, _INT32_MAX)),
            keys=opaque(min(keys, _INT32_MAX)),
            pages=opaque(min(len(k), _INT32_MAX)),
            selected=opaque(selected or 0),
        )
        sizes = sequences, tokens, keys, max_q_len, max_kv_len, selected
        return Layout(strides, step, self._rules, static._replace(far=far), *sizes)

    def _static_for(self, inputs: Inputs) -> Static:
        static, k, v, mask = self.static, inputs.k, inputs.v, inputs.mask
        if self._spec.paged:
            alignment = math.gcd(16 // k.element_size(), *k.stride()[:3], *v.stride()[:3])
            static = static._replace(page_size=k.shape[1], kv_alignment=alignment, k_step=k.stride(3), v_step=v.stride(3))
        kind = "" if mask is None else "boolean" if mask.dtype == torch.uint8 else "additive"
        k_scales, v_scales = (each.numel() if isinstance(each, Tensor) else 0 for each in inputs[-2:])
        return static._replace(
            mask=kind,
            folded=static.folded and kind != "additive" and inputs.slopes is None,
            dropout=inputs.noise is not None,
            selects=inputs.key_indices is not None,
            k_scales=k_scales,
            v_scales=v_scales,
        )


def signature(inputs: Inputs) -> Hashable:
    """All of the inputs that a `Layout` reads, or that Triton compiles for."""
    q, k, v, *others = inputs
    kinds = [
        (each.dtype, each.shape, each.stride(), each.data_ptr() & 15) if isinstance(each, Tensor) else None
        for each in others
    ]
    return (
        q.shape, k.shape, q.stride(), k.stride(), v.stride(),
        q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15, *kinds,
    )  # fmt: skip


class BlockMap(NamedTuple):
    """A tensor descriptor, less the address."""

    shape: list[int]
    strides: list[int]
    block: list[int]

    def of(self, tensor: Tensor) -> Any:
        return TensorDescriptor(tensor, *self)


def block_map(tensor: Tensor, keys: int) -> BlockMap | None:
    """For blocks of `keys` rows of one head of K or V. None if the copy engine cannot address the tensor."""
    whole = (tensor if tensor.ndim == 4 else tensor[None]).transpose(1, 2)
    steps = [stride * tensor.element_size() for stride in whole.stride()[:3]]
    if whole.stride(3) != 1 or tensor.data_ptr() % 16 or not all(0 < step < 1 << 40 and step % 16 == 0 for step in steps):
        return None
    return BlockMap([*whole.shape], [*whole.stride()], [1, 1, keys, padded(tensor.shape[-1])])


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


def _static(setup: Setup) -> Static:
    spec, platform = setup.spec, setup.platform
    has_e4m3 = platform.sm >= 89 if platform.sm else platform.arch == "gfx950"
    latent = getattr(spec, "latent", False)
    size = spec.head_size - spec.head_size_v * latent
    return Static(
        form=spec.form,
        heads=spec.num_heads,
        group=spec.group_size,
        latent=latent,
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


def _check_sizes(q_len: int, group: int, kv_len: int) -> None:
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
