"""Reads the layers of one part of a Transformers model: a language model, a tower, or an encoder and its decoder."""

import dataclasses
import math
import re
from collections import Counter
from typing import Any

from .._data.spec import Spec
from .._data.text import listed, shown
from . import stack
from .config import SPELLINGS, Config, as_mapping, family_of
from .model import Latent, Layer, Model, counted

_ATTENDING = (stack.FULL, stack.WINDOW, stack.CHUNK, stack.SPARSE, stack.CROSS, stack.HYBRID, stack.HYBRID_WINDOW)
_RECURRENT = (stack.STATE, stack.HYBRID, stack.HYBRID_WINDOW)
_WINDOWED = (stack.WINDOW, stack.HYBRID_WINDOW)

_UNMODELLED = {
    "attention over compressed keys": ("compress_ratios", "compress_rates"),
    "attention over selected blocks of keys": (
        *("index_topk_blocks", "sparse_attention_config", "sparse_config", "num_random_blocks"),
        "blocksparse_vert_stride",
    ),
    "layers that run several times": ("n_recurrent_loops", "loop_num_passes", "total_ut_steps", "num_layers_per_stack"),
}
_STATE_KEYS = (
    *("state_size", "ssm_state_size", "ssm_cfg", "mamba_d_state", "linear_key_head_dim", "conv_L_cache"),
    *("linear_attn_config", "lru_width", "mb_per_layer"),
)
# In a type that we do not know, such keys may change what its layers are.
_TELLING = re.compile(
    r"window|sparse|sink|swa_|chunk_attention|cross_att|cross_layer|kv_shar|share_kv|use_cla|local_att"
)


def read_part(config: Config, component: str | None, served: bool, causal: bool) -> Model:
    """`causal` is for a type whose config does not show it."""
    if found := tuple(what for what, keys in _UNMODELLED.items() if any(map(config.get, keys))):
        return Model(unmodelled=found)
    family = family_of("kinds", config.type)
    if family == "recurrent":
        return Model(state_layers=config.depth())
    if config.get("num_attention_heads") is None:
        return Model(
            unmodelled=(f"a {component or 'model'} part ('{config.type}') whose config names no attention heads",)
        )
    if family == "encoder_decoder" or (config.get("is_encoder_decoder") and component is None):
        part = Model(_encoder_and_decoder(config))
    else:
        part = _read_stack(config, component, served, causal and _is_causal(config, family))
    caveats = [] if family else [_guess(config)]
    if config.get("dual_chunk_attention_config"):
        caveats.append("its dual chunk attention, which only some servers apply, was read as plain attention")
    return dataclasses.replace(part, caveats=tuple(caveats))


def _guess(config: Config) -> str:
    read = {"use_sliding_window", "max_window_layers", "sliding_window_pattern", *SPELLINGS["sliding_window"]}
    depth = config.get("num_hidden_layers") or config.get("layer_types") or config.get("hybrid_override_pattern")
    telling = [key for key, value in config.given.items() if value and _TELLING.search(str(key)) and key not in read]
    warning = f", and {listed(map(shown, telling[:8]), 'and')} may mean more than we read" * bool(telling)
    warning += "" if depth else ". It names no number of layers, so they count as one"
    return (
        f"the model type {shown(config.type)} is not one that we know; its config was read by the usual keys{warning}"
    )


def _is_causal(config: Config, family: str | None) -> bool:
    if config.get("use_bidirectional_attention") in (True, "all") or config.get("is_causal") is False:
        return False
    if family is not None:
        return family == "decoder" or bool(config.get("is_decoder"))
    return "MaskedLM" not in str(config.get("architectures"))


def _encoder_and_decoder(config: Config) -> tuple[Layer, ...]:
    layers = []
    for name, role in (("decoder", "self"), ("decoder", "cross"), ("encoder", "self")):
        if name == "decoder" and "EncoderModel" in str(config.get("architectures")):
            continue
        causal = (name, role) == ("decoder", "self")
        heads = config.get(f"{name}_attention_heads") or config.get("num_attention_heads")
        key = next(filter(config.get, (f"{name}_layers", f"num_{name}_layers")), "num_hidden_layers")
        spec = _spec(config.changed({"num_attention_heads": heads}), stack.FULL, causal)
        layers.append(Layer(spec, config.depth(key), name, role, served=causal))
    return tuple(layers)


