"""SGLang's attention backend: a plan for each kind of layer at each step, and each layer's write and call."""

from __future__ import annotations

from typing import Any, NamedTuple

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, layer_window_locs
from sglang.srt.model_executor import cuda_graph_config as graphs
from sglang.srt.runtime_context import get_spec
from torch import Tensor

import attn_registry as ar

from . import batches
from .layers import Kind, read_layers, refuse

# SGLang's own code for these models builds a mask for its Triton backend, and leaves other backends causal.
_IMAGES_ARE_SPANS = {"Gemma3ForConditionalGeneration"}


class Mode(NamedTuple):
    """What a step adds to a layer's spec."""

    form: str
    needs: tuple[str, ...] = ()


class Backend(AttentionBackend):
    """Chooses the backends when SGLang starts, and plans each step."""

    needs_cpu_seq_lens = True
    # Keeps SGLang from capturing the planning itself.
    requires_eager_metadata = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids, self.device = runner.runner_ids, runner.device
        self._capacity: int = runner.req_to_token_pool.req_to_token.shape[1]
        self._layers = read_layers(runner)
        self._kinds = list(dict.fromkeys(layer.kind for layer in self._layers.values()))
        self._pools = {kind.pool for kind in self._kinds}
        self._images = not _IMAGES_ARE_SPANS.isdisjoint(runner.model_config.hf_config.architectures)
        self._bound_layers: dict[Mode, dict[Kind, ar.Attention]] = {}
        #: By the number of requests and the mode.
        self._graph_plans: dict[tuple[int, Mode], dict[Kind, ar.GraphPlan]] = {}
        self._slots: dict[str, Tensor] = {}
        self.forward_metadata: dict[Kind, tuple[ar.Attention, ar.Plan]] = {}

        captured = ("cuda_graph",) if _captures_graphs(runner) else ()
        tree = ("tree",) if runner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 1) > 1 else ()
        self._decode = Mode("decode", captured)
        self._verify = Mode("prefill", ("device_plan", *captured, *tree))
        self._bound(Mode("prefill"))
        self._bound(self._decode if runner.spec_algorithm.is_none() else self._verify)
        if self._images:
            self._bound(Mode("prefill", ("spans",)))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        batch = forward_batch
        if batch.forward_mode.is_idle() or not batch.batch_size:
            return
        mode, steps = self._steps(batch)
        self.forward_metadata = {
            kind: (attn, attn.plan(**steps[kind])) for kind, attn in self._bound(mode).items() if kind in steps
        }
        self.init_forward_metadata_in_graph(batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch = forward_batch
        if batch.forward_mode.is_extend_without_speculative():
            refuse(["prefill inside a full CUDA graph"])
        mode, steps = self._steps(batch)
        layers, key = self._bound(mode), (batch.batch_size, mode)
        # Graphs of one shape share a plan, since each holds its addresses.
        if key not in self._graph_plans:
            size = batch.batch_size
            self._graph_plans[key] = {
                kind: layers[kind].graph_plan(size, self._capacity, size * step["max_q_len"])
                for kind, step in steps.items()
            }
        for kind, plan in self._graph_plans[key].items():
            plan.update(**steps[kind])
        self.forward_metadata = {kind: (layers[kind], plan) for kind, plan in self._graph_plans[key].items()}

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._slots = {pool: self.runner_ids.ids_in(pool, forward_batch.out_cache_loc) for pool in self._pools}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each graph plan has its own buffers."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """SGLang calls this if it planned before the draft had ended. A chain's plan holds whatever the tokens are."""
        if "tree" in self._verify.needs:
            refuse(["trees with SGLANG_ENABLE_OVERLAP_PLAN_STREAM"])

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        refuse([f"the argument {name}" for name, value in others.items() if value is not None and value is not False])
        kind, alibi_slopes = self._layers[layer]
        if kind not in self.forward_metadata:
            refuse(["a latent layer in its expanded form over a cached prefix"])
        attn, plan = self.forward_metadata[kind]
        if kind.spec.paged:
            if save_kv_cache and k is not None:
                self._write(layer, kind, k, v)
            k, v = self._caches(layer, kind.spec)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out: Tensor = attn(q, k, v, plan, sinks=sinks, alibi_slopes=alibi_slopes, **_scales(layer, kind.spec))
        return out.flatten(1)

    forward_decode = forward_extend

    def _write(self, layer: Any, kind: Kind, k: Tensor, v: Tensor | None) -> None:
        """SGLang's own write is one kernel, but it neither saturates fp8 nor scales a latent cache."""
        spec, slots = kind.spec, self._slots[kind.pool][: len(k)]
        if spec.kv_dtype:
            ar.write_cache(k, None if spec.latent else v, *self._caches(layer, spec), slots, **_scales(layer, spec))
        else:
            where = KVWriteLoc(slots, window_locs=layer_window_locs(self.token_to_kv_pool, layer.layer_id, slots))
            self.kv_layers.layer(layer.layer_id).store(layer, where, k, v)

    def _caches(self, layer: Any, spec: ar.Spec) -> tuple[Tensor, Tensor]:
        """Views of SGLang's (slots, KV heads, head size)."""
        stored, pages = self.kv_layers.read(layer.layer_id), (-1, spec.page_size)
        k = stored.key().unflatten(0, pages)
        return k, k[..., : spec.head_size_v] if spec.latent else stored.value().unflatten(0, pages)

    def _steps(self, batch: Any) -> tuple[Mode, dict[Kind, dict[str, Any]]]:
        """The mode, and the plan's arguments for each kind of layer that can run in this step."""
        step, forward_mode = batches.lengths(batch, self._capacity), batch.forward_mode
        if forward_mode.is_decode_or_idle():
            mode = self._decode
        elif forward_mode.is_target_verify():
            if batch.ragged_verify_layout is not None:
                refuse(["ragged verification"])
            mode = self._verify
            if "tree" in mode.needs:
                step["tree"] = batches.tree(batch)
        elif spans := batches.spans(batch, self._images):
            mode, step = Mode("prefill", ("spans",)), step | {"spans": spans}
        else:
            mode = Mode("prefill")

        steps = {}
        requests, longest = batch.req_pool_indices, step["max_kv_len"]
        tables = {pool: batches.page_table(self.runner_ids, pool, requests, longest) for pool in self._pools}
        for kind in self._kinds:
            if kind.spec.paged:
                steps[kind] = step | {"page_table": tables[kind.pool]}
            elif forward_mode.is_extend_without_speculative() and not any(batch.extend_prefix_lens_cpu):
                steps[kind] = step | {"kv_lens": None, "cu_seqlens_k": step["cu_seqlens_q"]}
        return mode, steps

    def _bound(self, mode: Mode) -> dict[Kind, ar.Attention]:
        if mode not in self._bound_layers:
            layers = {}
            for kind in self._kinds:
                # A varlen layer only ever sees prompts.
                if kind.spec.paged or (mode.form == "prefill" and mode != self._verify):
                    form = mode.form if kind.spec.paged else "varlen"
                    spec = kind.spec.replace(form=form, needs=[*kind.spec.needs, *mode.needs])
                    layers[kind] = ar.Attention(spec, device=self.device)
                    layers[kind].warmup()
            self._bound_layers[mode] = layers
        return self._bound_layers[mode]


def _scales(layer: Any, spec: ar.Spec) -> dict[str, Any]:
    """A checkpoint's scales are tensors with a copy on the host. Those of --quantization-param-path are floats."""
    if not spec.kv_dtype or layer.k_scale is None:
        return {}
    k_scale, v_scale = layer.k_scale_float or layer.k_scale, layer.v_scale_float or layer.v_scale
    return {"k_scale": k_scale} if spec.latent else {"k_scale": k_scale, "v_scale": v_scale}


def _captures_graphs(runner: Any) -> bool:
    return runner.device != "cpu" and not graphs.check_cuda_graph_backend(graphs.Phase.DECODE, graphs.Backend.DISABLED)
