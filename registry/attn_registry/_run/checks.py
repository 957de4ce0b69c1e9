"""Checks of one call's tensors. They read shapes, dtypes and devices, and never values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.spec import Spec, finite
from .._data.text import listed
from ..toolkit import Call
from .dtypes import QUERY_DTYPES, TORCH_DTYPES

_DENSE, _PACKED, _CACHE = ("batch", "length"), ("tokens",), ("pages", "page size")

#: For each form: the names of q, k and v, and their axes before (heads, head size).
_LAYOUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "dense": {"q": _DENSE, "k": _DENSE, "v": _DENSE},
    "varlen": {"q": _PACKED, "k": _PACKED, "v": _PACKED},
    "prefill": {"q": _PACKED, "k_cache": _CACHE, "v_cache": _CACHE},
    "decode": {"q": _PACKED, "k_cache": _CACHE, "v_cache": _CACHE},
}
_RANKS = {form: tuple(len(axes) + 2 for axes in layout.values()) for form, layout in _LAYOUTS.items()}


def check_ranks(form: str, q: object, k: object, v: object) -> None:
    """The first check, after which shapes can be indexed."""
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if tensors and (q.ndim, k.ndim, v.ndim) == _RANKS[form]:  # type: ignore[attr-defined]
        return
    for (name, axes), value in zip(_LAYOUTS[form].items(), (q, k, v), strict=True):
        if require_tensor(name, value).ndim != len(axes) + 2:
            raise AttentionError(
                f"{name} must have the axes ({', '.join(axes)}, heads, head size) in the {form} form, "
                f"but has shape {_shape(require_tensor(name, value))}."
            )


def check_query_dtype(dtype: torch.dtype) -> None:
    if dtype not in QUERY_DTYPES:
        raise AttentionError(f"q has dtype {dtype}. Cast it to float16, bfloat16, float32 or float64.")


def check_call(spec: Spec, call: Call) -> None:
    """Also gives the mask its four axes."""
    _check_qkv(spec, call.q, call.k, call.v)
    if call.mask is not None:
        call.mask = _checked_mask(spec, call.mask, call.q, call.k)
    if call.sinks is not None:
        _check_per_head(spec, "sinks", "sinks", call.sinks, call.q)
    if call.alibi_slopes is not None:
        _check_per_head(spec, "alibi_slopes", "alibi", call.alibi_slopes, call.q)
    if call.return_lse:
        _require_need(spec, "return_lse", "lse")
    if type(call.k_scale) is not float or type(call.v_scale) is not float or (call.k_scale, call.v_scale) != (1, 1):
        call.k_scale = _checked_scale(spec, "k_scale", call.k_scale)
        call.v_scale = _checked_scale(spec, "v_scale", call.v_scale)


def check_out(out: object, q: Tensor, v: Tensor, dtype: torch.dtype) -> None:
    tensor, shape = require_tensor("out", out), (*q.shape[:-1], v.shape[-1])
    if tensor.shape != shape or tensor.dtype != dtype:
        raise AttentionError(
            f"out must have shape {shape} and dtype {dtype}, but has {_shape(tensor)} and {tensor.dtype}."
        )
    _check_device("out", tensor, q)


def check_cache_order(orders: Sequence[str], backend: str, k: Tensor, v: Tensor) -> None:
    if not any(_lies_in_order(order, k, v) for order in orders):
        raise AttentionError(
            f"{backend} reads caches in the order {listed(orders)}, and k_cache and v_cache, with strides "
            f"{k.stride()} and {v.stride()}, are in another. Allocate them with cache_layout(...).allocate(...)."
        )


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise AttentionError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    return value


def _check_qkv(spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> None:
    qs, ks, vs = q.shape, k.shape, v.shape
    found = (qs[-2], qs[-1], ks[-2], ks[-1], vs[-2], vs[-1])
    wanted = (
        spec.num_heads,
        spec.head_size,
        spec.num_kv_heads,
        spec.head_size,
        spec.num_kv_heads,
        spec.head_size_v,
    )
    _, k_name, v_name = names = _LAYOUTS[spec.form]
    if found != wanted:
        for at, (name, axes), tensor in zip((0, 2, 4), names.items(), (q, k, v), strict=True):
            if found[at : at + 2] != wanted[at : at + 2]:
                raise AttentionError(
                    f"{name} must be ({', '.join(axes)}, {wanted[at]} heads, head size {wanted[at + 1]}), but has "
                    f"shape {_shape(tensor)}. If its heads come before its length, transpose them."
                )
    if ks[0] != vs[0] or ks[1] != vs[1]:
        raise AttentionError(
            f"{k_name} and {v_name} may differ only in head size, but are {_shape(k)} and {_shape(v)}."
        )
    if spec.form == "dense" and qs[0] != ks[0]:
        raise AttentionError(f"q has a batch of {qs[0]}, and k of {ks[0]}. Make them equal; expand() makes no copy.")
    if spec.paged and (ks[1] == 0 or spec.page_size not in (None, ks[1])):
        raise AttentionError(
            f"k_cache has pages of {ks[1]} tokens, but page_size is {spec.page_size or 'at least 1'}. "
            "Its axes are (pages, page size, heads, head size)."
        )

    dtype, device = TORCH_DTYPES[spec.cache_dtype], q.device
    if k.dtype is dtype and v.dtype is dtype and k.device == device and v.device == device:
        return
    for name, tensor in ((k_name, k), (v_name, v)):
        _check_device(name, tensor, q)
        if tensor.dtype != dtype:
            source = "the spec's kv_dtype" if spec.kv_dtype else "q"
            remedy = "Cast them to one dtype, or use autocast."
            if spec.paged:
                remedy = "A cache has q's dtype, or the fp8 type that the spec's kv_dtype names."
            raise AttentionError(f"{name} has dtype {tensor.dtype}, but {source} has {dtype}. {remedy}")


def _checked_mask(spec: Spec, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    _require_need(spec, "mask", "mask")
    _check_device("mask", require_tensor("mask", mask), q)
    if mask.dtype != torch.bool and mask.dtype not in QUERY_DTYPES:
        raise AttentionError(
            f"mask must be boolean (True attends) or floating (added to the scores), not {mask.dtype}. "
            "For ones and zeros, pass mask.bool()."
        )
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > 4 or any(size not in (1, whole) for size, whole in pairs):
        raise AttentionError(
            f"mask has shape {_shape(mask)}, which does not broadcast to (batch, heads, queries, keys) = {full}. "
            "For a (batch, keys) padding mask, pass mask[:, None, None, :]."
        )
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]


def _check_per_head(spec: Spec, name: str, need: str, values: Tensor, q: Tensor) -> None:
    _require_need(spec, name, need)
    _check_device(name, require_tensor(name, values), q)
    if values.shape != (spec.num_heads,) or values.dtype not in QUERY_DTYPES:
        raise AttentionError(
            f"{name} must hold one float for each query head, shape ({spec.num_heads},), "
            f"but is {_shape(values)} of {values.dtype}."
        )


def _checked_scale(spec: Spec, name: str, value: object) -> float:
    scale = finite(name, value)
    if scale <= 0:
        raise AttentionError(f"{name} must be above 0, not {scale}.")
    if scale != 1 and spec.kv_dtype is None:
        raise AttentionError(f"{name} is {scale}, but only an fp8 cache has scales. Leave it at 1.0.")
    return scale


def _require_need(spec: Spec, argument: str, need: str) -> None:
    if need not in spec.needs:
        raise AttentionError(
            f"{argument} was passed, but the backend was chosen for a spec that does not need '{need}'. "
            f"Build the layer with Spec(..., needs={(*spec.needs, need)})."
        )


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise AttentionError(f"{name} is on {tensor.device}, but q is on {q.device}. Move them to one device.")


def _lies_in_order(order: str, k: Tensor, v: Tensor) -> bool:
    if order.endswith("hnd"):
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    if not order.startswith("stacked"):
        return k.is_contiguous() and v.is_contiguous()
    page = k.shape[1:].numel()
    return v.data_ptr() - k.data_ptr() == page * k.element_size() and all(
        cache[:1].is_contiguous() and cache.stride(0) == 2 * page for cache in (k, v)
    )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
