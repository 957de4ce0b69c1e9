"""What adapters of vendor kernels keep needing."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.locks import fork_safe_lock
from ._tensors import is_aligned


class StreamLock:
    """A lock that orders work on the device too: its holder's stream waits for the last holder's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, fork_safe_lock()
        self._last = self._stream()

    def _stream(self) -> torch.cuda.Stream | None:
        """None during a capture, which cannot wait for work outside it."""
        eager = self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        return torch.cuda.current_stream(self._device) if eager else None

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        stream = self._stream()
        if not self._lock.acquire(blocking, timeout):
            return False
        if stream is not None and stream != self._last:
            last, self._last = self._last, stream
            try:
                if last is not None:
                    stream.wait_stream(last)
            except BaseException:
                self._lock.release()
                raise
        return True

    def release(self) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Workspace(NamedTuple):
    """Scratch memory on a device.

    Attributes:
        memory: A 1-D uint8 tensor, all zero at first.
        lock: Hold it while launching, so that the kernels of two threads or streams do not take turns in the memory.
    """

    memory: Tensor
    lock: StreamLock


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
            _workspaces[name, device, size] = Workspace(memory, StreamLock(device))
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


def addressable(backend: str, tensor: Tensor, limit: int) -> Tensor:
    """Make a tensor fit for a kernel with 32-bit offsets. A view of a fused QKV buffer spans three times its size.

    Args:
        backend: The name for the error.
        tensor: Any strided view.
        limit: Every element must lie fewer than this many elements past the first.

    Returns:
        The tensor itself if its strides keep it within the limit, or else a contiguous copy.

    Raises:
        AttentionError: It has more elements than the limit. A `CallLimit` can send such calls elsewhere first.
    """
    if tensor.numel() > limit:
        raise AttentionError(
            f"{backend} addresses at most {limit:,} elements in a tensor, and this call has one of "
            f"{tuple(tensor.shape)}. Split the step, or choose another backend."
        )
    return tensor if max_offset(tensor) < limit else tensor.contiguous()


def max_offset(tensor: Tensor) -> int:
    """How many elements past its first one the last one lies."""
    if tensor.is_contiguous():
        return max(0, tensor.numel() - 1)
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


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
