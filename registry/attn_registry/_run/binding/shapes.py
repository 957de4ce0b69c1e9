"""The axes of q, k and v in each form, and the checks that come before a layer can be chosen."""

import torch
from torch import Tensor

from ..._data.errors import AttentionError
from ...toolkit import Call
from ...toolkit._dtypes import QUERY_DTYPES

_DENSE, _PACKED, _CACHE = ("batch", "length"), ("tokens",), ("pages", "page size")

#: For each form: the names of q, k and v, and their axes before (heads, head size).
LAYOUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "dense": {"q": _DENSE, "k": _DENSE, "v": _DENSE},
    "varlen": {"q": _PACKED, "k": _PACKED, "v": _PACKED},
    "prefill": {"q": _PACKED, "k_cache": _CACHE, "v_cache": _CACHE},
    "decode": {"q": _PACKED, "k_cache": _CACHE, "v_cache": _CACHE},
}
_RANKS = {form: tuple(len(axes) + 2 for axes in layout.values()) for form, layout in LAYOUTS.items()}


def check_ranks(form: str, q: object, k: object, v: object) -> None:
    """The first check, after which shapes can be indexed."""
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if tensors and (q.ndim, k.ndim, v.ndim) == _RANKS[form]:  # type: ignore[attr-defined]
        return
    for (name, axes), value in zip(LAYOUTS[form].items(), (q, k, v), strict=True):
        if require_tensor(name, value).ndim != len(axes) + 2:
            raise AttentionError(
                f"{name} must have the axes ({', '.join(axes)}, heads, head size) in the {form} form, "
                f"but has shape {tuple(require_tensor(name, value).shape)}."
            )


def check_query_dtype(dtype: torch.dtype) -> None:
    if dtype not in QUERY_DTYPES:
        raise AttentionError(f"q has dtype {dtype}. Cast it to float16, bfloat16, float32 or float64.")


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise AttentionError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    return value


def is_latent_view(k: Tensor, v: Tensor) -> bool:
    """Whether the cache `v` is the first columns of the cache `k`."""
    if v.data_ptr() != k.data_ptr() or v.shape[:-1] != k.shape[:-1] or v.shape[-1] > k.shape[-1] or v.dtype != k.dtype:
        return False
    same_strides = all(size < 2 or a == b for size, a, b in zip(v.shape, k.stride(), v.stride(), strict=True))
    # Tensors without memory all have the address 0.
    return same_strides and (v.data_ptr() != 0 or v.untyped_storage() is k.untyped_storage())


def result_fault(result: object, call: Call) -> str:
    """What is wrong with the structure of a kernel's result, or ""."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return f"run() must return (out, lse or None), not {type(result).__name__}"
    (out, lse), q = result, call.q
    rows = q.shape[:-1]
    if not isinstance(out, Tensor):
        return f"the output is {type(out).__name__}, not a tensor"
    if out.shape != (shape := (*rows, call.v.shape[-1])) or out.dtype != q.dtype:
        return f"the output is {tuple(out.shape)} {out.dtype}, and should be {shape} {q.dtype}"
    if call.return_lse and not isinstance(lse, Tensor):
        return f"it declares 'lse' but returned no LSE, only {type(lse).__name__}"
    if call.return_lse and lse.shape != rows:
        return f"the LSE is {tuple(lse.shape)}, and should be {tuple(rows)}"
    return ""
