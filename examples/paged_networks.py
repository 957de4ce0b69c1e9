"""For paged_runner.py: a Transformers model's own weights and norms, around attention over our cache."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import attn_registry as ar


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


class Network:
    """Llama and its kin. The runner owns the cache, and writes the new tokens before it attends."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, model.config
        self.caches: list[tuple[Tensor, Tensor]] = []

    def spec_fields(self) -> dict[str, Any]:
        return {"num_kv_heads": self.config.num_key_value_heads, "head_size": self.config.head_dim}

    def allocate(self, layout: ar.CacheLayout, num_pages: int) -> None:
        self.layout = layout
        self.caches = [layout.allocate(num_pages, self.model.device) for _ in self.model.model.layers]

    def __call__(self, attn: ar.Attention, plan: ar.Plan, inputs: Tensor) -> Tensor:
        """`inputs` has two rows: each token, and its position."""
        body, (tokens, positions) = self.model.model, inputs
        x = body.embed_tokens(tokens)
        angles = [each[0, :, None] for each in body.rotary_emb(x, positions[None])]
        for layer, cache in zip(body.layers, self.caches, strict=True):
            own = layer.self_attn
            x = x + own.o_proj(self.attend(own, layer.input_layernorm(x), angles, attn, plan, cache).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x)[None])[0]
        return body.norm(x)

    def attend(
        self, own: nn.Module, x: Tensor, angles: list[Tensor], attn: ar.Attention, plan: ar.Plan, cache: tuple
    ) -> Tensor:
        q, k, v = (each(x).unflatten(1, (-1, own.head_dim)) for each in (own.q_proj, own.k_proj, own.v_proj))
        ar.write_cache(rotated(k, *angles), v, *cache, plan.slots)
        return attn(rotated(q, *angles), *cache, plan)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copies cached tokens from some slots to others."""
        where = sources // self.layout.page_size, sources % self.layout.page_size
        for k_cache, v_cache in self.caches:
            values = None if self.layout.latent else v_cache[where].float()
            ar.write_cache(k_cache[where].float(), values, k_cache, v_cache, targets)


class LatentNetwork(Network):
    """DeepSeek-V3. A token keeps one row, which is never expanded: the queries and results are projected instead."""

    def spec_fields(self) -> dict[str, Any]:
        rank, scale = self.config.kv_lora_rank, self.model.model.layers[0].self_attn.scaling
        sizes = {"num_kv_heads": 1, "head_size": rank + self.config.qk_rope_head_dim, "head_size_v": rank}
        return sizes | {"latent": True, "scale": scale}

    def attend(
        self, own: nn.Module, x: Tensor, angles: list[Tensor], attn: ar.Attention, plan: ar.Plan, cache: tuple
    ) -> Tensor:
        config = self.config
        q = own.q_proj(x) if config.q_lora_rank is None else own.q_b_proj(own.q_a_layernorm(own.q_a_proj(x)))
        q, q_rope = q.unflatten(1, (own.num_heads, -1)).split([config.qk_nope_head_dim, config.qk_rope_head_dim], -1)
        row, k_rope = own.kv_a_proj_with_mqa(x)[:, None].split([config.kv_lora_rank, config.qk_rope_head_dim], -1)
        if config.rope_interleave:
            q_rope, k_rope = (torch.cat([each[..., ::2], each[..., 1::2]], -1) for each in (q_rope, k_rope))
        expansion = own.kv_b_proj.weight.unflatten(0, (own.num_heads, -1))
        to_keys, to_values = expansion.split([config.qk_nope_head_dim, config.v_head_dim], 1)

        ar.write_cache(torch.cat([own.kv_a_layernorm(row), rotated(k_rope, *angles)], -1), None, *cache, plan.slots)
        q = torch.cat([torch.einsum("thd,hdr->thr", q, to_keys), rotated(q_rope, *angles)], -1)
        return torch.einsum("thr,hdr->thd", attn(q, *cache, plan), to_values)


def network_for(model: PreTrainedModel) -> Network:
    return LatentNetwork(model) if hasattr(model.config, "kv_lora_rank") else Network(model)
