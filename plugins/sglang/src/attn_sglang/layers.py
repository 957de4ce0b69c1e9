"""What a model's layers need, read at start-up; and what the adapter refuses then."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import NoOpMHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from torch import Tensor, nn

import attn_registry as ar

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")


class Kind(NamedTuple):
    """Layers that share a plan."""

    #: In the prefill form; or varlen, for the layers with which a latent model expands a prompt without a prefix.
    spec: ar.Spec
    #: Its pool, which has slot numbers of its own: SGLang's "full" or "swa".
    pool: str


class Layer(NamedTuple):
    kind: Kind
    alibi_slopes: Tensor | None


def read_layers(runner: Any) -> dict[nn.Module, Layer]:
    """Each `RadixAttention` of the runner's model.

    Raises:
        AttentionError: The server's settings or a layer ask for something that the adapter cannot do.
    """
    owners = {
        layer: owner
        for owner in runner.model.modules()
        for layer in owner.children()
        if isinstance(layer, RadixAttention)
    }
    refuse([*_unfit_settings(runner)] or [gap for layer in owners for gap in _unfit_layer(runner, layer)])
    return {
        layer: Layer(_kind(runner, layer, owner), getattr(owner, "alibi_slopes", None))
        for layer, owner in owners.items()
    }


def refuse(gaps: list[str]) -> None:
    if gaps:
        raise ar.AttentionError(
            f"attn-registry's SGLang adapter does not implement {'; '.join(dict.fromkeys(gaps))}. "
            "Do without that, or choose another --attention-backend."
        )


def _unfit_settings(runner: Any) -> Iterator[str]:
    parallel, pool = get_parallel(), runner.token_to_kv_pool
    gaps = {
        "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "--enable-torch-compile": get_exec().graph.enable_torch_compile,
        "diffusion decoding (--dllm-algorithm)": get_exec().dllm.dllm_algorithm is not None,
        "a draft model: give it a --speculative-draft-attention-backend of SGLang's own": runner.is_draft_worker,
        "running without a KV cache": isinstance(pool, NoOpMHATokenToKVPool),
        f"--kv-cache-dtype {runner.server_args.kv_cache_dtype}": runner.server_args.kv_cache_dtype not in _CACHE_DTYPES,
        "sparse attention with an indexer": getattr(runner.model_config.hf_text_config, "index_topk", None),
    }
    return (what for what, asked in gaps.items() if asked)


def _unfit_layer(runner: Any, layer: Any) -> Iterator[str]:
    bidirectional = layer.attn_type != AttentionType.DECODER
    gaps = {
        "cross-attention": layer.is_cross_attention,
        "a bidirectional prompt in chunks: pass --chunked-prefill-size -1": (
            bidirectional and get_schedule().chunked_prefill_size > 0
        ),
        f"the soft cap '{layer.logit_capping_method}'": layer.logit_cap and layer.logit_capping_method != "tanh",
        f"the position encoding '{layer.pos_encoding_mode}'": layer.pos_encoding_mode != "NONE",
        "a temperature that grows with length": layer.xai_temperature_len > 0,
        "a window anchored at a block's start": layer.window_anchor_at_start,
        "an output dtype other than the model's": layer.out_dtype not in (None, runner.dtype),
        "a cache layout other than NHD": _stored(runner, layer).key().ndim != 3,
    }
    return (what for what, asked in gaps.items() if asked)


def _stored(runner: Any, layer: Any) -> Any:
    return runner.token_to_kv_pool.layer_router.layer(layer.layer_id)


def _kind(runner: Any, layer: Any, owner: nn.Module) -> Kind:
    cache, causal = _stored(runner, layer).key(), layer.attn_type == AttentionType.DECODER
    # SGLang passes sinks with each call, and ALiBi slopes not at all. Both belong to the module around the layer.
    needs = {
        "sinks": any("sink" in name for name, _ in owner.named_parameters(recurse=False)),
        "alibi": getattr(owner, "alibi_slopes", None) is not None,
    }
    left = layer.sliding_window_size
    spec = ar.Spec(
        num_heads=layer.tp_q_head_num,
        num_kv_heads=layer.tp_k_head_num,
        head_size=layer.qk_head_dim,
        head_size_v=layer.v_head_dim,
        dtype=runner.dtype,
        form="varlen",
        causal=causal,
        scale=layer.scaling,
        window=(left, 0 if causal else left) if left >= 0 else None,
        chunk=runner.model_config.attention_chunk_size if layer.use_irope else None,
        softcap=layer.logit_cap or None,
        needs=[need for need, wanted in needs.items() if wanted],
    )
    if not runner.use_mla_backend or cache.shape[1:] == (layer.tp_k_head_num, layer.qk_head_dim):
        paged = {"page_size": runner.page_size, "kv_dtype": cache.dtype, "latent": runner.use_mla_backend}
        spec = spec.replace(form="prefill", **paged, needs=[*spec.needs, "any_cache_order"])
    in_window_pool = runner.token_to_kv_pool.layer_router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
    return Kind(spec, IdSpaceKind.SLIDING_WINDOW if in_window_pool else IdSpaceKind.FULL)
