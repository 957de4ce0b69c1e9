"""The five functions of FlashInfer that reach TensorRT-LLM's kernels. None of them plans."""

import dataclasses
import math
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from flashinfer import decode, mla, prefill
from torch import Tensor

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import (
    Batch,
    Call,
    EmptyRowFilter,
    Kernel,
    Result,
    aligned,
    check_cache_strides,
    dense_batch,
    rounded_query,
    run_in_slices,
    workspace,
)

from . import skip_softmax


class _Trtllm(Kernel):
    #: It loads or configures its kernels once in a process, on the device that is current then.
    one_device = True
    #: The batch is the Z axis of its grid. Past this, trtllm-gen prints an error and leaves the output unwritten.
    most_requests = 65_535
    _devices: ClassVar[dict[str | None, int]] = {}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        index = setup.platform.index
        if self.one_device and (first := self._devices.setdefault(setup.variant, index)) != index:
            raise AttentionError(
                f"{setup.variant} sets itself up for one GPU in a process, and has cuda:{first} already. "
                "Start a process for each GPU."
            )
        left = setup.spec.reach[0]
        self.window_left, self.skip_softmax = -1 if left is None else left, skip_softmax(setup)
        self._last_dense: tuple[tuple[int, int, int], EmptyRowFilter] | None = None

    @abstractmethod
    def attend(self, call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor, **common: Any) -> Tensor | None:
        """Fills `common["out"]`, and returns the LSE in base 2 if the call asks for it."""

    def plan(self, batch: Batch) -> EmptyRowFilter:
        return EmptyRowFilter(self.spec, batch)

    def update(self, state: EmptyRowFilter, batch: Batch) -> None:
        state.update(batch)

    def run(self, call: Call) -> Result:
        dense = self.spec.form == "dense"
        filtered: EmptyRowFilter = self._dense_plan(call) if dense else call.state
        q, k, v = (each.flatten(0, 1) if dense else each for each in (call.q, call.k, call.v))
        sinks = None if call.sinks is None else call.sinks.float().contiguous()
        packed = dataclasses.replace(call, q=filtered.queries(q), k=k, v=v, sinks=sinks, batch=filtered.batch)
        out, lse = run_in_slices(self._launch, packed, "varlen" if dense else self.spec.form, self.most_requests)
        out, lse = filtered.restored(out, lse, sinks)
        return out.view(*call.q.shape[:-1], -1), None if lse is None else lse.view(call.q.shape[:-1])

    def _launch(self, call: Call) -> Result:
        assert call.batch is not None
        q = aligned(call.q.contiguous())
        out = q.new_empty((*q.shape[:2], self.spec.head_size_v))
        # Each variant has its own: XQA keeps semaphores there, which the others would overwrite.
        scratch = workspace(f"trtllm_mha.{self.setup.variant}", self.device, self.setup.options["workspace_mib"] << 20)
        common = {"bmm1_scale": self.spec.softmax_scale * call.k_scale, "bmm2_scale": call.v_scale, "out": out}
        common |= {"workspace_buffer": scratch.memory, "seq_lens": call.batch.device.kv_lens, "sinks": call.sinks}
        with scratch.lock:
            lse = self.attend(call, call.batch, q, call.k, call.v, window_left=self.window_left, **common)
        return out, None if lse is None else lse.mul_(math.log(2))

    def _dense_plan(self, call: Call) -> EmptyRowFilter:
        shape, last = (len(call.q), call.q.shape[1], call.k.shape[1]), self._last_dense
        if last is None or last[0] != shape:
            last = self._last_dense = shape, EmptyRowFilter(self.spec, dense_batch(*shape, self.device))
        return last[1]


def _sequences(batch: Batch) -> dict[str, Any]:
    """In a fixed batch the maxima are bounds, as they must be: the host picks its kernel from them at capture."""
    return {
        "batch_size": len(batch.kv_lens),
        "max_q_len": batch.max_q_len,
        "max_kv_len": batch.max_kv_len,
        "cum_seq_lens_q": batch.device.cu_seqlens_q,
        "cum_seq_lens_kv": batch.device.cu_seqlens_k,
    }