def _read_stack(config: Config, component: str | None, served: bool, causal: bool) -> Model:
    kinds = stack.layer_kinds(config)
    state_layers = sum(each in _RECURRENT for each in kinds)
    if stack.UNLISTED in kinds or (not state_layers and not config.get("layer_types") and _has_state(config)):
        return Model(unmodelled=("layers of several kinds, which its config does not list",))
    others = sorted(set(kinds) - {*_ATTENDING, stack.STATE, stack.NONE})
    shared, own = _shares_cache(config, len(kinds)), _own_values(config, len(kinds))
    # Most layers are alike, and each kind is read once.
    keys = [(kind, repr(own[at]), shared[at]) for at, kind in enumerate(kinds)]
    values = dict(zip(keys, own, strict=True))
    layers = []
    for key, count in Counter(keys).items():
        if (kind := key[0]) in _ATTENDING:
            layer = _layer(config.changed(_values_of_kind(config, kind) | values[key]), kind, causal)
            paged = served and kind != stack.CROSS
            layers.append(
                dataclasses.replace(layer, count=count, component=component, served=paged, shares_cache=key[2])
            )
    if causal and config.get("add_cross_attention"):
        layers.append(Layer(_spec(config, stack.CROSS, False), len(kinds), component, "cross", served=False))
    unmodelled = (f"layers of the kind {listed(map(shown, others[:8]), 'and')}",) * bool(others)
    return Model(counted(layers), unmodelled=unmodelled, state_layers=state_layers)


def _has_state(config: Config) -> bool:
    return family_of("kinds", config.type) is None and any(map(config.get, _STATE_KEYS))


def _shares_cache(config: Config, count: int) -> list[bool]:
    first, sources = count - config.number("num_kv_shared_layers", 0, 0), config.items("kv_source_layers")
    return [at >= first or (at < len(sources) and sources[at] != at) for at in range(count)]


def _own_values(config: Config, count: int) -> list[dict[str, Any]]:
    """For each layer, what it has in place of the config's values."""
    own: list[dict[str, Any]] = [{} for _ in range(count)]
    for key in ("num_attention_heads", "num_key_value_heads", "sliding_window"):
        if isinstance(config.get(key), list | tuple) and (values := config.items(key)):
            for at, each in enumerate(own):
                each[key] = values[at % len(values)]
    for each, block in zip(own, map(stack.attention_of, config.items("block_configs")), strict=False):
        group = config.changed(block).number("n_heads_in_group", 1)
        each["num_key_value_heads"] = config.number("num_attention_heads") // group
        each["sliding_window"] = block.get("window_length")
    by_index = {str(at).lstrip("0"): values for at, values in config.mapping("per_layer_config").items()}
    for at, each in enumerate(own):
        each |= as_mapping("per_layer_config", by_index.get(str(at).lstrip("0")))
    return own


def _values_of_kind(config: Config, kind: str) -> dict[str, Any]:
    """What windowed or full layers have in place of the config's values, where it does not go layer by layer."""
    if config.get("per_layer_config"):
        return {}
    if kind in _WINDOWED:
        values = {key.removeprefix("swa_"): each for key, each in config.values.items() if str(key).startswith("swa_")}
        if config.type == "mimo_v2_flash":
            values.setdefault("num_key_value_heads", 2 * config.number("num_key_value_heads"))
        values |= config.mapping("attention_other_setting")
        if config.get("num_sliding_attention_heads"):
            values["num_attention_heads"] = config.get("num_sliding_attention_heads")
    else:
        fewer = config.get("attention_k_eq_v") is not False
        values = {
            "head_dim": config.get("global_head_dim"),
            "num_key_value_heads": config.get("num_global_key_value_heads") if fewer else None,
        }
    return {key: each for key, each in values.items() if each is not None}


