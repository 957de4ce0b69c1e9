"""Seeded inputs for a spec, chosen so that a dropped option shows even in bfloat16."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._data.spec import Spec
from .._select.assess import Assessment
from .._select.cache_layout import CacheLayout, agree_on_cache
from .dtypes import TORCH_DTYPES


@dataclass
class Sample:
    """The call is `attn(q, k, v, attn.plan(**step), **options)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    step: dict[str, Any]
    options: dict[str, Any]

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {"q": self.q, "k": self.k, "v": self.v, **self.options}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


class _Source:
    """Draws on the CPU from its own generator, so that every device gets the same values and no seed is touched."""

    def __init__(self, spec: Spec, device: torch.device, strided: bool) -> None:
        self.spec, self.device, self.strided = spec, device, strided
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu")

    def place(self, values: Tensor, dtype: str) -> Tensor:
        """Strided: heads before tokens in memory, with NaN in gaps between the rows."""
        values = values.to(TORCH_DTYPES[dtype])
        if not self.strided:
            return values.to(self.device)
        *outer, tokens, heads, size = values.shape
        wide = torch.full((*outer, heads, tokens + 1, size + 16), torch.nan, device="cpu").to(self.device, values.dtype)
        return wide[..., 1:, :size].transpose(-2, -3).copy_(values)


def make_sample(
    pick: Assessment,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    strided: bool = False,
    additive_mask: bool = False,
    cache_order: str | None = None,
) -> Sample:
    """On the dense form, the sequences are the batch, and must have equal lengths."""
    spec = pick.setup.spec
    source = _Source(spec, torch.device(pick.setup.platform.device), strided)
    q_axes = (len(q_lens), q_lens[0]) if spec.form == "dense" else (sum(q_lens),)
    q = source.normal(*q_axes, spec.num_heads, spec.head_size)
    if spec.kv_dtype:
        # Exact in fp8, so that a kernel which rounds the query is judged on the rest.
        q = q.to(TORCH_DTYPES[spec.kv_dtype]).float()
    options = _options(source, q_lens, kv_lens, additive_mask)
    step: dict[str, Any] = {"cu_seqlens_q": _offsets(q_lens)} if spec.form in ("varlen", "prefill") else {}

    if spec.paged:
        layout = agree_on_cache([[pick]])
        fixed_order = bool(pick.capability and pick.capability.cache_orders)
        layout = dataclasses.replace(layout, order=cache_order or layout.order)
        k, v, table = _cache(source, layout, kv_lens, fixed_order)
        step |= {"page_table": table, "kv_lens": list(kv_lens)}
        if "multi_item" in spec.needs:
            # After a prefix of half the request: an empty item, a short one, and a long one.
            step["delimiters"] = [[at for at in (n // 2, n // 2 + 1, n // 2 + 5) if at < n] for n in kv_lens]
    else:
        kv_axes = (len(kv_lens), kv_lens[0]) if spec.form == "dense" else (sum(kv_lens),)
        k, v = (
            source.place(source.normal(*kv_axes, spec.num_kv_heads, size), spec.dtype)
            for size in (spec.head_size, spec.head_size_v)
        )
        step |= {"cu_seqlens_k": _offsets(kv_lens)} if spec.form == "varlen" else {}

    sample = Sample(source.place(q, spec.dtype), k, v, step, options)
    for name, tensor in sample.tensors.items():
        if tensor.is_floating_point() and ("bias_grad" if name in ("mask", "alibi_slopes") else "grad") in spec.needs:
            tensor.requires_grad_()
    return sample


def mask_shape(spec: Spec, q_lens: Sequence[int], kv_lens: Sequence[int], additive: bool) -> tuple[int, ...]:
    return len(q_lens), spec.num_heads if additive else 1, q_lens[0], kv_lens[0]


def _options(source: _Source, q_lens: Sequence[int], kv_lens: Sequence[int], additive_mask: bool) -> dict[str, Any]:
    spec, heads = source.spec, source.spec.num_heads
    tensors = {}
    if "mask" in spec.needs:
        additive = additive_mask or "bias_grad" in spec.needs
        keep = source.normal(*mask_shape(spec, q_lens, kv_lens, additive)) > -0.5
        keep[:, :, 1:2] = False
        bias = source.normal(*keep.shape).masked_fill(~keep, -torch.inf).to(TORCH_DTYPES[spec.dtype])
        tensors["mask"] = bias if additive else keep
    if "sinks" in spec.needs:
        tensors["sinks"] = source.normal(heads) + 2
    if "alibi" in spec.needs:
        # The slopes of the ALiBi paper, which are the only ones that some kernels have.
        tensors["alibi_slopes"] = 2 ** (-8 * torch.arange(1, heads + 1, device="cpu") / heads)
    options: dict[str, Any] = {name: tensor.to(source.device) for name, tensor in tensors.items()}
    options |= {"k_scale": 0.5, "v_scale": 1.5} if spec.kv_dtype else {}
    return options | ({"return_lse": True} if "lse" in spec.needs else {})


def _cache(
    source: _Source, layout: CacheLayout, kv_lens: Sequence[int], fixed_order: bool
) -> tuple[Tensor, Tensor, list[list[int]]]:
    """Pages are shuffled. Page 0 and the slots past each request hold NaN, unless the backend needs them clean."""
    size = layout.page_size
    counts = [-(-length // size) for length in kv_lens]
    ids = iter((torch.randperm(sum(counts), generator=source.generator, device="cpu") + 1).tolist())
    table = [[next(ids) if at < count else -1 for at in range(max(counts) + 1)] for count in counts]
    used = torch.zeros(sum(counts) + 1, size, 1, 1, dtype=torch.bool, device="cpu")
    for row, count, length in zip(table, counts, kv_lens, strict=True):
        for at, page in enumerate(row[:count]):
            used[page, : length - at * size] = True

    caches = []
    for cache in layout.allocate(len(used), source.device):
        values = source.normal(*cache.shape)
        values = values.where(used, 100.0 if layout.needs_zeroed else torch.nan)
        caches.append(source.place(values, layout.dtype) if source.strided and not fixed_order else cache.copy_(values))
    return caches[0], caches[1], table


def _offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]
