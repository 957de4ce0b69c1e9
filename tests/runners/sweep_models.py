"""Builds a tiny random model of any Transformers type, by shrinking its default config."""

import copy
import dataclasses
import importlib
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, ResNetConfig
from transformers.models.auto import modeling_auto

VOCABULARY, LAYERS = 256, 4
MOST_PARAMETERS = 40_000_000


class Size(NamedTuple):
    #: None keeps the config's own widths and heads.
    width: int | None
    heads: int
    few_layers: bool


# Tried in order. Some types fix their head size, and some name their layers by number.
SIZES = [Size(64, 4, True), Size(256, 2, True), Size(64, 4, False), Size(128, 2, True), Size(256, 2, False)]
SIZES += [Size(None, 0, True), Size(None, 0, False)]

# The first head that a type has is used.
_HEADS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM"]
_DEPTH = r"(.*_)?(layers?|depth|num_blocks)"
_NOT_DEPTH = r".*(shared|dense|window|nextn|mtp|feature|extract|conv|pattern|backward|boundary).*"
_WIDTH = (
    r".*(hidden|intermediate|embed|embd|emb_|ffn|dim|d_model|d_ff|dff|d_inner|channels|units|proj|width|output_size).*"
)
_NOT_WIDTH = r".*(position|pos_|num_.*embed|layers|vocab|mel|patch_dim|max_|input_|in_channels|_base|kernel|stride).*"
_HEAD_SIZE = r"(.*_)?(head_dim|head_size|dim_head|d_head|d_kv|kv_channels)"

#: Features that are off, or never felt by a dozen tokens, in a default config. Each applies where the field exists.
_FEATURES = {
    **dict.fromkeys(("sliding_window", "sliding_window_size", "local_attention", "attention_chunk_size"), 4),
    **dict.fromkeys(("attn_logit_softcapping", "attention_logit_cap"), 2.0),
    **dict.fromkeys(("index_topk", "indexer_budget"), 8),
    "use_sliding_window": True,
    "max_window_layers": 2,
    "query_pre_attn_scalar": 8,
    "attention_multiplier": 0.2,
    "scale_attn_by_inverse_layer_idx": True,
    "num_kv_shared_layers": 2,
    "index_block_size": 2,
    "index_topk_blocks": 2,
}
#: For fields that a default config leaves at None, though its model needs them.
_MISSING = {"head_dim": 16, "num_key_value_heads": 2, "moe_intermediate_size": 64, "n_shared_experts": 1}
_SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_experts_per_token"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "mamba_n_groups"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank", "mamba_d_state", "ssm_state_size"), 16),
    **dict.fromkeys(("mamba_chunk_size", "num_queries", "max_source_positions"), 16),
    "n_groups": 1,
    "ngram_vocab_size_base": 64,
    **dict.fromkeys(("num_embeddings", "codebook_size", "block_size"), 64),
    "num_frames": 4,
    "num_filters": 8,
    "base_channels": 32,
    "index_kpool": 2,
    "num_blocks": 2,
}

_BY_TYPE = tomllib.loads(Path(__file__).with_name("sweep_types.toml").read_text())


def model_class(model_type: str) -> type[PreTrainedModel]:
    """With a language-model head if there is one. A part of a larger model has its class in the same package."""
    config = CONFIG_MAPPING[model_type]
    module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    # BERT and its kin have a causal head too, but are used as encoders.
    masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    heads = [f"MODEL_FOR_{each}_MAPPING_NAMES" for each in _HEADS if not (masked and each == "CAUSAL_LM")]
    for mapping in (*heads, "MODEL_MAPPING_NAMES"):
        name = getattr(modeling_auto, mapping).get(model_type, "")
        kind = getattr(module, name if isinstance(name, str) else name[0], None)
        if kind is not None and kind.config_class is config:
            return kind
    own = [
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, PreTrainedModel) and each.config_class is config
    ]
    if not (runnable := [each for each in own if each.forward is not nn.Module.forward]):
        raise LookupError("no model class takes this config")
    return min(runnable, key=lambda each: (not hasattr(each, "generate"), not each.__name__.endswith("Model")))


def tiny_model(model_type: str, size: Size) -> PreTrainedModel:
    """With eager attention. It is sized on the meta device first, because a default config can be huge."""
    kind = model_class(model_type)

    def built() -> PreTrainedModel:
        config = _shrunk(CONFIG_MAPPING[model_type](), size, {})
        return kind._from_config(config, attn_implementation="eager", experts_implementation="eager").float().eval()

    with torch.device("meta"):
        if sum(each.numel() for each in built().parameters()) > MOST_PARAMETERS:
            raise MemoryError("too large")
    torch.manual_seed(0)
    return _with_large_weights(built())


def weightless_model(model_type: str) -> PreTrainedModel:
    """At its default size, on the meta device."""
    with torch.device("meta"):
        return model_class(model_type)._from_config(CONFIG_MAPPING[model_type](), attn_implementation="eager")


