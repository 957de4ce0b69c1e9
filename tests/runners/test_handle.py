"""The user hears of attention that does not reach the registry, or stops reaching it."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

import attn_registry as ar
from imaginary import backend, registry
from sweep_models import SIZES, tiny_model
from tiny import LLAMA, MASKS, TEXT, TOKENS, VISION, inputs_for, tiny, without_masks


def warnings_of(run):
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        run()
    return [str(each.message) for each in caught if each.category is ar.AttentionWarning]


def word_timestamps_and_then_text(model):
    model.generation_config.alignment_heads, sound = [[0, 0]], torch.randn(1, 4, 12)
    model.generate(sound, max_new_tokens=3, return_token_timestamps=True)
    model.generate(sound, max_new_tokens=3)


def test_a_model_that_switches_its_own_attention_is_reported_until_it_comes_back():
    model = tiny("whisper", "sdpa")
    handle = ar.enable(model)
    (message,) = warnings_of(lambda: word_timestamps_and_then_text(model))
    assert "no longer goes through" in message
    assert (handle.selections, handle.unreached) == (
        [],
        ["WhisperAttention: its attn_implementation was set to 'eager'"],
    )
    model.set_attn_implementation("attn_registry")
    assert handle.selections
    assert not handle.unreached
    handle.disable()
    assert (model.config._attn_implementation, handle.unreached) == ("sdpa", [])


def test_only_the_part_that_was_switched_leaves_the_handle():
    model = tiny("llava")
    handle = ar.enable(model)
    model.set_attn_implementation({"vision_config": "sdpa"})
    assert [each.component for each in handle.selections] == ["text"]
    assert "Not reached: CLIPAttention" in str(handle)


class Pooler(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


class HandWrittenAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize("make", [HandWrittenAttention, lambda: torch.jit.script(Pooler())])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("inside", [False, True])
def test_attention_of_a_models_own_is_reported(make, inside):
    model = tiny()
    whole = nn.ModuleDict({"model": model})
    (model if inside else whole).add_module("extra", layer := make())
    with pytest.warns(ar.AttentionWarning, match=type(layer).__name__):
        handle = ar.enable(whole)
    assert handle.unreached == [f"{type(layer).__name__} at {'model.' * inside}extra: it computes attention itself"]


def by_name(model_type, **fields):
    ar.register_transformers()
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return transformers.AutoModel.from_config(config, attn_implementation="attn_registry").eval()


@pytest.mark.parametrize(
    ("model_type", "fields", "family", "words"),
    [
        ("siglip_vision_model", VISION, "vit", "MultiheadAttention at"),
        ("fnet", TEXT, "bert", "does nothing for FNetModel"),
    ],
)
def test_a_model_loaded_by_name_says_once_what_does_not_reach_us(model_type, fields, family, words):
    model, inputs = by_name(model_type, **fields), inputs_for(family, MASKS["full"])
    (message,) = warnings_of(lambda: [model(**inputs) for _ in range(2)])
    assert words in message


def test_by_name_a_switch_is_reported_unless_the_user_made_it():
    ar.register_transformers()
    model, other = tiny("whisper", "attn_registry"), tiny("llama", "attn_registry")
    (message,) = warnings_of(lambda: word_timestamps_and_then_text(model))
    assert "no longer goes through" in message
    other.set_attn_implementation("sdpa")
    assert not warnings_of(lambda: other(TOKENS))


def test_attention_weights_are_refused_wherever_they_are_asked_for():
    with pytest.raises(ar.AttentionError, match=r"Set config\.output_attentions = False"):
        ar.enable(tiny(output_attentions=True))
    model = tiny("llava")
    model.config.vision_config.output_attentions = True
    with pytest.raises(ar.AttentionError, match="sets output_attentions"):
        ar.enable(model)

    config = (model := tiny()).config
    ar.enable(model)
    config.output_attentions = True
    with pytest.raises(ar.AttentionError, match="has it in its config"):
        model(TOKENS)


@pytest.mark.parametrize("model_type", ["t5", "deepseek_v32"])
def test_a_model_that_always_has_a_mask_is_refused_at_once_by_a_backend_without_them(model_type):
    with pytest.raises(ar.NoBackendError, match="mask"):
        ar.enable(tiny_model(model_type, SIZES[0]), registry=without_masks("selected_keys"))


def test_a_request_fails_at_once_where_the_config_shows_no_layer(monkeypatch):
    def unreadable(config):
        raise ar.AttentionError("unknown")

    monkeypatch.setattr("attn_registry._integrations.transformers.read_model", unreadable)
    with pytest.raises(ar.NoBackendError):
        ar.enable(tiny(), "fa")
    assert ar.enable(tiny()).selections == []


def test_blocks_of_keys_that_no_mask_holds_are_refused_at_once():
    config = tiny_model("minimax_m3_vl_text", SIZES[0]).config
    config.layer_types[1] = "indexed_attention"
    with pytest.raises(ar.AttentionError, match="select blocks of keys"):
        ar.enable(transformers.AutoModel.from_config(config))


def test_layers_that_never_find_our_function_are_refused_at_once():
    with pytest.raises(ar.AttentionError, match="always fall back to eager"):
        ar.enable(tiny_model("kosmos_2_5_vision_model", SIZES[0]))


@pytest.mark.parametrize("family", ["llama", "llava"])
@torch.no_grad()
def test_a_model_that_shares_the_config_is_not_switched(family):
    first, inputs = tiny(family, "sdpa"), inputs_for(family, MASKS["left"])
    second = type(first)(config := first.config).eval()
    before = second(**inputs).logits
    with (
        ar.enable(first),
        ar.use("seven", registry=registry(backend("seven", {"features": ("causal", "gqa", "mask")}))),
    ):
        assert torch.equal(second(**inputs).logits, before)
        assert type(first)(config).config._attn_implementation == "sdpa"
    assert first.config is config


@torch.no_grad()
def test_changes_to_the_config_hold_through_either_reference():
    config = transformers.LlamaConfig(**LLAMA)
    model = transformers.LlamaForCausalLM(config).eval()
    with ar.enable(model):
        config.use_cache = False
        assert model(TOKENS).cache is None
        assert copy.deepcopy(model)(TOKENS).cache is None
        model.resize_token_embeddings(70, mean_resizing=False)
    assert (config.vocab_size, config.use_cache, config._attn_implementation) == (70, False, "sdpa")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("family", ["bert", "vit"])
def test_jit_tracing_is_refused_by_name(family):
    model, (name, example), *_ = tiny(family).requires_grad_(False), *inputs_for(family, MASKS["full"]).items()
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda given: model(**{name: given})[0], example)
