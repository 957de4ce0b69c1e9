"""models/ holds published configs, cut down to what bears on attention. models.json is model-labelled."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._models import config
from attn_registry._models.layers import read_model
from attn_registry._models.source import load_config

MODELS = Path(__file__).with_name("models")
LABELS = json.loads(MODELS.with_suffix(".json").read_text())


@pytest.mark.parametrize("name", LABELS)
def test_published_configs(name):
    model = read_model(load_config(str(MODELS / name)))
    cached = [each for each in model.layers if each.kv_bytes_per_token]
    kinds = {each.kind for each in cached} | {"latent" for each in cached if each.latent}
    assert {
        "attention_layers": sum(each.count for each in cached),
        "kv_bytes_per_token": model.kv_bytes_per_token,
        "kinds": sorted([*kinds, *["state"] * bool(model.state_layers)]),
    } == LABELS[name]
    assert (model.unmodelled, model.caveats, model.side_caveats) == ((), (), ())


PLAIN = {"model_type": "llama", "num_attention_heads": 32, "hidden_size": 4096, "num_hidden_layers": 4}


def kinds(values):
    return [(each.kind, each.count, each.spec.num_heads, each.spec.num_kv_heads) for each in read_model(values).layers]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            {"model_type": "nemotron-nas"}
            | {"block_configs": [{"attention": {"n_heads_in_group": n, "no_op": not n}} for n in (8, None, 32, 8)]},
            [("full", 2, 32, 4), ("full", 1, 32, 1)],
        ),
        (
            {"model_type": "mimo_v2", "hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window_size": 128}
            | {"num_key_value_heads": 4, "swa_num_key_value_heads": 8},
            [("full", 1, 32, 4), ("window", 3, 32, 8)],
        ),
        (
            {"model_type": "step3p5", "layer_types": ["full_attention", "sliding_attention"] * 3, "sliding_window": 8}
            | {"num_attention_groups": 8, "attention_other_setting": {"num_attention_heads": 48}, "head_dim": 128},
            [("full", 2, 32, 8), ("window", 2, 48, 8)],
        ),
        ({"model_type": "mistral", "sliding_window": [None, 64]}, [("full", 2, 32, 8), ("window", 2, 32, 8)]),
        ({"model_type": "exaone4", "sliding_window_pattern": "LLLG"}, [("window", 3, 32, 32), ("full", 1, 32, 32)]),
        ({"model_type": "falcon", "num_kv_heads": 8, "new_decoder_architecture": True}, [("full", 4, 32, 8)]),
        ({"model_type": "falcon", "num_kv_heads": 32}, [("full", 4, 32, 1)]),
    ],
)
def test_layers_that_differ_and_other_spellings(values, expected):
    assert kinds(PLAIN | values) == expected


def test_a_flat_vision_language_config_keeps_its_texts_values_from_the_tower():
    vision = {"model_type": "qwen2_5_vl", "depth": 32, "hidden_size": 1280, "num_heads": 16}
    values = PLAIN | {"model_type": "qwen2_5_vl", "sliding_window": 32768, "vision_config": vision}
    assert kinds(values) == [("full", 4, 32, 8), ("full", 32, 16, 16)]
    assert kinds({"model_type": "omni", "thinker_config": {"text_config": PLAIN}}) == [("full", 4, 32, 32)]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model_type": "new", "yoco_cross_layers": 2}, "'new' is not one that we know.*'yoco_cross_layers'"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk"),
        ({"vision_config": {"model_type": "convnext"}}, "vision part was left out"),
        ({"vision_config": PLAIN | {"model_type": "new"}}, "vision part, the model type 'new'"),
        ({"_class_name": "NewTransformer2DModel"}, "do not show cross-attention"),
    ],
)
def test_a_guess_is_never_silent(values, words):
    with pytest.warns(ar.AttentionWarning, match=words):
        assert ar.model_specs(PLAIN | values)[0].head_size == 128


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model_type": "new", "mamba_d_state": 16}, "does not list"),
        ({"layer_types": ["new_attention"] * 4}, "'new_attention'"),
        ({"layer_types": ["full_attention"]}, "4 layers, but lists the kinds of 1"),
        ({"total_ut_steps": 4}, "run several times"),
        ({"num_attention_heads": "x"}, "num_attention_heads must be a whole number"),
        ({"num_hidden_layers": 10**6}, "the limit is 10,000"),
    ],
)
def test_what_cannot_be_read_is_refused(values, words):
    with pytest.raises(ar.AttentionError, match=words):
        ar.model_specs(PLAIN | values)


@pytest.mark.slow
def test_enable_binds_chunked_layers_at_once():
    import torch
    from transformers import Llama4TextConfig, Llama4TextModel

    sizes = {"hidden_size": 32, "intermediate_size": 8, "intermediate_size_mlp": 8, "vocab_size": 8}
    values = Llama4TextConfig(**sizes, num_hidden_layers=4, num_local_experts=2, attention_chunk_size=4)
    with ar.enable(model := Llama4TextModel(values).eval()) as handle:
        before = [each.spec for each in handle.selections]
        assert [each.chunk for each in before] == [4, None]
        with torch.no_grad():
            model(torch.arange(8)[None])
        assert [each.spec for each in handle.selections] == before


_SOURCE = "".join(each.read_text() for each in Path(config.__file__).parent.glob("*.py"))
KEYS = sorted(set(re.findall(r'"([a-z]*_[a-zA-Z_]+)"', _SOURCE)))
VALUES = [
    None,
    True,
    0,
    -1,
    3,
    10**400,
    1e308,
    float("nan"),
    "x",
    [],
    [{}],
    [3],
    [[1]],
    {},
    {"0": 1},
    {1: PLAIN},
    PLAIN,
]
TYPES = [{"model_type": each} for each in ("llama", "t5", "gemma4_text", "deepseek_v32", "jamba", "modernbert", "new")]
TYPES += [{"_class_name": each} for each in ("UNet2DConditionModel", "AutoencoderKL", "XPipeline", "X")]


@settings(max_examples=400)
@given(st.sampled_from(TYPES), st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=6))
def test_no_config_gives_a_traceback(kind, changes):
    try:
        model = read_model(PLAIN | kind | changes)
    except ar.AttentionError:
        return
    assert all(each.count > 0 for each in model.layers)