@torch.no_grad()
def _with_large_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Fresh weights make attention nearly uniform, and fresh gates shut it off, which would hide a wrong mask."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding) or "sink" in name:
                weight.normal_()
            elif weight.ndim > 1 and weight.numel() > max(weight.shape):
                inputs = weight[0].numel() if isinstance(module, nn.modules.conv._ConvNd) else weight.shape[-1]
                weight.normal_(0, inputs**-0.5)
            elif weight.numel() and not weight.abs().max() > 0.2:
                weight.normal_(0 if "bias" in name else 0.4, 0.1)
    return model


def _shrunk(config: PreTrainedConfig, size: Size, tokens: dict[int, int]) -> PreTrainedConfig:
    if config.model_type == "timm_backbone":
        # The detectors' default, which would need another package.
        stages = list(range(1, 5))[-len(config.out_indices) :]
        return ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_indices=stages)
    stored = vars(config)
    # A config may keep a field under another name.
    kept_as = {
        each.name: config.attribute_map.get(each.name, each.name) for each in dataclasses.fields(config) if each.init
    }
    old = {name: stored[key] for name, key in kept_as.items() if key in stored}
    new = {
        name: _shrunk(value, size, tokens)
        if isinstance(value, PreTrainedConfig)
        else _shrunk_value(name, value, size, tokens)
        for name, value in old.items()
    }
    if size.width is not None:
        new |= _head_sizes(old, size)
    if size.few_layers:
        new |= _fewer_layers(old)
    if (
        isinstance(patch := old.get("patch_size"), int)
        and isinstance(side := old.get("image_size"), int)
        and size.width
    ):
        new["image_size"] = min(side, 4 * patch if patch > 4 else 128)
    if "depths" in old and isinstance(old["depths"], list | tuple) and size.few_layers:
        new["depths"] = [min(each, 2) for each in old["depths"]]
    if size.width == 64:
        new |= {name: value for name, value in _MISSING.items() if old.get(name, 0) is None}
    if stored.get("_out_indices"):
        # A backbone keeps the stages that it returns under other names.
        depth, stages = new.get("num_hidden_layers"), stored["_out_indices"]
        cut = "depths" not in old and depth is not None and max(stages) > depth
        new["out_indices"] = list(range(depth + 1))[-len(stages) :] if cut else stages
        new = {name: each for name, each in new.items() if name not in ("_out_indices", "_out_features")}
    new |= {name: value for name, value in _FEATURES.items() if name in old}
    if "use_sliding_window" in old and "max_window_layers" in old:
        new.pop("layer_types", None)
    return type(config)(**new | copy.deepcopy(_BY_TYPE.get(config.model_type, {})))


def _shrunk_value(name: str, value: Any, size: Size, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple) and not name.endswith(("_sizes", "_dims", "channels")):
        return type(value)(_shrunk_value(name, each, size, tokens) for each in value)
    if name in _SMALL and (value is None or type(value) is int):
        return _SMALL[name] if value is None and "expert" in name else value and min(value, _SMALL[name])
    if type(value) is not int:
        return value
    if re.search(r"_(token_id|token_index|token_ids|id)$|_tokens$", name) and "num_" not in name and value >= 100:
        # Special tokens stay distinct, at the top of the vocabulary.
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens) % 100)
    if "vocab_size" in name:
        return min(value, VOCABULARY)
    if name == "max_position_embeddings":
        return min(value, 2048)
    if size.width is None:
        return value
    if re.search(r"heads?$", name):
        return min(value, size.heads)
    if re.fullmatch(_HEAD_SIZE, name):
        return size.width // size.heads
    if re.fullmatch(_WIDTH, name) and not re.fullmatch(_NOT_WIDTH, name) and value > 64:
        return size.width
    return value


def _head_sizes(old: dict[str, Any], size: Size) -> dict[str, int]:
    assert size.width is not None
    head = size.width // size.heads
    if old.get("qk_rope_head_dim") is not None and "kv_lora_rank" in old:
        rotary = old["qk_rope_head_dim"] and head // 2
        found = {"qk_rope_head_dim": rotary, "head_dim": rotary, "qk_head_dim": head + rotary}
    else:
        found = {"num_key_value_heads": size.heads // 2, "rotary_dim": head // 2}
        found |= dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 2 * head)
    grouped = old.get("num_key_value_heads") != old.get("num_attention_heads") or "vocab_size" in old
    return {name: value for name, value in found.items() if old.get(name) and (grouped or "heads" not in name)}


def _fewer_layers(old: dict[str, Any]) -> dict[str, Any]:
    """Lists with an entry for each layer are cut too, so that every kind of layer stays."""
    depths = {
        name: value
        for name, value in old.items()
        if type(value) is int and re.fullmatch(_DEPTH, name) and not re.fullmatch(_NOT_DEPTH, name)
    }
    lists = {name: each for name, each in old.items() if isinstance(each, list) and len(each) in depths.values()}
    lists = {name: each for name, each in lists.items() if len(each) > LAYERS or "layer" in name}
    new: dict[str, Any] = {name: min(value, LAYERS) for name, value in depths.items()}
    for name, entries in lists.items():
        kinds = list(dict.fromkeys(entries)) if isinstance(entries[0], str) else entries
        new[name] = [kinds[at % len(kinds)] for at in range(min(len(entries), LAYERS))]
    return new