def _layer(config: Config, kind: str, causal: bool) -> Layer:
    latent = None
    if config.get("kv_lora_rank"):
        latent = Latent(config.number("kv_lora_rank"), config.number("qk_rope_head_dim", least=0))
        size = config.number("qk_nope_head_dim", least=0) + latent.rope
        size_v = config.get("v_head_dim") or config.number("hidden_size") // config.number("num_attention_heads")
        config = config.changed({"head_dim": size, "v_head_dim": size_v, "num_key_value_heads": None})
    return Layer(
        _spec(config, kind, causal and kind != stack.CROSS),
        count=1,
        role="cross" if kind == stack.CROSS else "self",
        latent=latent,
        top_k=config.number("index_topk") if kind == stack.SPARSE else None,
    )


def _spec(config: Config, kind: str, causal: bool) -> Spec:
    heads = config.number("num_attention_heads")
    size = config.head_size(widths=2 if config.is_a("double_width") else 1)
    chunked = kind == stack.CHUNK and config.get("attention_chunk_size")
    return Spec(
        num_heads=heads,
        num_kv_heads=_kv_heads(config, heads),
        head_size=size,
        head_size_v=config.number("v_head_dim", size),
        dtype="bfloat16",
        causal=causal,
        scale=_scale(config, size),
        window=_window(config, causal) if kind in _WINDOWED else None,
        chunk=config.number("attention_chunk_size") if chunked else None,
        softcap=None if config.is_a("ignores_softcap") else config.real("attn_logit_softcapping") or None,
        needs=_needs(config, kind),
    )


def _kv_heads(config: Config, heads: int) -> int:
    if config.get("multi_query_attention"):
        return config.number("multi_query_group_num", 1)
    if config.get("multi_query") is not None and not config.get("new_decoder_architecture"):
        return 1 if config.get("multi_query") else heads
    return 1 if config.get("attn_type") == "multiquery_attention" else config.number("num_key_value_heads", heads)


def _window(config: Config, causal: bool) -> tuple[int, int] | None:
    """Transformers' causal window of N counts the current token."""
    if config.is_a("starts_full"):
        side = config.number("local_attention") // 2
        return (side - 1, 0) if causal else (side, side)
    key = "window_size" if config.type == "gpt_neo" else "sliding_window"
    if config.get(key) in (None, 0, -1) or config.get("use_sliding_window") is False:
        return None
    width = config.number(key)
    side = width // 2 if config.get("use_bidirectional_attention") else width - 1
    return (width - 1, 0) if causal else (side, side)


def _needs(config: Config, kind: str) -> list[str]:
    sinks = config.is_a("sinks") or (kind in _WINDOWED and config.is_a("sinks_in_windows"))
    stated = config.get("add_swa_attention_sink_bias" if kind in _WINDOWED else "add_full_attention_sink_bias")
    needs = {
        "sinks": sinks if stated is None else stated,
        "alibi": config.is_a("alibi") or config.get("alibi"),
        "mask": config.is_a("position_bias"),
    }
    return [need for need, holds in needs.items() if holds]


def _scale(config: Config, size: int) -> float | None:
    if config.is_a("unscaled") or config.get("scale_attn_weights") is False:
        return 1.0
    if config.is_a("scaled_by_size"):
        return 1 / size
    if (scalar := size / 2 if config.is_a("double_width") else config.real("query_pre_attn_scalar")) not in (
        None,
        size,
    ):
        return 1 / math.sqrt(abs(scalar or 1))
    if config.get("kv_lora_rank") and (stretch := _yarn_stretch(config)) != 1:
        return stretch**2 / math.sqrt(size)
    stated = config.real("attention_multiplier") or config.real("softmax_scale")
    return None if stated is None or math.isclose(stated, size**-0.5) else stated


def _yarn_stretch(config: Config) -> float:
    """DeepSeek folds YaRN's temperature into the scale."""
    rope = Config(config.mapping("rope_parameters"))
    factor, weight = rope.real("factor") or 1, rope.real("mscale_all_dim") or 0
    scaled = (rope.get("rope_type") or rope.get("type") or "default") != "default"
    return min(1 + 0.1 * weight * math.log(factor), 1e9) if scaled and factor > 1 and weight > 0 else 1
