"""FlashInfer's wrapper for each form."""

import dataclasses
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
    check_cache_strides,
    dense_batch,
    visible_keys,
)

from . import has_fa3_kernels, is_hopper
from .indices import compressed_table, item_positions, tree_mask
from .wrapped import Planned, Wrapped, Wrapper, readable

_TILE = 128
# Up to here upstream itself prefers its FlashAttention-2 kernels, which split the keys.
_SHORT_QUERIES = 64
# The schedule of its FlashAttention-3 kernels takes 28 bytes for each tile of each head, in a buffer of 8 MiB.
_MOST_FA3_TILES = 290_000


class _Standard(Wrapped):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        left = -1 if spec.reach[0] is None else spec.reach[0]
        self.scoring = {"sm_scale": spec.softmax_scale, "window_left": left, "logits_soft_cap": spec.softcap}
        self.scoring |= self.dtypes
        self.heads = (spec.num_heads, spec.num_kv_heads, spec.head_size)
        self._has_fa3 = has_fa3_kernels(setup)

    def generation(self, batch: Batch) -> str:
        if not self._has_fa3 or batch.fixed or batch.tree or batch.delimiters or batch.max_q_len <= _SHORT_QUERIES:
            return "fa2"
        tiles = (sum(batch.q_lens) // _TILE + batch.size) * self.spec.num_heads
        return "fa3" if tiles <= _MOST_FA3_TILES else "fa2"

    def warmup(self) -> None:
        # Planning compiles, and the host's own small call is too short for these kernels.
        if self._has_fa3:
            batch = dense_batch(1, _TILE, _TILE, self.device)
            indices = dataclasses.replace(batch.device, page_table=batch.device.kv_lens.new_zeros(1, 1))
            self.plan(dataclasses.replace(batch, page_size=_TILE, device=indices))


class Varlen(_Standard):
    def new_wrapper(self, memory: Tensor, generation: str, fixed: Batch | None) -> Any:
        return flashinfer.BatchPrefillWithRaggedKVCacheWrapper(memory, "NHD", backend=generation)

    def plan_wrapper(self, wrapper: Wrapper, batch: Batch, **changes: Any) -> None:
        options = self.scoring | {"causal": self.spec.causal, "head_dim_vo": self.spec.head_size_v} | changes
        wrapper.plan(batch.host.cu_seqlens_q, batch.host.cu_seqlens_k, *self.heads, **options)

    def without_sinks(self, call: Call) -> Result:
        return self.attend(call, call.state, call.q, readable(call.k), readable(call.v))


class Dense(Varlen):
    _last: tuple[tuple[int, ...], Planned] | None = None

    def without_sinks(self, call: Call) -> Result:
        (size, q_len), kv_len = call.q.shape[:2], call.k.shape[1]
        q, k, v = (readable(each.flatten(0, 1)) for each in (call.q, call.k, call.v))
        if call.mask is None:
            out, lse = self.attend(call, self._plan_for(size, q_len, kv_len), q, k, v)
        else:
            # A mask replaces the causal rule there, so the rule and the window go into it.
            visible = call.mask[:, 0] & visible_keys(self.spec.reach, q_len, kv_len, self.device)
            visible = visible.expand(size, q_len, kv_len)
            filtered = EmptyRowFilter(
                self.spec.replace(causal=False, window=None), dense_batch(size, q_len, kv_len, self.device)
            )
            state = self.planned(filtered, "fa2", custom_mask=visible.flatten(), causal=False, window_left=-1)
            out, lse = self.attend(call, state, q, k, v)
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
            batch = dense_batch(size, q_len, kv_len, self.device)
            last = self._last = shape, self.planned(EmptyRowFilter(self.spec, batch), self.generation(batch))
        return last[1]


def _table_buffers(fixed: Batch) -> list[Tensor]:
    """For `compressed_table`'s three results."""
    size, width = fixed.device.page_table.shape
    return [fixed.device.kv_lens.new_zeros(length) for length in (size + 1, size * width, size)]


class _Paged(_Standard):
    def without_sinks(self, call: Call) -> Result:
        check_cache_strides("flashinfer", call.k, call.v)
        state: Planned = call.state
        if state.generation == "fa3" and call.k.stride() != call.v.stride():
            # Those kernels take K's strides for V, and a plan is made before the cache is seen.
            state.instead = state.instead or self.planned(state.filtered, "fa2")
            state = state.instead
        return self.attend(call, state, call.q, (call.k, call.v))


class Prefill(_Paged):
    def graph_bytes(self, fixed: Batch) -> int:
        """In a graph it always splits the keys, and keeps float32 results for each tile that the bounds allow."""
        spec = self.spec
        rows = spec.num_heads * (fixed.max_q_len + 1) + spec.num_kv_heads * _TILE * fixed.size
        return rows * (spec.head_size_v + 1) * 4 + 32

    def new_wrapper(self, memory: Tensor, generation: str, fixed: Batch | None) -> Any:
        graph: dict[str, Any] = {}
        if fixed is not None:
            names = ("paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")
            graph = {"use_cuda_graph": True, "max_total_num_rows": fixed.max_q_len}
            graph |= dict(zip(names, _table_buffers(fixed), strict=True))
            graph["qo_indptr_buf"] = torch.zeros_like(fixed.device.cu_seqlens_q)
        if fixed is not None and "tree" in self.spec.needs:
            packed = fixed.max_q_len * fixed.max_kv_len // 8 + fixed.size + 1
            graph["custom_mask_buf"] = torch.zeros(packed, dtype=torch.uint8, device=self.device)
            graph["mask_indptr_buf"] = torch.zeros_like(fixed.device.cu_seqlens_q)
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(memory, "NHD", backend=generation, **graph)

    def plan_wrapper(self, wrapper: Wrapper, batch: Batch, **changes: Any) -> None:
        options = self.scoring | {"causal": self.spec.causal} | item_positions(batch, self.device)
        # A graph has captured the kernel with a mask, so there a step of chains takes one too.
        if batch.tree or (batch.fixed and "tree" in self.spec.needs):
            mask = tree_mask(self.spec.pattern, batch).to(self.device, non_blocking=True)
            options |= {"custom_mask": mask, "causal": False, "window_left": -1}
        wrapper.plan(batch.host.cu_seqlens_q, *compressed_table(batch), *self.heads, batch.page_size, **options)


class Decode(_Paged):
    def new_wrapper(self, memory: Tensor, generation: str, fixed: Batch | None) -> Any:
        graph: dict[str, Any] = {}
        if fixed is not None:
            names = ("paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")
            graph = {"use_cuda_graph": True, **dict(zip(names, _table_buffers(fixed), strict=True))}
        # Without tensor cores it has only some group sizes.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
        return wrapper(memory, "NHD", use_tensor_cores=True, backend=generation, **graph)

    def plan_wrapper(self, wrapper: Wrapper, batch: Batch, **changes: Any) -> None:
        wrapper.plan(*compressed_table(batch), *self.heads, batch.page_size, **self.scoring)


class LatentDecode(Wrapped):
    def generation(self, batch: Batch) -> str:
        return "fa3" if is_hopper(self.setup.platform) else "fa2"

    def new_wrapper(self, memory: Tensor, generation: str, fixed: Batch | None) -> Any:
        graph: dict[str, Any] = {}
        if fixed is not None:
            graph = dict(zip(("kv_indptr", "kv_indices", "kv_len_arr"), _table_buffers(fixed), strict=True))
            graph |= {"use_cuda_graph": True, "qo_indptr": torch.zeros_like(fixed.device.cu_seqlens_q)}
        return flashinfer.mla.BatchMLAPagedAttentionWrapper(memory, backend=generation, **graph)

    def plan_wrapper(self, wrapper: Wrapper, batch: Batch, **changes: Any) -> None:
        spec = self.spec
        # It reads the smallest and largest page id, so it is given the host's table where there is one.
        offsets, pages, _ = compressed_table(batch, on_host=not batch.device_plan)
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(batch.host.cu_seqlens_q, offsets, pages, batch.host.kv_lens),
            num_heads=spec.num_heads,
            head_dim_ckv=spec.head_size_v,
            head_dim_kpe=spec.head_size - spec.head_size_v,
            page_size=batch.page_size,
            causal=False,
            sm_scale=spec.softmax_scale,
            lse_mode="base2" if self.with_lse else "none",
            **self.dtypes,
        )

    def without_sinks(self, call: Call) -> Result:
        check_cache_strides("flashinfer", call.k, call.v)
        return self.attend(call, call.state, call.q, call.k[:, :, 0])

    def launch(self, call: Call, wrapper: Wrapper, q: Tensor, *keys: Any, **results: Any) -> float:
        scales = {"ckv_scale": call.k_scale, "kpe_scale": call.k_scale} if self.spec.kv_dtype else {}
        wrapper.run(query=q, kv_cache=keys[0], **results, **scales)
        return call.v_scale / call.k_scale


def build(setup: Setup) -> Kernel:
    if setup.spec.form == "decode":
        return LatentDecode(setup) if setup.spec.latent else Decode(setup)
    if setup.spec.form == "prefill":
        return Prefill(setup)
    return Dense(setup) if setup.spec.form == "dense" else Varlen(setup)
