"""Calls over a range of sizes, for a kernel that compiles anew as the sizes grow."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_registry import Spec
from attn_registry.toolkit import Call, Kernel, dense_batch

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_MOST_TOKENS = 8192


def climb(kernel: Kernel) -> None:
    """Runs each size, and its backward pass if the spec needs gradients."""
    for call in (_call(kernel.spec, kernel.device, *sizes) for sizes in _sizes(kernel.spec)):
        results = [each for each in kernel.run(call) if each is not None and each.requires_grad]
        if results:
            torch.autograd.grad(results, call.q, [torch.zeros_like(each) for each in results])


def _sizes(spec: Spec) -> Iterator[tuple[int, int, int]]:
    """Sequences, queries and keys. A tile has 128 rows, which are queries times the heads of a group."""
    by_rows = (max(1, rows // spec.group_size) for rows in (8, 32, 128, 256))
    for q_len in (1,) if spec.form == "decode" else sorted({1, *by_rows, 128, 512, 4096}):
        for kv_len in sorted({max(q_len, 128), max(q_len, 2048), 65_536}):
            most = min(_MOST_TOKENS // q_len, 1024 if spec.paged else _MOST_TOKENS // kv_len)
            yield from ((size, q_len, kv_len) for size in sorted({1, min(most, 64), most}) if 0 < size <= most)


def _call(spec: Spec, device: torch.device, size: int, q_len: int, kv_len: int) -> Call:
    def zeros(*shape: int, dtype: str) -> Tensor:
        kind = _FP8.get(dtype) or getattr(torch, dtype)
        return torch.zeros(shape, dtype=kind, device=device, requires_grad="grad" in spec.needs)

    page_size = spec.page_size or 128
    rows, keys = ((size, q_len), (size, kv_len)) if spec.form == "dense" else ((size * q_len,), (size * kv_len,))
    keys = (1, page_size) if spec.paged else keys
    call = Call(
        zeros(*rows, spec.num_heads, spec.head_size, dtype=spec.dtype),
        zeros(*keys, spec.num_kv_heads, spec.head_size, dtype=spec.cache_dtype),
        zeros(*keys, spec.num_kv_heads, spec.head_size_v, dtype=spec.cache_dtype),
        sinks=zeros(spec.num_heads, dtype="float32") if "sinks" in spec.needs else None,
        return_lse="lse" in spec.needs,
        batch=None if spec.form == "dense" else dense_batch(size, q_len, kv_len, device),
    )
    if "tensor_scales" in spec.needs:
        call.k_scales = call.v_scales = torch.ones(spec.num_kv_heads, device=device)
    if call.batch is not None and spec.paged:
        # Every request reads the one page over and over.
        table = torch.zeros(size, -(-kv_len // page_size), dtype=torch.int32, device=device)
        indices = dataclasses.replace(call.batch.device, page_table=table)
        call.batch = dataclasses.replace(call.batch, page_size=page_size, device=indices)
    return call
