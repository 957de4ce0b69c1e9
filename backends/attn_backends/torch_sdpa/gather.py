"""Reading chosen tokens out of a paged cache, whatever its strides. Every fp8 value is exact in q's dtype."""

import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_registry import AttentionError
from attn_registry.toolkit import Call

# Keys gathered at a time. A CPU's are still in its cache when the kernel reads them.
_CPU_BYTES, _GPU_BYTES = 6 << 20, 256 << 20

_buffers = threading.local()


def page_range(pages: Tensor) -> tuple[int, int] | None:
    """Nobody has checked a device plan's page ids. On a CPU a wrong one would be a stray read, and looking is free."""
    return (int(pages.min()), int(pages.max())) if pages.is_cpu else None


def check_page_range(found: tuple[int, int] | None, cache: Tensor) -> None:
    for page in (page for page in found or () if not 0 <= page < len(cache)):
        raise AttentionError(
            f"A request reads page {page} of page_table, but the cache has pages 0 to {len(cache) - 1}. "
            "To see which entry that is, plan without max_q_len and max_kv_len."
        )


def checked_pages(pages: Tensor, cache: Tensor) -> Tensor:
    check_page_range(page_range(pages), cache)
    return pages


def blocks_at_once(call: Call, keys: int) -> int:
    block_bytes = keys * call.k.shape[2] * call.k.shape[3] * call.q.element_size()
    return max(1, (_CPU_BYTES if call.q.is_cpu else _GPU_BYTES) // block_bytes)


def is_latent(call: Call) -> bool:
    """Whether V can be taken from the gathered keys. Gradients must reach each by itself."""
    k, v = call.k, call.v
    return (
        k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and v.shape[3] <= k.shape[3] and not call.needs_grad
    )


def gather_caches(call: Call, slots: Tensor, at_once: int) -> Iterator[tuple[Tensor, Tensor]]:
    """K and V for `at_once` rows of `slots` at a time, as (blocks, heads, block size, size)."""
    dtype, reuse = call.q.dtype, not call.needs_grad
    keys = _gather_blocks(call.k, slots, at_once, dtype, "k" if reuse else None)
    if is_latent(call):
        return ((k, k[..., : call.v.shape[3]]) for k in keys)
    return zip(keys, _gather_blocks(call.v, slots, at_once, dtype, "v" if reuse else None), strict=True)


def gather_pages(cache: Tensor, pages: Tensor, tokens: slice, dtype: torch.dtype) -> Tensor:
    """A run of the tokens in these pages, as (tokens, heads, size)."""
    return _bytes(cache)[pages].flatten(0, 1)[tokens].view(cache.dtype).to(dtype)


def _gather_blocks(
    cache: Tensor, slots: Tensor, at_once: int, dtype: torch.dtype, name: str | None
) -> Iterator[Tensor]:
    """With the name of a buffer, each overwrites the last."""
    source, page_size, token = _bytes(cache), cache.shape[1], cache.shape[2:]
    flat = source.flatten(0, 1) if source.is_contiguous() else None
    most = min(at_once, len(slots)) * slots.shape[1]
    buffer = _reused(name, (most, *token), source.dtype) if name and flat is not None and flat.is_cpu else None
    for part in slots.split(at_once):
        if flat is None:
            keys = source[part // page_size, part % page_size]
        else:
            keys = torch.index_select(flat, 0, part.view(-1), out=None if buffer is None else buffer[: part.numel()])
        if cache.dtype != dtype:
            keys = keys.view(cache.dtype).to(dtype)
        yield keys.contiguous().view(*part.shape, *token).transpose(1, 2)


def _reused(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """This thread's buffer. Faulting in fresh memory at each call would take longer than the attention."""
    size = math.prod(shape) * dtype.itemsize
    buffer: Tensor | None = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < size:
        with torch.inference_mode(False):
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        setattr(_buffers, name, buffer)
    return buffer[:size].view(dtype).view(shape)


def _bytes(cache: Tensor) -> Tensor:
    """fp8 has no indexing kernels on some devices."""
    return cache.view(torch.uint8) if cache.element_size() == 1 else cache
