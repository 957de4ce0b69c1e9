"""One wrapper for each live plan, and the conversions around its `run`."""

import collections
import math
import weakref
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import flashinfer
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
    aligned,
    check_cache_strides,
    dense_batch,
    visible_keys,
    with_sinks,
    workspace,
)

from .indices import compressed_table, item_positions

# "auto" would choose among several kernels by the call's shapes, and some of those drop options.
_KERNELS = {"kv_layout": "NHD", "backend": "fa2"}
_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass
class Planned:
    wrapper: Any
    filtered: EmptyRowFilter


class _Wrapped(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec, dtype = setup.spec, getattr(torch, setup.spec.dtype)
        self.scoring = {
            "sm_scale": spec.softmax_scale,
            "window_left": -1 if spec.reach[0] is None else spec.reach[0],
            "logits_soft_cap": spec.softcap,
            "q_data_type": dtype,
            "kv_data_type": _FP8.get(spec.cache_dtype, dtype),
        }
        self.heads = (spec.num_heads, spec.num_kv_heads, spec.head_size)
        # A wrapper holds 8 MiB on the card and 16 MiB pinned, so those of finished plans are used again.
        self._idle: collections.deque[Any] = collections.deque(maxlen=4)

    @property
    def workspace(self) -> Workspace:
        return workspace("flashinfer", self.device, self.setup.options["workspace_mib"] << 20)

    @abstractmethod
    def new_wrapper(self, fixed: Batch | None) -> Any: ...

    @abstractmethod
    def plan_wrapper(self, wrapper: Any, batch: Batch, **changes: Any) -> None: ...

    def plan(self, batch: Batch) -> Planned | None:
        return self.planned(EmptyRowFilter(self.spec, batch)) if batch.max_q_len and batch.max_kv_len else None

    def planned(self, filtered: EmptyRowFilter, **changes: Any) -> Planned:
        # Buffers made under inference_mode could not be planned into outside it.
        with torch.inference_mode(False), torch.device("cpu"):
            if filtered.batch.fixed:
                state = Planned(self.new_wrapper(filtered.batch), filtered)
            else:
                state = Planned(self._idle_wrapper(), filtered)
                weakref.finalize(state, self._idle.append, state.wrapper)
            self.plan_wrapper(state.wrapper, filtered.batch, **changes)
        return state

    def _idle_wrapper(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return self.new_wrapper(None)

    def update(self, state: Planned, batch: Batch) -> None:
        state.filtered.update(batch)
        self.plan_wrapper(state.wrapper, state.filtered.batch)

    def attend(self, call: Call, state: Planned, q: Tensor, *keys: Any) -> Result:
        """Sinks go in afterwards, through the LSE: upstream's kernel for them takes no soft cap and no mask."""
        q, rows = aligned(state.filtered.queries(q)), sum(state.filtered.batch.q_lens)
        out = q.new_empty((*q.shape[:2], self.spec.head_size_v))
        with_lse = call.return_lse or call.sinks is not None
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if with_lse else None
        scales = {"k_scale": call.k_scale} if self.spec.kv_dtype else {}
        # It insists on exactly the planned rows. A graph's later steps reach past these views, into the padding.
        with self.workspace.lock:
            state.wrapper.run(
                q[:rows], *keys, out=out[:rows], lse=None if lse is None else lse[:rows], return_lse=with_lse, **scales
            )
        if call.v_scale != 1:
            out *= call.v_scale
        return state.filtered.restored(out, None if lse is None else lse.mul_(math.log(2)))

    def run(self, call: Call) -> Result:
        out, lse = self.without_sinks(call)
        return (out, lse) if call.sinks is None or lse is None else with_sinks(out, lse, call.sinks)

    @abstractmethod
    def without_sinks(self, call: Call) -> Result: ...


class Varlen(_Wrapped):
    def new_wrapper(self, fixed: Batch | None) -> Any:
        return flashinfer.BatchPrefillWithRaggedKVCacheWrapper(self.workspace.memory, **_KERNELS)

    def plan_wrapper(self, wrapper: Any, batch: Batch, **changes: Any) -> None:
        options = self.scoring | {"causal": self.spec.causal, "head_dim_vo": self.spec.head_size_v} | changes
        wrapper.plan(batch.host.cu_seqlens_q, batch.host.cu_seqlens_k, *self.heads, **options)

    def without_sinks(self, call: Call) -> Result:
        return self.attend(call, call.state, call.q, aligned(call.k), aligned(call.v))


class Dense(Varlen):
    _last: tuple[tuple[int, ...], Planned] | None = None

    def without_sinks(self, call: Call) -> Result:
        (size, q_len), kv_len = call.q.shape[:2], call.k.shape[1]
        q, k, v = (each.flatten(0, 1) for each in (call.q, call.k, call.v))
        if call.mask is None:
            out, lse = self.attend(call, self._plan_for(size, q_len, kv_len), q, aligned(k), aligned(v))
        else:
            # A mask replaces the causal rule there, so the rule and the window go into it.
            visible = call.mask[:, 0] & visible_keys(self.spec.reach, q_len, kv_len, self.device)
            visible = visible.expand(size, q_len, kv_len)
            filtered = EmptyRowFilter(
                self.spec.replace(causal=False, window=None), dense_batch(size, q_len, kv_len, self.device)
            )
            state = self.planned(filtered, custom_mask=visible.flatten(), causal=False, window_left=-1)
            out, lse = self.attend(call, state, q, aligned(k), aligned(v))
            empty = ~visible.any(-1).view(-1, 1)
            out, lse = (
                out.masked_fill_(empty[..., None], 0),
                None if lse is None else lse.masked_fill_(empty, -torch.inf),
            )
        return out.unflatten(0, (size, q_len)), None if lse is None else lse.unflatten(0, (size, q_len))

    def _plan_for(self, *shape: int) -> Planned:
        """The layers of one step have one shape, so the last plan is kept."""
        last = self._last
        if last is None or last[0] != shape:
            size, q_len, kv_len = shape
            last = self._last = (
                shape,
                self.planned(EmptyRowFilter(self.spec, dense_batch(size, q_len, kv_len, self.device))),
            )
        return last[1]


class _Paged(_Wrapped):
    def graph_buffers(self, fixed: Batch) -> list[Tensor]:
        """For `compressed_table`'s three results."""
        size, width = fixed.device.page_table.shape
        return [torch.zeros(length, dtype=torch.int32, device=self.device) for length in (size + 1, size * width, size)]

    def without_sinks(self, call: Call) -> Result:
        check_cache_strides("flashinfer", call.k, call.v)
        return self.attend(call, call.state, call.q, (call.k, call.v))


class Prefill(_Paged):
    def new_wrapper(self, fixed: Batch | None) -> Any:
        graph: dict[str, Any] = {}
        if fixed is not None:
            names = ("paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")
            graph = {"use_cuda_graph": True, "max_total_num_rows": fixed.max_q_len}
            graph |= dict(zip(names, self.graph_buffers(fixed), strict=True))
            graph["qo_indptr_buf"] = torch.zeros_like(fixed.device.cu_seqlens_q)
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace.memory, **_KERNELS, **graph)

    def plan_wrapper(self, wrapper: Any, batch: Batch, **changes: Any) -> None:
        options = self.scoring | {"causal": self.spec.causal} | item_positions(batch, self.device)
        wrapper.plan(batch.host.cu_seqlens_q, *compressed_table(batch), *self.heads, batch.page_size, **options)


class Decode(_Paged):
    def new_wrapper(self, fixed: Batch | None) -> Any:
        graph: dict[str, Any] = {}
        if fixed is not None:
            names = ("paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")
            graph = {"use_cuda_graph": True, **dict(zip(names, self.graph_buffers(fixed), strict=True))}
        # Without tensor cores it has only some group sizes.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
        return wrapper(self.workspace.memory, use_tensor_cores=True, **_KERNELS, **graph)

    def plan_wrapper(self, wrapper: Any, batch: Batch, **changes: Any) -> None:
        wrapper.plan(*compressed_table(batch), *self.heads, batch.page_size, **self.scoring)


def build(setup: Setup) -> Kernel:
    if setup.spec.paged:
        return Decode(setup) if setup.spec.form == "decode" else Prefill(setup)
    return Dense(setup) if setup.spec.form == "dense" else Varlen(setup)
