"""Writes a step's new keys and values into a paged cache."""

import torch
from torch import Tensor

from .._batch.integers import Ints, integers, sent_to
from .._data.call_options import cache_scale, cache_scales
from .._data.errors import AttentionError
from .._data.values import FP8_DTYPES
from ..toolkit._dtypes import QUERY_DTYPES, TORCH_DTYPES
from .binding.shapes import is_latent_view, require_tensor

_FP8 = {TORCH_DTYPES[name] for name in FP8_DTYPES}


def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Ints,
    *,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
) -> None:
    """Store new tokens in a paged cache of any layout, in place and without a host sync.

    It can be captured in a CUDA graph, and compiled. No gradient flows into the cache.

    Args:
        k: (T, Hkv, D) keys, in any float dtype.
        v: (T, Hkv, Dv) values, or None for a latent cache.
        k_cache: (pages, page_size, Hkv, D).
        v_cache: (pages, page_size, Hkv, Dv). For a latent cache, the view of `k_cache`, or None.
        slots: (T,) `page * page_size + offset` of each token, as `plan.slots` gives. A negative slot is skipped.
        k_scale: An fp8 cache stores `k / k_scale`, saturated. A number, or a tensor with one value or (Hkv,).
        v_scale: The same for the values.

    Raises:
        AttentionError: An argument has the wrong shape, dtype or device; or a slot on the CPU is past the cache.
            Nothing has been written then. On a GPU, such a slot is skipped.
    """
    slots = integers("slots", slots, 1)
    writes = [(k_cache, _stored("k", k, k_cache, k_scale))]
    if v is not None:
        writes.append((require_tensor("v_cache", v_cache), _stored("v", v, v_cache, v_scale)))
        if len(v) != len(k) or writes[1][0].shape[:2] != k_cache.shape[:2]:
            raise AttentionError(
                f"k and v, and their caches, may differ only in head size, but are {tuple(k.shape)} and "
                f"{tuple(v.shape)}, for caches of {tuple(k_cache.shape)} and {tuple(writes[1][0].shape)}."
            )
    if slots.device != k.device and not slots.is_cpu:
        raise AttentionError(f"slots is on {slots.device}, but k is on {k.device}. Move them to one device.")

    if torch.compiler.is_compiling():
        for cache, rows in writes:
            _write_op(cache, rows, slots)
        return
    if v_cache is not None and (v is None) != is_latent_view(k_cache, require_tensor("v_cache", v_cache)):
        raise AttentionError(
            "v is None, which is for a latent cache, but v_cache is no view of k_cache. Pass the values."
            if v is None
            else "v_cache is a view of k_cache, as in a latent cache, so v would overwrite k. Pass v=None."
        )
    _write(writes, slots)


def _stored(name: str, values: object, cache: object, scale: float | Tensor) -> Tensor:
    """The values as the cache keeps them."""
    values, cache = require_tensor(name, values).detach(), require_tensor(f"{name}_cache", cache)
    if cache.ndim != 4 or values.shape[1:] != cache.shape[2:] or not cache.shape[:2].numel():
        raise AttentionError(
            f"{name} must be (tokens, heads, head size), and {name}_cache (pages, page size, heads, head size) with "
            f"at least one slot, but they are {tuple(values.shape)} and {tuple(cache.shape)}."
        )
    if values.dtype not in QUERY_DTYPES or (cache.dtype not in QUERY_DTYPES and cache.dtype not in _FP8):
        raise AttentionError(
            f"{name} has dtype {values.dtype}, and {name}_cache {cache.dtype}. Pass floats of 16 bits or more, and a "
            "cache of floats. For fp8 kept as bytes, pass cache.view(torch.float8_e4m3fn)."
        )
    for what, other in ((f"{name}_cache", cache), (f"{name}_scale", scale)):
        if isinstance(other, Tensor) and other.device != values.device:
            raise AttentionError(f"{what} is on {other.device}, but {name} is on {values.device}. Use one device.")

    fp8 = cache.dtype in _FP8
    if isinstance(scale, Tensor):
        scale = cache_scales(f"{name}_scale", scale, fp8, cache.shape[2])[:, None]
    else:
        scale = cache_scale(f"{name}_scale", scale, fp8)
    if not fp8:
        return values.to(cache.dtype)
    # torch's own conversion would give NaN or infinity past the largest value.
    largest = torch.finfo(cache.dtype).max
    return (values.float() / scale).clamp_(-largest, largest).to(cache.dtype)


def _write(writes: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
    (num_pages, page_size, *_), tokens = writes[0][0].shape, len(writes[0][1])
    if len(slots) != tokens:
        raise AttentionError(f"slots has {len(slots)} entries, but k has {tokens} tokens. To skip a token, pass -1.")
    if not tokens:
        return
    if slots.is_cpu and (highest := int(slots.max())) >= num_pages * page_size:
        raise AttentionError(
            f"slots[{int(slots.argmax())}] is {highest}, but the cache has only {num_pages} pages of {page_size}. "
            "A slot is page * page_size + offset."
        )
    # fp8 has no indexing kernels on some devices.
    writes = [tuple(each.view(torch.uint8) for each in pair) if pair[0].dtype in _FP8 else pair for pair in writes]  # type: ignore[misc]
    with torch.no_grad():
        (_write_on_host if writes[0][0].is_cpu else _write_on_device)(writes, slots.long(), num_pages, page_size)


def _write_on_host(writes: list[tuple[Tensor, Tensor]], slots: Tensor, num_pages: int, page_size: int) -> None:
    kept = slice(None) if slots.min() >= 0 else (slots >= 0).nonzero()[:, 0]
    where = slots[kept] // page_size, slots[kept] % page_size
    for cache, rows in writes:
        cache[where] = rows[kept]


def _write_on_device(writes: list[tuple[Tensor, Tensor]], slots: Tensor, num_pages: int, page_size: int) -> None:
    """Shapes cannot follow values here. A skipped token repeats a kept one; with none, slot 0 gets its own value."""
    slots = sent_to(writes[0][0].device, slots)
    kept = (slots >= 0) & (slots < num_pages * page_size)
    some, first = kept.max(0)
    tokens = torch.where(kept, torch.arange(len(slots), device=slots.device), first)
    slots = slots[tokens] * some
    where = slots // page_size, slots % page_size
    for cache, rows in writes:
        cache[where] = torch.where(some, rows[tokens], cache[0, 0])


@torch.library.custom_op("attn_registry::write_cache", mutates_args=["cache"])
def _write_op(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    _write([(cache, rows)], slots)
