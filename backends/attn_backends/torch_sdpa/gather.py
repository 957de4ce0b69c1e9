"""Reading chosen tokens out of a paged cache, whatever its strides. Every fp8 value is exact in q's dtype."""

import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

_buffers = threading.local()


def gather_pages(cache: Tensor, pages: Tensor, tokens: slice, dtype: torch.dtype) -> Tensor:
    """A run of the tokens in these pages, as (tokens, heads, size)."""
    return _bytes(cache)[pages].flatten(0, 1)[tokens].view(cache.dtype).to(dtype)


def gather_blocks(cache: Tensor, slots: Tensor, at_once: int, dtype: torch.dtype, name: str) -> Iterator[Tensor]:
    """`at_once` rows of `slots` at a time, as (blocks, heads, block size, size). Each overwrites the last."""
    source, page_size, token = _bytes(cache), cache.shape[1], cache.shape[2:]
    flat = source.flatten(0, 1) if source.is_contiguous() else None
    most = min(at_once, len(slots)) * slots.shape[1]
    buffer = _reused(name, (most, *token), source.dtype) if flat is not None and flat.is_cpu else None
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
