"""One of FlashInfer's wrappers for each live plan, and the conversions around its `run`."""

import collections
import math
import weakref
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_registry import Setup
from attn_registry.toolkit import (
    Batch,
    Call,
    EmptyRowFilter,
    Kernel,
    Result,
    Workspace,
    addressable,
    aligned,
    with_sinks,
    workspace,
)

from . import OFFSETS

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Wrapper:
    """Upstream's wrapper. A plan leaves by an asynchronous copy from pinned memory, which the next would overwrite."""

    def __init__(self, upstream: Any, scratch: Workspace) -> None:
        self._upstream, self._scratch = upstream, scratch
        self._copied = torch.cuda.Event()
        # torch does not know of that copy either, and would hand the memory out again.
        weakref.finalize(self, _wait_unless_capturing, self._copied).atexit = False

    def plan(self, *arguments: Any, **options: Any) -> None:
        self._copied.synchronize()
        with self._scratch.lock:
            self._upstream.plan(*arguments, **options)
            self._copied.record()

    def run(self, *arguments: Any, **options: Any) -> None:
        with self._scratch.lock:
            self._upstream.run(*arguments, **options)


def _wait_unless_capturing(event: torch.cuda.Event) -> None:
    if not torch.cuda.is_current_stream_capturing():
        event.synchronize()


@dataclass
class Planned:
    wrapper: Wrapper
    filtered: EmptyRowFilter
    #: Whose kernels: "fa2" or "fa3". "auto" would choose among more, and some of those drop options.
    generation: str
    #: The same step on other kernels, for a cache that these cannot read.
    instead: "Planned | None" = None


class Wrapped(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec, dtype = setup.spec, getattr(torch, setup.spec.dtype)
        self.dtypes = {"q_data_type": dtype, "kv_data_type": _FP8.get(spec.cache_dtype, dtype)}
        self.with_lse = bool(spec.features & {"lse", "sinks"})
        # A wrapper holds 8 MiB on the card and 16 MiB pinned, so those of finished plans are used again.
        self._idle: dict[str, collections.deque[Wrapper]] = {
            each: collections.deque(maxlen=4) for each in ("fa2", "fa3")
        }

    @abstractmethod
    def new_wrapper(self, memory: Tensor, generation: str, fixed: Batch | None) -> Any: ...

    @abstractmethod
    def plan_wrapper(self, wrapper: Wrapper, batch: Batch, **changes: Any) -> None: ...

    @abstractmethod
    def without_sinks(self, call: Call) -> Result: ...

    def generation(self, batch: Batch) -> str:
        return "fa2"

    def graph_bytes(self, fixed: Batch) -> int:
        """The workspace that a graph plan takes, where that grows with its bounds."""
        return 0

    def plan(self, batch: Batch) -> Planned | None:
        if not (batch.max_q_len and batch.max_kv_len):
            return None
        return self.planned(EmptyRowFilter(self.spec, batch), self.generation(batch))

    def planned(self, filtered: EmptyRowFilter, generation: str, **changes: Any) -> Planned:
        # Buffers made under inference_mode could not be planned into outside it.
        with torch.inference_mode(False), torch.device("cpu"):
            if filtered.batch.fixed:
                state = Planned(self._new(generation, filtered.batch), filtered, generation)
            else:
                state = Planned(self._idle_wrapper(generation), filtered, generation)
                weakref.finalize(state, self._idle[generation].append, state.wrapper)
            self.plan_wrapper(state.wrapper, filtered.batch, **changes)
        return state

    def _idle_wrapper(self, generation: str) -> Wrapper:
        try:
            # The oldest, whose copy is the likeliest to be over.
            return self._idle[generation].popleft()
        except IndexError:
            return self._new(generation, None)

    def _new(self, generation: str, fixed: Batch | None) -> Wrapper:
        size, needed = self.setup.options["workspace_mib"] << 20, self.graph_bytes(fixed) if fixed else 0
        # By doubling, so that graph plans of many sizes share a few.
        while size < needed:
            size *= 2
        scratch = workspace("flashinfer", self.device, size)
        return Wrapper(self.new_wrapper(scratch.memory, generation, fixed), scratch)

    def update(self, state: Planned, batch: Batch) -> None:
        state.filtered.update(batch)
        with torch.device("cpu"):
            self.plan_wrapper(state.wrapper, state.filtered.batch)

    def run(self, call: Call) -> Result:
        """Sinks go in afterwards, through the LSE: upstream's kernel for them takes no soft cap and no mask."""
        out, lse = self.without_sinks(call)
        return (out, lse) if call.sinks is None or lse is None else with_sinks(out, lse, call.sinks)

    def launch(self, call: Call, wrapper: Wrapper, q: Tensor, *keys: Any, **results: Any) -> float:
        """Runs upstream's kernel, and returns what its output is still to be multiplied by."""
        wrapper.run(q, *keys, **results, **({"k_scale": call.k_scale} if self.spec.kv_dtype else {}))
        return call.v_scale

    def attend(self, call: Call, state: Planned, q: Tensor, *keys: Any) -> Result:
        q, rows = readable(state.filtered.queries(q)), sum(state.filtered.batch.q_lens)
        out = q.new_empty((*q.shape[:2], self.spec.head_size_v))
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if self.with_lse else None
        # It insists on exactly the planned rows. A graph's later steps reach past these views, into the padding.
        results = {"out": out[:rows], "lse": None if lse is None else lse[:rows], "return_lse": self.with_lse}
        if (factor := self.launch(call, state.wrapper, q[:rows], *keys, **results)) != 1:
            out *= factor
        return state.filtered.restored(out, None if lse is None else lse.mul_(math.log(2)))


def readable(tensor: Tensor) -> Tensor:
    return aligned(addressable("flashinfer", tensor, OFFSETS))
