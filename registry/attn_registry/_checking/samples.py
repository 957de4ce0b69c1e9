"""Seeded inputs for a spec, chosen so that a dropped option shows even in bfloat16."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._data.findings import Extent
from .._data.options import CALL_OPTIONS, PLAN_OPTIONS, TENSOR_OPTIONS
from .._data.spec import Spec
from .._select.assess import Assessment
from .._select.cache_layout import CacheLayout, agree_on_cache
from ..toolkit._dtypes import TORCH_DTYPES


@dataclass
class Sample:
    """The inputs of one call, which is `attn(q, k, v, attn.plan(**step), **options)`.

    Attributes:
        q: The queries.
        k: The keys, or their cache.
        v: The values, or their cache.
        step: The keywords of `plan`. There are none on the dense form.
        options: The keywords of the call.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    step: dict[str, Any]
    options: dict[str, Any]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """q, k, v and the options that are tensors, by name."""
        named = {"q": self.q, "k": self.k, "v": self.v, **self.options}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


@dataclass
class _Source:
    """Draws on the CPU from its own generator, so that every device gets the same values and no seed is touched."""

    spec: Spec
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    device: torch.device
    strided: bool
    additive_mask: bool
    generator: torch.Generator = dataclasses.field(default_factory=lambda: torch.Generator().manual_seed(0))

    def tensor(self, values: Tensor | Sequence[float], dtype: str) -> Tensor:
        return torch.as_tensor(values, dtype=TORCH_DTYPES[dtype], device="cpu")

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
    assessment: Assessment,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    strided: bool = False,
    additive_mask: bool = False,
    cache_order: str | None = None,
) -> Sample:
    """On the dense form, the sequences are the batch, and must have equal lengths."""
    spec = assessment.setup.spec
    device = torch.device(assessment.setup.platform.device)
    source = _Source(spec, q_lens, kv_lens, device, strided, additive_mask or "bias_grad" in spec.needs)
    q_axes = (len(q_lens), q_lens[0]) if spec.form == "dense" else (sum(q_lens),)
    q = source.normal(*q_axes, spec.num_heads, spec.head_size)
    if spec.kv_dtype:
        # Exact in fp8, so that a kernel which rounds the query is checked on the rest.
        q = q.to(TORCH_DTYPES[spec.kv_dtype]).float()
    options = _call_options(source)
    step: dict[str, Any] = {"cu_seqlens_q": _offsets(q_lens)} if spec.form in ("varlen", "prefill") else {}

    if spec.paged:
        layout = agree_on_cache([[assessment]])
        fixed_order = bool(assessment.capability and assessment.capability.cache_orders)
        layout = dataclasses.replace(layout, order=cache_order or layout.order)
        k, v, table = _cache(source, layout, kv_lens, fixed_order)
        step |= {"page_table": table, "kv_lens": list(kv_lens)}
    else:
        kv_axes = (len(kv_lens), kv_lens[0]) if spec.form == "dense" else (sum(kv_lens),)
        k, v = (
            source.place(source.normal(*kv_axes, spec.num_kv_heads, size), spec.dtype)
            for size in (spec.head_size, spec.head_size_v)
        )
        step |= {"cu_seqlens_k": _offsets(kv_lens)} if spec.form == "varlen" else {}
    step |= {each.name: each.sample(source) for each in PLAN_OPTIONS if each.feature in spec.needs}

    sample = Sample(source.place(q, spec.dtype), k, v, step, options)
    gradients = {each.keyword: each.gradient for each in TENSOR_OPTIONS}
    for name, tensor in sample.tensors.items():
        if tensor.is_floating_point() and gradients.get(name, "grad") in spec.needs:
            tensor.requires_grad_()
    return sample


def sample_extent(spec: Spec, sample: Sample, q_lens: Sequence[int], kv_lens: Sequence[int]) -> Extent:
    num_pages, page_size = sample.k.shape[:2] if spec.paged else (None, None)
    mask = sample.options.get("mask")
    return Extent(
        q_lens=tuple(q_lens),
        kv_lens=tuple(kv_lens),
        page_size=page_size,
        num_pages=num_pages,
        mask_shape=None if mask is None else tuple(mask.shape),
        additive_mask=mask is not None and mask.is_floating_point(),
    )


def _call_options(source: _Source) -> dict[str, Any]:
    options = {}
    for option in CALL_OPTIONS:
        if option.feature is None or option.feature in source.spec.needs:
            value = option.sample(source)
            if isinstance(value, Tensor):
                options[option.keyword] = value.to(source.device)
            elif value != option.off:
                options[option.name] = value
    return options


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
    for cache in layout.allocate(len(used), source.device)[: 1 if layout.latent else 2]:
        values = source.normal(*cache.shape)
        values = values.where(used, 100.0 if layout.needs_zeroed else torch.nan)
        caches.append(source.place(values, layout.dtype) if source.strided and not fixed_order else cache.copy_(values))
    return caches[0], caches[0][..., : layout.head_size_v] if layout.latent else caches[1], table


def _offsets(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]
