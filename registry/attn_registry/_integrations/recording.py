"""Counts and times an enabled model's kernel calls. It does so with layers of its own, so that others pay nothing."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._data.locks import fork_safe_lock
from .._data.measurements import Sizes
from .._data.selection import Selection
from .._run.binding.backends import BoundLayer, LoadedBackend
from .._run.binding.layer import SharedLayer
from .._run.planning.plan import capturing
from ..toolkit import Call, Result

_lock = fork_safe_lock()


@dataclass(frozen=True)
class Usage:
    """The recorded calls of one kind of layer on one backend.

    Attributes:
        selection: That of the layer.
        backend: The backend or variant that ran. It is the chosen one, unless the calls were beyond its limits.
        device: Where they ran.
        calls: Their number.
        seconds: The time in the backend's kernel, without backward passes.
        sizes: Their sizes, those with the most time first. Lengths are means over a batch, and sizes between the same
            powers of two count as the last of them that was seen.
    """

    selection: Selection
    backend: str
    device: torch.device
    calls: int
    seconds: float
    sizes: tuple[Sizes, ...]


class _Total(NamedTuple):
    calls: int = 0
    seconds: float = 0.0
    sizes: tuple[int, ...] = ()


class _TimedKernel:
    def __init__(self, backend: LoadedBackend) -> None:
        self._kernel, self._device = backend.kernel, backend.device
        #: By the sizes' powers of two, so that a long generation needs no more memory than a short one.
        self.totals: dict[tuple[int, ...], _Total] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def shortcut(self, call: Call) -> None:
        """The kernel's own would go past `run`."""

    def run(self, call: Call) -> Result:
        sizes, start = _sizes_of(call), self._now()
        result = self._kernel.run(call)
        seconds, key = self._now() - start, tuple(each.bit_length() for each in sizes)
        with _lock:
            total = self.totals.get(key, _Total())
            self.totals[key] = _Total(total.calls + 1, total.seconds + seconds, sizes)
        return result

    def _now(self) -> float:
        if self._device.type != "cpu" and not capturing(self._device):
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def _sizes_of(call: Call) -> tuple[int, ...]:
    if call.q.ndim == 4:
        return *call.q.shape[:2], call.k.shape[1]
    assert call.batch is not None
    size = call.batch.size
    return size, math.ceil(len(call.q) / size), math.ceil(sum(call.batch.kv_lens) / size)


class RecordedLayer(SharedLayer):
    """A layer's twin, with the same kernels."""

    def __init__(self, layer: SharedLayer) -> None:
        super().__init__(layer.registry, layer.spec, layer.request)
        self._layer = layer

    def bind(self, device: torch.device, dtype: torch.dtype) -> BoundLayer:
        if (device, dtype) not in self.bound:
            bound = self._layer.bind(device, dtype)
            timed = (dataclasses.replace(each, kernel=_TimedKernel(each)) for each in bound.backends)  # type: ignore[arg-type]
            self.bound.setdefault((device, dtype), dataclasses.replace(bound, backends=tuple(timed)))
        return self.bound[device, dtype]

    def clear(self) -> None:
        for _, _, kernel in self._kernels():
            kernel.totals = {}

    def usage(self) -> list[Usage]:
        found = []
        for bound, name, kernel in self._kernels():
            with _lock:
                totals = sorted(kernel.totals.values(), key=lambda each: -each.seconds)
            sizes = tuple(Sizes(batch=batch, q_len=q, kv_len=kv) for _, _, (batch, q, kv) in totals)
            calls, seconds = sum(each.calls for each in totals), sum(each.seconds for each in totals)
            found += [Usage(bound.selection, name, bound.device, calls, seconds, sizes)] * bool(calls)
        return found

    def _kernels(self) -> list[tuple[BoundLayer, str, Any]]:
        return [(bound, each.name, each.kernel) for bound in list(self.bound.values()) for each in bound.backends]
