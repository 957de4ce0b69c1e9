"""What adapters of vendor kernels keep needing."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.locks import fork_safe_lock
from ._tensors import is_aligned


class Workspace(NamedTuple):
    """Scratch memory on a device.

    Attributes:
        memory: A 1-D uint8 tensor, all zero at first.
        lock: Hold it while launching, so that two threads' kernels do not take turns in the memory.
    """

    memory: Tensor
    lock: threading.Lock


_workspaces: dict[tuple[str, torch.device, int], Workspace] = {}
_creating = fork_safe_lock()


def workspace(name: str, device: torch.device, size: int) -> Workspace:
    """Get scratch memory that every layer shares. It is never freed, because a CUDA graph may hold its address.

    Args:
        name: Whose it is. Other names get other memory.
        device: Where it lies.
        size: In bytes.

    Returns:
        The same workspace for the same three arguments.
    """
    with _creating, torch.inference_mode(False):
        if (name, device, size) not in _workspaces:
            memory = torch.zeros(size, dtype=torch.uint8, device=device)
            _workspaces[name, device, size] = Workspace(memory, fork_safe_lock())
        return _workspaces[name, device, size]


def check_cache_strides(backend: str, k: Tensor, v: Tensor, *, alike: bool = False) -> None:
    """Refuse a cache that a kernel would misread, since copying one for each call is never an option.

    Args:
        backend: The name for the error.
        k: The (pages, page_size, Hkv, D) key cache.
        v: The value cache.
        alike: K's strides must serve for V too.

    Raises:
        AttentionError: A row does not start on a multiple of 16 bytes, or is not contiguous; or the strides differ.
    """
    step = 16 // k.element_size()
    pairs = zip(k.shape, k.stride(), v.stride(), strict=True)
    if not (is_aligned(k, step) and is_aligned(v, step)) or (alike and any(a != b for n, a, b in pairs if n > 1)):
        raise AttentionError(
            f"{backend} reads caches whose last axis is contiguous and whose other strides are "
            f"{'equal ' if alike else ''}multiples of {step}, and k_cache and v_cache have {k.stride()} and "
            f"{v.stride()}, from elements {k.storage_offset()} and {v.storage_offset()}. "
            "Allocate them with cache_layout(...).allocate(...), or request a backend that takes any view."
        )


def rounded_query(q: Tensor, dtype: torch.dtype) -> Tensor:
    """Round q for a kernel that takes it in the cache's fp8 type. A plain cast would turn large values into NaN.

    Args:
        q: Queries of any shape.
        dtype: The fp8 type.

    Returns:
        A contiguous copy, saturated at that type's largest value.
    """
    most = torch.finfo(dtype).max
    return q.clamp(-most, most).to(dtype, memory_format=torch.contiguous_format)
