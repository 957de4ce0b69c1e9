"""Checks of one call's tensors. They read shapes, dtypes and devices, and never values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._data.errors import AttentionError
from ..._data.options import CALL_OPTIONS
from ..._data.spec import Spec, require_need
from ..._data.text import listed
from ...toolkit import Call
from ...toolkit._dtypes import TORCH_DTYPES
from ..binding.shapes import LAYOUTS, is_latent_view, require_tensor


def check_call(spec: Spec, call: Call) -> None:
    """Also puts each option into the shape that kernels are promised."""
    q, k = call.q, call.k
    _check_qkv(spec, q, k, call.v)
    if spec.latent:
        if not is_latent_view(k, call.v):
            raise AttentionError(
                f"In a latent layer v_cache must be the view k_cache[..., :{spec.head_size_v}], as cache_layout "
                "gives it. For values of their own, leave out latent."
            )
        share_scale(call)
    for option in CALL_OPTIONS:
        value = getattr(call, option.name)
        if value is option.off or (type(value) is float and value == option.off):
            continue
        if option.off is None:
            _check_device(option.keyword, require_tensor(option.keyword, value), q)
        setattr(call, option.name, value := option.check(option.keyword, value, spec, q, k))
        if option.off is None or value != option.off:
            require_need(spec, f"A tensor as {option.given_as}" if option.given_as else option.name, option.feature)


def share_scale(call: Call) -> None:
    """A latent cache is stored once, with one scale."""
    if call.v_scale == 1 and call.v_scales is None:
        call.v_scale, call.v_scales = call.k_scale, call.k_scales


def check_out(out: object, q: Tensor, v: Tensor, dtype: torch.dtype) -> None:
    tensor, shape = require_tensor("out", out), (*q.shape[:-1], v.shape[-1])
    if tensor.shape != shape or tensor.dtype != dtype:
        raise AttentionError(
            f"out must have shape {shape} and dtype {dtype}, but has {_shape(tensor)} and {tensor.dtype}."
        )
    _check_device("out", tensor, q)


def check_cache_order(orders: Sequence[str], backend: str, k: Tensor, v: Tensor, latent: bool) -> None:
    if not any(_lies_in_order(order, k, v, latent) for order in orders):
        raise AttentionError(
            f"{backend} reads caches in the order {listed(orders)}, and k_cache and v_cache, with strides "
            f"{k.stride()} and {v.stride()}, are in another. Allocate them with cache_layout(...).allocate(...)."
        )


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
    _, k_name, v_name = names = LAYOUTS[spec.form]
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


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise AttentionError(f"{name} is on {tensor.device}, but q is on {q.device}. Move them to one device.")


def _lies_in_order(order: str, k: Tensor, v: Tensor, latent: bool) -> bool:
    if order.endswith("hnd"):
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    if not order.startswith("stacked"):
        return k.is_contiguous() and (v.is_contiguous() or latent)
    page = k.shape[1:].numel()
    return v.data_ptr() - k.data_ptr() == page * k.element_size() and all(
        cache[:1].is_contiguous() and cache.stride(0) == 2 * page for cache in (k, v)
    )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
