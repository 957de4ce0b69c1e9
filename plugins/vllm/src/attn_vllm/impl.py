"""One layer: what it needs, its cache write and its call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType, MLAAttentionImpl
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

import attn_registry as ar

#: By vLLM's names. It allocates these caches as bytes.
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass
class Metadata:
    """One step of a group of layers. vLLM's wrappers for chunks and cross-attention set attributes on it."""

    num_actual_tokens: int
    slot_mapping: Tensor
    #: By the `spec` of each impl in the group.
    plans: dict[ar.Spec, tuple[ar.Attention, ar.Plan]]

    # vLLM's latent layer reads these. They send every token through `forward_mqa`, which reads the cache in place.
    num_decodes: int
    num_prefills = 0
    prefill = None
    decode = True

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class Impl(AttentionImpl):
    """A decoder, encoder or cross-attention layer.

    Attributes:
        spec: What is known when the model is built. The builder adds the cache's shape and each step's form.
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse(**others)
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype = kv_cache_dtype
        # vLLM itself hands such a layer its target's cache, and skips the write.
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.spec = ar.Spec(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            dtype=torch.get_default_dtype(),
            form="varlen" if encoder else "prefill",
            causal=attn_type == AttentionType.DECODER,
            scale=scale,
            window=_window(sliding_window),
            softcap=logits_soft_cap or None,
            kv_dtype=None if encoder else _kv_dtype(kv_cache_dtype),
            needs=[need for need, given in (("sinks", sinks), ("alibi", alibi_slopes)) if given is not None],
        )

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not kv_cache.numel():
            return
        count = min(len(key), len(slots))
        arguments = (key[:count], value[:count], *self._caches(kv_cache), slots[:count])
        if _vllm_writes(self.spec) and key.shape == value.shape:
            triton_reshape_and_cache_flash(*arguments, "auto", layer._k_scale, layer._v_scale)
        else:
            ar.write_cache(*arguments, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        _refuse(output_scale=output_scale, output_block_scale=output_block_scale)
        if attn_metadata is None:  # A profiling run.
            return output.zero_()
        count = attn_metadata.num_actual_tokens
        attn, plan = attn_metadata.plans[self.spec]
        k, v = self._caches(kv_cache) if self.spec.paged else (key[:count], value[:count])
        options: dict[str, Any] = {"sinks": self.sinks, "alibi_slopes": self.alibi_slopes, **self._scales(layer)}
        attn(query[:count], k, v, plan, out=output[:count], **options)
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of vLLM's (blocks, KV heads, block size, K then V)."""
        cache = _typed(kv_cache, self.kv_cache_dtype).transpose(1, 2)
        k, v = cache.split_with_sizes((self.head_size, cache.shape[-1] - self.head_size), -1)
        return k, v

    def _scales(self, layer: Any) -> dict[str, Any]:
        if not self.spec.kv_dtype:
            return {}
        if layer._k_scale.numel() > 1:
            return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}


class LatentImpl(MLAAttentionImpl):
    """A latent layer in its absorbed form. vLLM applies the projections on both sides of it."""

    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_lora_rank: int,
        **others: Any,
    ) -> None:
        _refuse(**{name: value for name, value in others.items() if name not in _APPLIED_BY_VLLM})
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, kv_cache_dtype
        self.spec = ar.Spec(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            head_size_v=kv_lora_rank,
            latent=True,
            dtype=torch.get_default_dtype(),
            form="prefill",
            causal=attn_type == AttentionType.DECODER,
            scale=scale,
            window=_window(sliding_window),
            softcap=logits_soft_cap or None,
            kv_dtype=_kv_dtype(kv_cache_dtype),
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if _vllm_writes(self.spec):
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale)
        elif kv_cache.numel():
            slots = slot_mapping.flatten()[: len(k_pe)]
            rows = torch.cat([kv_c_normed[:, None], k_pe], -1)[: len(slots)]
            scale = k_scale if self.spec.kv_dtype and not skip_scale else 1.0
            ar.write_cache(rows, None, *self._caches(kv_cache), slots, k_scale=scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        attn, plan = attn_metadata.plans[self.spec]
        scale = layer._k_scale_float if self.spec.kv_dtype else 1.0
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return attn(q, *self._caches(kv_cache), plan, k_scale=scale), None

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of vLLM's (blocks, block size, head size)."""
        k = _typed(kv_cache, self.kv_cache_dtype).unsqueeze(2)
        return k, k[..., : self.spec.head_size_v]


_APPLIED_BY_VLLM = {
    *("q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim", "kv_b_proj"),
    "kv_sharing_target_layer_name",
}


def _refuse(**arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ar.AttentionError(
            f"This model passes its attention {', '.join(given)}, which attn-registry does not implement. "
            "Choose another --attention-backend."
        )


def _vllm_writes(spec: ar.Spec) -> bool:
    """On a GPU its write is one kernel, and ours is several. But on some AMD cards it has another kind of fp8."""
    return current_platform.is_cuda_alike() and not spec.kv_dtype


def _window(size: int | None) -> tuple[int, int] | None:
    """vLLM counts the query's own key. Without causality, the window reaches as far to the right."""
    return None if size is None else (size - 1, size - 1)


def _kv_dtype(name: str) -> torch.dtype | str | None:
    return None if name == "auto" else FP8.get(name, name)


def _typed(kv_cache: Tensor, name: str) -> Tensor:
    return kv_cache.view(FP8[name]) if name in FP8 else kv_cache
