"""The reader against Transformers' and Diffusers' own classes, at full size on the meta device."""

import inspect
import json
from collections import Counter

import pytest
import torch

from attn_registry._models.config import class_defaults, families
from attn_registry._models.layers import read_model

pytestmark = pytest.mark.slow

_FEW = {"num_hidden_layers": 8}
_YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
#: Written as configs are published: mostly without a list of layer types.
PUBLISHED = [
    ("deepseek_v3", _FEW | {"rope_parameters": _YARN | {"original_max_position_embeddings": 4096}}),
    ("deepseek_v32", {"num_hidden_layers": 2}),
    ("longcat_flash", {"num_layers": 2}),
    ("kimi_linear", _FEW | {"linear_attn_config": {"full_attn_layers": [4, 8], "kda_layers": [1, 2, 3, 5, 6, 7]}}),
    ("dots3_note_text", {"num_hidden_layers": 2, "layer_types": ["indexed_attention", "sliding_attention"]}),
    ("llama4_text", _FEW | {"no_rope_layers": []}),
    ("llama4_text", _FEW | {"attention_chunk_size": None}),
    ("gemma2", {"num_hidden_layers": 3, "query_pre_attn_scalar": 144}),
    ("gemma3n_text", {"num_hidden_layers": 10, "num_kv_shared_layers": 5}),
    ("gemma4_text", _FEW | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ("gemma4_text", _FEW | {"num_kv_shared_layers": 2, "num_global_key_value_heads": 2}),
    ("gpt_oss", {"num_hidden_layers": 3}),
    ("mimo_v2_flash", {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}),
    ("qwen2", _FEW | {"use_sliding_window": True, "max_window_layers": 5}),
    ("qwen2_moe", _FEW | {"use_sliding_window": True, "max_window_layers": 5}),
    ("qwen3_moe", {"num_hidden_layers": 2, "use_sliding_window": True, "max_window_layers": 1}),
    ("qwen3_next", _FEW | {"full_attention_interval": 2}),
    ("smollm3", _FEW | {"use_sliding_window": True, "sliding_window": 64}),
    ("exaone4", _FEW),
    ("nemotron_h", {"hybrid_override_pattern": "M-M*EM*"}),
    ("jamba", _FEW),
    ("bamba", _FEW | {"attn_layer_indices": [2, 5]}),
    ("lfm2", _FEW | {"full_attn_idxs": [2, 5, 7]}),
    ("falcon_h1", {"num_hidden_layers": 2}),
    ("recurrent_gemma", _FEW),
    ("laguna", {"num_hidden_layers": 2, "num_attention_heads_per_layer": [48, 64]}),
    ("gpt_bigcode", {"n_layer": 2}),
]


def described(model):
    found = Counter()
    for layer in model.layers:
        spec = layer.spec
        call = {"heads": spec.num_heads, "kv_heads": spec.num_kv_heads, "head_size": spec.head_size}
        call |= {"head_size_v": spec.head_size_v, "scale": float(f"{spec.softmax_scale:.5g}"), "causal": spec.causal}
        call |= {"window": spec.window and spec.window[0] + spec.causal, "chunk": spec.chunk, "softcap": spec.softcap}
        found[tuple((call | {"sinks": "sinks" in spec.needs}).items())] += layer.count
    return found


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize(("name", "values"), PUBLISHED)
def test_each_call_and_the_cache_are_as_read(name, values):
    from transformers import AutoConfig

    from models_observed import observe

    config = AutoConfig.for_model(name, **json.loads(json.dumps(values)))
    calls, cached_values = observe(config)
    for written in (values | {"model_type": name}, saved(config)):
        model = read_model(written)
        assert (model.unmodelled, model.caveats) == ((), ())
        assert described(model) == calls
        # RecurrentGemma returns no cache.
        assert model.kv_bytes_per_token == 2 * cached_values or name == "recurrent_gemma"


def test_the_defaults_are_those_of_transformers():
    from models_defaults import defaults_of, known_types

    for name in known_types():
        ours = {key: value for key, value in class_defaults()[name].items() if key != "parts"}
        assert ours == defaults_of(name), f"{name}: run tests/deploying/models_defaults.py"


def test_a_bare_config_is_read_as_its_class_fills_it_in_or_is_refused():
    from transformers import AutoConfig

    from models_defaults import known_types

    must_list = families()["cycles"]["?"].split()
    # Their classes leave a size unset.
    for name in sorted(set(known_types()) & set(families()["kinds"]["decoder"].split()) - {"qwen4_exp_text"}):
        bare = read_model({"model_type": name})
        if name in must_list:
            assert bare.unmodelled, name
        else:
            full = read_model(saved(AutoConfig.for_model(name)))
            assert (bare.layers, bare.state_layers) == (full.layers, full.state_layers), name


SDXL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [5, 10, 20],
    "transformer_layers_per_block": [1, 2, 10],
}
_REQUIRED = {
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [4096, 4096]},
    "HunyuanDiT2DModel": {"patch_size": 2, "sample_size": 8, "in_channels": 4},
}
DIFFUSERS = [(name, _REQUIRED.get(name, {})) for names in families()["diffusers"].values() for name in names.split()]
DIFFUSERS += [("UNet2DConditionModel", SDXL), ("SD3Transformer2DModel", {"dual_attention_layers": [0, 1]})]
DIFFUSERS += [("AutoencoderKLWan", {"base_dim": 160, "decoder_base_dim": 256})]


@pytest.mark.parametrize(("name", "values"), DIFFUSERS)
def test_a_diffusers_model_has_the_attention_modules_that_were_read(name, values):
    import diffusers

    kind = getattr(diffusers, name)
    defaults = {key: each.default for key, each in inspect.signature(kind).parameters.items()}
    if "Transformer" in name and "VACE" not in name:
        # Different numbers, so that each is seen to count.
        depths = [key for key, each in defaults.items() if key.endswith("layers") and type(each) is int]
        values = {key: at + 2 for at, key in enumerate(depths) if "mmdit" not in key or "Aura" in name} | values
    with torch.device("meta"):
        built = kind(**values)
    found = Counter()
    for path, module in built.named_modules():
        role = "cross" if path.endswith("attn2") and "SD3" not in name else "self"
        if type(module).__name__.endswith("AttentionBlock") and hasattr(module, "to_qkv"):
            found[role, 1, module.dim] += 1
        elif hasattr(module, "processor"):
            heads = getattr(module, "heads", None) or module.num_heads
            found[role, heads, getattr(module, "head_dim", None) or module.to_q.out_features // heads] += 1
    model = read_model({**built.config, "_class_name": name})
    assert (model.unmodelled, model.caveats) == ((), ())
    assert {(each.role, each.spec.num_heads, each.spec.head_size): each.count for each in model.layers} == found