class Gen(_Trtllm):
    def attend(self, call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor, **common: Any) -> Tensor | None:
        spec = self.spec
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if call.return_lse else None
        common |= {"lse": lse, "return_lse": call.return_lse, "skip_softmax_threshold_scale_factor": self.skip_softmax}
        if not spec.paged:
            common |= {"attention_sinks": common.pop("sinks"), "is_causal": spec.causal, "o_sf_scale": -1.0}
            keys = aligned(k.contiguous()), aligned(v.contiguous())
            prefill.trtllm_ragged_attention_deepseek(q, *keys, enable_pdl=None, **_sequences(batch), **common)
            return lse

        check_cache_strides("trtllm_gen", k, v, alike=True)
        if spec.kv_dtype and (spec.form == "prefill" or spec.dtype == "float16" or spec.latent):
            q = rounded_query(q, k.dtype)
        if spec.latent:
            self._latent(call, batch, q, **common)
            return lse
        common |= {"kv_layout": "NHD", "block_tables": batch.device.page_table}
        if spec.form == "decode":
            common |= {"max_seq_len": batch.max_kv_len, "multi_ctas_kv_counter_buffer": self._counters(len(q))}
            decode.trtllm_batch_decode_with_kv_cache(q, (k, v), backend="trtllm-gen", **common)
        else:
            right = -1 if spec.causal or spec.reach[1] is None else spec.reach[1]
            common |= {"causal": spec.causal, "window_right": right, **_sequences(batch)}
            common["multi_ctas_kv_counter_buffer"] = self._counters(len(batch.kv_lens))
            prefill.trtllm_batch_context_with_kv_cache(q, (k, v), **common)
        return lse

    def _latent(self, call: Call, batch: Batch, q: Tensor, out: Tensor, window_left: int, **common: Any) -> None:
        spec = self.spec
        # With one KV head, a tensor of scales is the one value that the kernel reads.
        for name, scales in (("bmm1_scale", call.k_scales), ("bmm2_scale", call.v_scales)):
            common[name] = common[name] if scales is None else scales * common[name]
        mla.trtllm_batch_decode_with_kv_cache_mla(
            q[:, None],
            call.k.transpose(1, 2),
            qk_nope_head_dim=128,
            kv_lora_rank=spec.head_size_v,
            qk_rope_head_dim=spec.head_size - spec.head_size_v,
            block_tables=batch.device.page_table,
            max_seq_len=batch.max_kv_len,
            out=out[:, None],
            backend="trtllm-gen",
            multi_ctas_kv_counter_buffer=self._counters(len(q)),
            **common,
        )

    def _counters(self, requests: int) -> Tensor | None:
        """The kernels leave them at zero. For a batch beyond these, upstream makes its own at each call."""
        counters = workspace("trtllm_mha.counters", self.device, 1 << 20).memory
        return counters if 4 * requests * self.spec.num_heads <= len(counters) else None


class Xqa(_Trtllm):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # Hopper's kernel for an fp8 cache has the KV heads on that axis too.
        self.most_requests //= setup.spec.num_kv_heads if setup.spec.kv_dtype else 1

    def attend(self, call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor, **common: Any) -> None:
        check_cache_strides("xqa", k, v, alike=True)
        common |= {"kv_layout": "NHD", "block_tables": batch.device.page_table, "max_seq_len": batch.max_kv_len}
        decode.trtllm_batch_decode_with_kv_cache(q, (k, v), backend="xqa", **common)


class FmhaV2(_Trtllm):
    one_device = False

    def attend(self, call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor, **common: Any) -> None:
        spec = self.spec
        if spec.paged:
            # The host has checked that each page's V follows its K, in one of the two orders.
            layout = "Q_PAGED_KV_NHD" if k[0].is_contiguous() else "Q_PAGED_KV_HND"
            page = k if layout.endswith("NHD") else k.transpose(1, 2)
            keys = page.as_strided((len(k), 2, *page.shape[1:]), (2 * k[0].numel(), k[0].numel(), *page.stride()[1:]))
            common["block_tables"] = batch.device.page_table
            q = rounded_query(q, k.dtype) if spec.kv_dtype else q
        else:
            layout, keys = "CONTIGUOUS_Q_KV", torch.stack([k, v], 1).contiguous()
        # Under "causal", a window of (0, 0) would be no window at all.
        mode = "sliding_window" if self.window_left >= 0 else "causal" if spec.causal else "padding"
        common |= {"logits_soft_cap_scale": spec.softcap, "skip_softmax_threshold_scale_factor": self.skip_softmax or 0}
        prefill.trtllm_fmha_v2_prefill((q, keys), layout, mask_mode=mode, **_sequences(batch), **common)
