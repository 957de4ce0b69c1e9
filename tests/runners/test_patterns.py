"""A layer gets the pattern that its model asked for. What cannot be told is refused."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from transformers import masking_utils

import attn_registry as ar
from accuracy import Baseline
from attn_registry._integrations.transformers_masks import make_mask
from attn_registry._integrations.transformers_rules import Rules, read_rules
from sweep_models import SIZES, tiny_model
from tiny import MASKS, TOKENS, inputs_for, tiny, without_masks

pytestmark = pytest.mark.usefixtures("_no_grad")

RESTARTING = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


def shrunk(model_type):
    return tiny_model(model_type, SIZES[0])


def logits_of_generation(model, **options):
    steps = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(TOKENS, attention_mask=MASKS["full"], **steps, **options).logits


@pytest.mark.parametrize(
    "run",
    [
        lambda own: own(TOKENS, logits_to_keep=4).logits,
        lambda own: logits_of_generation(own, cache_implementation="static"),
    ],
    ids=["logits_to_keep", "static cache"],
)
def test_layers_that_drop_their_first_queries_keep_their_place_and_need_no_mask(run):
    model = shrunk("gemma4_text")
    model.config.sliding_window = 64
    assert model.config.num_kv_shared_layers
    eager = Baseline(model, run)
    with ar.enable(model, registry=without_masks()):
        eager.check(model)


@pytest.mark.parametrize("before", ["eager", "sdpa"])
def test_cross_attention_without_a_flag_sees_every_key(before):
    model, image = shrunk("mllama_text_model"), torch.randn(2, 14, 64)
    eager = Baseline(model, lambda own: own(TOKENS, cross_attention_states=image).logits)
    model.set_attn_implementation(before)
    with ar.enable(model):
        eager.check(model)


@pytest.mark.parametrize(("family", "wrong"), [("llama", False), ("bert", True), ("vit", True)])
def test_the_mask_that_was_asked_for_beats_a_layers_flag(family, wrong):
    model, inputs = tiny(family), inputs_for(family, MASKS["full"])
    eager = Baseline(model, lambda own: own(**inputs)[0])
    model.set_attn_implementation("sdpa")
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.is_causal = wrong
    with ar.enable(model, registry=without_masks()):
        eager.check(model)


def call_layer(model, hidden, **options):
    rotation = model.model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
    return model.model.layers[0].self_attn(hidden, position_embeddings=rotation, attention_mask=None, **options)[0]


@pytest.mark.parametrize("before", ["eager", "sdpa"])
def test_a_layer_that_is_called_without_a_mask_does_what_it_did(before):
    model, hidden = tiny("llama", before), torch.randn(1, 5, 32)
    own = Baseline(model, lambda each: call_layer(each, hidden))
    with ar.enable(model):
        own.check(model)


def test_a_call_whose_pattern_cannot_be_told_is_refused():
    model, hidden = tiny("llama", "sdpa"), torch.randn(2, 5, 32)
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match="5 queries, 14 keys and no mask"):
        call_layer(model, hidden, cache=model(TOKENS).cache)
    del model.model.layers[0].self_attn.is_causal
    with pytest.raises(ar.AttentionError, match="whether it is causal cannot be told"):
        call_layer(model, hidden)


def test_an_inner_model_can_be_enabled_under_one_that_builds_sdpas_masks():
    model = tiny("qwen3", "sdpa")
    sdpa = Baseline(model, lambda own: logits_of_generation(own, cache_implementation="static"))
    with ar.enable(model.model):
        sdpa.check(model)


def packed_with_an_image(total):
    """The tower has 5 tokens for each image."""
    tokens = torch.randint(3, 60, (1, total), generator=torch.Generator().manual_seed(0))
    tokens[0, :8], ends = 63, torch.tensor([0, 8, total], dtype=torch.int32)
    positions = torch.cat([torch.arange(8), torch.arange(total - 8)])[None]
    given = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 8, 8), "position_ids": positions}
    return given | {"use_cache": False, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends}


@pytest.mark.parametrize("total", [10, 13], ids=["as many as the tower has", "more"])
@pytest.mark.parametrize("by_name", [False, True])
def test_the_texts_offsets_do_not_reach_a_vision_tower(total, by_name):
    model, inputs = tiny("llava"), packed_with_an_image(total)
    eager = Baseline(model, lambda own: own(**inputs).logits)
    ar.register_transformers()
    model.set_attn_implementation("attn_registry") if by_name else ar.enable(model)
    eager.check(model)


def test_one_set_of_offsets_for_an_encoder_and_a_decoder_is_refused():
    model, ends = tiny("bart"), torch.tensor([0, 4, 9], dtype=torch.int32)
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match="cannot describe both"):
        model(TOKENS[:1], decoder_input_ids=TOKENS[1:], cu_seq_lens_q=ends, cu_seq_lens_k=ends)


@pytest.mark.parametrize("options", [{}, {"use_cache": False, "attention_mask": MASKS["full"]}], ids=["cache", "ones"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_documents_that_will_see_each_other_are_warned_of_once(family, options):
    model = tiny(family)
    ar.enable(model)
    with pytest.warns(ar.AttentionWarning, match="position_ids restart"):
        model(TOKENS, position_ids=RESTARTING, **options)
    with warnings.catch_warnings(action="error", category=ar.AttentionWarning):
        model(TOKENS, position_ids=RESTARTING, **options)


def test_documents_that_stay_apart_and_paddings_positions_give_no_warning():
    model, ends = tiny(), torch.tensor([0, 4, 9], dtype=torch.int32)
    ar.enable(model)
    with warnings.catch_warnings(action="error", category=ar.AttentionWarning):
        apart = model(TOKENS[:1], position_ids=RESTARTING, use_cache=False).logits
        offset = model(TOKENS[:1], position_ids=RESTARTING, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
        model(TOKENS[1:], position_ids=RESTARTING, attention_mask=MASKS["left"][1:])
    assert torch.equal(apart, offset)


def test_selected_keys_run_as_the_mask_that_holds_them():
    model, tokens = shrunk("deepseek_v32"), torch.randint(3, 60, (1, 20))
    assert model.config.index_topk < 20
    eager = Baseline(model, lambda own: own(tokens).logits)
    with ar.enable(model):
        eager.check(model)


def test_selected_keys_that_no_mask_holds_are_refused():
    model = tiny()
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match="passed 'indices'"):
        model(TOKENS, indices=torch.zeros(2, 9, 1))


def test_a_mask_function_is_read_by_what_it_does():
    def renamed(batch, head, query, key):
        return (key >= query - 3) & (query >= key)

    assert read_rules(renamed) == Rules(left=3, right=0)
    assert read_rules(masking_utils.sliding_window_causal_mask_function(4)) == Rules(left=3, right=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: k < q,
        lambda b, h, q, k: (k <= q) | (k == 0),
        lambda b, h, q, k: (k <= q) & (h == 0),
        lambda b, h, q, k: k <= q and k > q - 3,
        lambda b, h, q, k: (q - k) <= 3,
        lambda b, h, q, k: k // 2 <= q // 2,
        lambda b, h, q, k: (k > q - 3) & (k > q - 2),
        lambda b, h, q, k: RESTARTING[b, k] > 0,
        lambda b, h, q, k: RESTARTING[0, q] == RESTARTING[0, k],
        lambda b, h, q, k: (RESTARTING[b, k] <= RESTARTING[b, q]) & (k > q - 3),
    ],
)
def test_any_other_mask_function_is_not_read(function):
    assert read_rules(function) is None


def wider_window(sliding_window):
    def inner_mask(batch_idx, head_idx, q_idx, kv_idx):
        return kv_idx >= q_idx - sliding_window

    inner_mask.__qualname__, inner_mask.__module__ = (
        "sliding_window_overlay.<locals>.inner_mask",
        masking_utils.__name__,
    )
    return inner_mask


def window_with_a_sink(sliding_window):
    return lambda batch, head, query, key: (key > query - sliding_window) | (key == 0)


def shifted(q_offset=0, sdpa_mask=masking_utils.sdpa_mask, **given):
    return sdpa_mask(q_offset=q_offset + 1, **given)


@pytest.mark.parametrize(
    ("name", "changed"),
    [("sliding_window_overlay", wider_window), ("sliding_window_overlay", window_with_a_sink), ("sdpa_mask", shifted)],
)
def test_a_version_of_transformers_that_means_something_else_is_still_followed(name, changed, monkeypatch):
    model = tiny("mistral")
    usual = model(TOKENS).logits
    monkeypatch.setattr(masking_utils, name, changed)
    eager = Baseline(model, lambda own: own(TOKENS).logits)
    assert not torch.allclose(eager.result, usual, atol=0.01)
    with ar.enable(model):
        eager.check(model)


def test_an_unknown_keyword_for_the_mask_function_gives_a_plain_mask():
    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 4}
    assert type(make_mask(**sizes)) is not torch.Tensor
    assert type(make_mask(**sizes, prefix_length=2)) is torch.Tensor


@pytest.mark.parametrize(
    "handled",
    [
        lambda mask: mask.detach(),
        lambda mask: mask[:, :, :, : mask.shape[-1]],
        lambda mask: mask.to("cpu", copy=True),
        lambda mask: mask if mask.any() else None,
    ],
    ids=["detached", "sliced whole", "moved", "read"],
)
def test_a_mask_that_a_hook_only_passes_on_keeps_its_structure(handled):
    model = tiny("mistral")
    model.model.layers[0].register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": handled(named["attention_mask"])}), with_kwargs=True
    )
    eager = Baseline(model, lambda own: own(TOKENS, attention_mask=MASKS["left"]).logits[MASKS["left"].bool()])
    with ar.enable(model, registry=without_masks()):
        eager.check(model)


def test_a_mask_that_was_never_built_reads_as_one_that_was():
    mask, expected = make_mask(batch_size=1, q_length=3, kv_length=3), torch.ones(1, 1, 3, 3).tril().bool()
    for found in (mask.tolist(), mask.numpy(), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)), mask.clone()):
        assert torch.equal(torch.as_tensor(found), expected)
    assert torch.equal(mask[:, :, :2], expected[:, :, :2])


def test_a_static_caches_prefill_builds_no_mask(monkeypatch):
    model = tiny()
    eager = Baseline(model, lambda own: own(TOKENS, cache=transformers.StaticCache(own.config, 20)).logits)
    monkeypatch.setattr("attn_registry._integrations.transformers_masks._full_mask", None)
    with ar.enable(model, registry=without_masks()):
        eager.check(model)
