"""Backends whose kernels have been constructed, and a layer's set of them on one device."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._data.contract import Backend
from ..._data.errors import AttentionError, PluginError
from ..._data.findings import Extent, Rejection
from ..._data.selection import NO_BACKEND, Selection, for_component
from ..._data.text import listed
from ..._select.assess import Assessment, reassess
from ..._select.walk import Decision
from ...toolkit import Batch, Call, Kernel, Result, Shortcut
from .shapes import result_fault

_HERE = nullcontext()

#: By `kernel_cache.cache_key`: a function of q, k and v if the call has no options, and one that takes any `Call`.
CachedKernels = dict[Hashable, tuple[Shortcut | None, Callable[[Call], Result]]]


@dataclass(frozen=True, eq=False)
class LoadedBackend:
    """A backend or variant with its kernel, for one spec on one device."""

    assessment: Assessment
    kernel: Kernel
    _lacks: dict[str, tuple[Rejection, ...]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.assessment.candidate.name

    @property
    def declaration(self) -> Backend:
        return self.assessment.candidate.backend

    @property
    def device(self) -> torch.device:
        return torch.device(self.assessment.setup.platform.device)

    def on_device(self) -> AbstractContextManager[object]:
        """Triton and several vendors launch on the current device, wherever the tensors are."""
        device = self.kernel.device
        elsewhere = (
            device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.current_device() != device.index
        )
        return torch.cuda.device(device) if elsewhere else _HERE

    def plan(self, batch: Batch) -> Any:
        with self.on_device():
            return self.kernel.plan(batch)

    def launch(self, call: Call) -> Result:
        if not call.q.is_cuda:
            return self.kernel.run(call)
        with self.on_device():
            return self.kernel.run(call)

    def run(self, call: Call) -> Result:
        """`launch`, with a check that the result has the structure of the contract."""
        result = self.launch(call)
        if fault := result_fault(result, call):
            raise PluginError(
                f"The kernel of {self.name} is faulty: {fault}. Choose another backend, and report this to its authors."
            )
        return result[0], result[1]

    def lacks(self, need: str) -> tuple[Rejection, ...]:
        """Why it could not also meet a need that the spec does not state."""
        if need not in self._lacks:
            spec = self.assessment.setup.spec
            self._lacks[need] = reassess(self.assessment, spec.replace(needs=(*spec.needs, need))).rejections
        return self._lacks[need]

    def require(self, need: str, cause: str, otherwise: str = "") -> None:
        if rejections := self.lacks(need):
            raise AttentionError(
                f"{cause}, but {self.name} {listed((each.message for each in rejections), 'and')}. Add '{need}' "
                f"to the spec's needs, so that a backend that can is chosen{otherwise and ', or '}{otherwise}."
            )


@dataclass(frozen=True, eq=False)
class BoundLayer:
    """A layer's selection and kernels for one device and dtype."""

    decision: Decision
    selection: Selection
    device: torch.device
    #: The chosen backend, and after it those that take the calls beyond its limits.
    backends: tuple[LoadedBackend, ...]

    @property
    def chosen(self) -> LoadedBackend:
        return self.backends[0]

    def backend_for(self, extent: Extent) -> LoadedBackend:
        """The first whose limits allow a call of these sizes."""
        for backend in self.backends:
            if not backend.assessment.exceeded(extent):
                return backend
        sizes = f"up to {max(extent.q_lens, default=0)} queries over {max(extent.kv_lens, default=0)} keys"
        if extent.page_size:
            sizes += f", {extent.num_pages:,} pages" if extent.num_pages else ", pages"
            sizes += f" of {extent.page_size}"
        if extent.mask_shape:
            sizes += f" with {'an additive' if extent.additive_mask else 'a boolean'} mask of {extent.mask_shape}"
        limits = "; ".join(f"{each.name} {listed(each.assessment.exceeded(extent), 'and')}" for each in self.backends)
        raise AttentionError(
            f"{NO_BACKEND}{for_component(self.selection.component)}: this call has {sizes}, and {limits}. "
            f"A request that ends in '/auto' lets another backend take such calls."
        )
