"""One step: from vLLM's batch to a plan for each kind of layer in a group."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

import attn_registry as ar

from . import log
from .impl import Metadata

Spans = list[list[tuple[int, int]]]


class Mode(NamedTuple):
    """What a step adds to a layer's spec."""

    form: str
    causal: bool
    spans: bool = False


class Builder(AttentionMetadataBuilder):
    """Chooses the backends when vLLM starts, and plans each step for the layers that share a block table."""

    # Full graphs for decode and verification. A mixed batch runs in vLLM's piecewise graphs, with attention outside.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._specs: list[ar.Spec] = list(dict.fromkeys(layer.impl.spec for layer in layers))
        self._scales_by_head = any(layer._k_scale.numel() > 1 for layer in layers)
        self._paged = self._specs[0].paged
        # Once drafts can be rejected, the host has only a bound on each length.
        self._speculative = vllm_config.speculative_config is not None
        self._layers: dict[Mode, dict[ar.Spec, ar.Attention]] = {}
        #: By the number of requests, the number of tokens and the mode.
        self._graph_plans: dict[tuple[int, int, Mode], dict[ar.Spec, ar.GraphPlan]] = {}

        causal = self._specs[0].causal and not vllm_config.attention_config.use_non_causal
        images = causal and vllm_config.model_config.is_mm_prefix_lm
        _refuse_other_masks(vllm_config.model_config, layers)
        for form in ("prefill", "decode") if self._paged else ("varlen",):
            self._bound(Mode(form, causal))
        if images:
            self._bound(Mode("prefill", causal, spans=True))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        mode = self._mode(batch)
        indices = self._indices(batch, mode)
        # vLLM does not say whether it will replay a graph, so any step of a captured shape goes through its plan.
        captured = self._graph_plans.get((batch.num_reqs, batch.num_actual_tokens, mode), {})
        for plan in captured.values():
            plan.update(**indices)

        if mode.causal and (spans := _spans(batch)):
            mode = Mode("prefill", mode.causal, spans=True)
            indices, captured = self._indices(batch, mode) | {"spans": spans}, {}
        plans = {spec: (attn, captured.get(spec) or attn.plan(**indices)) for spec, attn in self._bound(mode).items()}
        return Metadata(batch.num_actual_tokens, batch.slot_mapping, plans, batch.num_reqs)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Metadata:
        batch = common_attn_metadata
        size, tokens, mode = key = batch.num_reqs, batch.num_actual_tokens, self._mode(batch)
        longest = batch.block_table_tensor.shape[1] * self.kv_cache_spec.block_size if self._paged else tokens
        # Graphs of one shape share a plan, since each holds its addresses.
        if key not in self._graph_plans:
            layers = self._bound(mode).items()
            self._graph_plans[key] = {spec: attn.graph_plan(size, longest, tokens) for spec, attn in layers}
        return self.build(0, batch)

    def _mode(self, batch: CommonAttentionMetadata) -> Mode:
        if not self._paged:
            return Mode("varlen", causal=False)
        one_each = batch.max_query_len == 1 and batch.num_actual_tokens == batch.num_reqs
        return Mode("decode" if one_each else "prefill", bool(batch.causal))

    def _indices(self, batch: CommonAttentionMetadata, mode: Mode) -> dict[str, Any]:
        """The arguments of a device plan. Lengths that the host knows exactly let every backend serve it."""
        size, on_host = batch.num_reqs, not self._speculative
        offsets = (batch.query_start_loc_cpu if on_host else batch.query_start_loc)[: size + 1]
        if not self._paged:
            longest = batch.max_query_len
            return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_q_len": longest, "max_kv_len": longest}
        return {
            "page_table": batch.block_table_tensor[:size],
            "kv_lens": (batch.seq_lens_cpu_upper_bound if on_host else batch.seq_lens)[:size],
            "cu_seqlens_q": None if mode.form == "decode" else offsets,
            "max_q_len": batch.max_query_len,
            "max_kv_len": batch.max_seq_len,
        }

    def _bound(self, mode: Mode) -> dict[ar.Spec, ar.Attention]:
        if mode not in self._layers:
            self._layers[mode] = {spec: _started(self._completed(spec, mode), self.device) for spec in self._specs}
        return self._layers[mode]

    def _completed(self, spec: ar.Spec, mode: Mode) -> ar.Spec:
        graphs = self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        needs = {
            "spans": mode.spans,
            "tensor_scales": self._scales_by_head and spec.kv_dtype,
            "any_cache_order": self._paged,
            "device_plan": self._speculative,
            "cuda_graph": graphs and not mode.spans and (mode.form != "prefill" or self._speculative),
        }
        return spec.replace(
            form=mode.form,
            causal=mode.causal,
            window=spec.window and (spec.window[0], 0 if mode.causal else spec.window[0]),
            head_size_v=spec.head_size_v if spec.latent else self.kv_cache_spec.head_size_v,
            page_size=self.kv_cache_spec.block_size if self._paged else None,
            needs=[*spec.needs, *(need for need, wanted in needs.items() if wanted)],
        )


_logged: set[str] = set()


def _started(spec: ar.Spec, device: torch.device) -> ar.Attention:
    attn = ar.Attention(spec, device=device)
    choice = attn.selection
    assert choice is not None, "a layer with a device has selected"
    # vLLM splits one kind of layer over several groups.
    if (line := f"Attention backend {choice.pin} ({spec}): {choice.reason}") not in _logged:
        _logged.add(line)
        log.info("%s", line)
    attn.warmup()
    return attn


def _refuse_other_masks(model_config: Any, layers: list[Any]) -> None:
    remedy = "which attn-registry does not implement. Choose another --attention-backend."
    if model_config.is_diffusion:
        raise ar.AttentionError(f"A diffusion model mixes causal and bidirectional requests in one batch, {remedy}")
    if model_config.is_mm_prefix_lm and any(getattr(each, "mm_prefix_clamp_sliding_window", False) for each in layers):
        raise ar.AttentionError(f"This model applies its window inside an image's span, {remedy}")


def _spans(batch: CommonAttentionMetadata) -> Spans | None:
    """The image spans that hold some of this step's tokens, if there are any. vLLM's include their last position."""
    ranges = {request: found for request, found in (batch.mm_req_doc_ranges or {}).items() if found}
    if not ranges:
        return None
    # Images lie in prompts, where the host's lengths are exact.
    offsets, lengths = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
    spans: Spans = [[] for _ in range(batch.num_reqs)]
    for request, found in ranges.items():
        end = lengths[request]
        begin = end - (offsets[request + 1] - offsets[request])
        spans[request] = [(first, min(last + 1, end)) for first, last in found if first < end and last >= begin]
    return spans if any(spans) else None
