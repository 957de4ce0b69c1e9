"""`enable` on tiny random models, against Transformers' eager attention."""

import itertools
from functools import partial

import pytest
import torch
import transformers

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from attn_registry._integrations import transformers_masks
from tiny import FAMILIES, MASKS, TOKENS, inputs_for, tiny, without_masks

pytestmark = pytest.mark.slow


def output_and_gradients(model, family, mask):
    out = model(**inputs_for(family, mask))[0]
    out = out if family in ("vit", "t5", "bart") else out[mask.bool()]
    return out, gradients(loss_of(out), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_match_eager(family):
    model = tiny(family)
    for mask in MASKS.values():
        eager = Baseline(model, partial(output_and_gradients, family=family, mask=mask))
        with ar.enable(model, "torch_sdpa") as handle:
            eager.check(model)
        assert any("grad" in each.spec.needs for each in handle.selections)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "phimoe", "gemma2", "gpt_oss", "llama4_text", "gpt2", "bert", "modernbert", "bart", "llava"],
)
def test_padding_and_windows_reach_a_backend_without_masks(family):
    model = tiny(family)
    for name in ("full", "left", "right"):
        eager = Baseline(model, partial(output_and_gradients, family=family, mask=MASKS[name]))
        with ar.enable(model, "maskless", registry=without_masks()) as handle:
            eager.check(model)
        assert any(each.spec.form == "varlen" for each in handle.selections) is (name != "full")


@pytest.mark.parametrize("family", ["llama", "bert"])
@torch.no_grad()
def test_padding_on_the_right_gives_what_eager_gives_there_too(family):
    model, inputs = tiny(family), inputs_for(family, MASKS["right"])
    eager = Baseline(model, lambda own: own(**inputs)[0])
    with ar.enable(model, registry=without_masks()):
        eager.check(model)


@pytest.mark.parametrize(("family", "lost"), [("gemma2", "attn_logit_softcapping"), ("gpt_oss", "sinks")])
@torch.no_grad()
def test_these_models_would_show_a_dropped_option(family, lost):
    model = tiny(family)
    expected = model(TOKENS).logits
    for layer in model.model.layers:
        layer.self_attn.sinks.fill_(-1e9) if lost == "sinks" else setattr(layer.self_attn, lost, None)
    assert (model(TOKENS).logits - expected).abs().max() > 0.05


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in ("t5", "gemma3", "llama4_text")])
@torch.no_grad()
def test_the_kinds_bound_from_the_config_are_those_that_run(family):
    model = tiny(family)
    handle = ar.enable(model)
    bound = handle.selections
    model(**inputs_for(family, MASKS["full"]))
    assert bound == handle.selections
    assert {(each.component, each.role) for each in bound} == {
        "whisper": {("encoder", "self"), ("decoder", "self"), ("decoder", "cross")},
        "bart": {("encoder", "self"), ("decoder", "self"), ("decoder", "cross")},
        "llava": {("text", "self"), ("vision", "self")},
    }.get(family, {(None, "self")})


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str)
def test_generation_matches_eager(family, options):
    model = tiny(family)
    for name, registry in (("full", None), ("left", None), ("right", None), ("left", without_masks())):
        if (family, name) == ("llama4_text", "right"):
            # The last token is then padding in a chunk without keys, for which eager's output means nothing.
            continue
        given = {"attention_mask": MASKS[name], "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False} | options
        expected = model.generate(TOKENS, **given)
        with ar.enable(model, registry=registry):
            assert torch.equal(model.generate(TOKENS, **given), expected), name


@pytest.mark.parametrize("family", ["t5", "bart", "llava"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str)
def test_generation_with_two_parts_matches_eager(family, options):
    model, given = (
        tiny(family),
        inputs_for(family, MASKS["left"]) | {"max_new_tokens": 5, "min_new_tokens": 5} | options,
    )
    given.pop("decoder_input_ids", None)
    expected = model.generate(**given)
    with ar.enable(model):
        assert torch.equal(model.generate(**given), expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
@torch.no_grad()
def test_new_tokens_after_a_prefix(family):
    model = tiny(family)
    eager = Baseline(model, lambda own: own(TOKENS, attention_mask=MASKS["left"]).logits[:, 6:])
    for registry in (None, without_masks()):
        with ar.enable(model, registry=registry):
            cache = model(TOKENS[:, :6], attention_mask=MASKS["left"][:, :6]).past_key_values
            eager.check_result(model(TOKENS[:, 6:], attention_mask=MASKS["left"], past_key_values=cache).logits)


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
@pytest.mark.parametrize("by", ["positions", "offsets"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(family, by):
    model, parts = tiny(family), (TOKENS[:1, :2], TOKENS[1:])
    apart = Baseline(model, lambda own: torch.cat([own(each).logits for each in parts], 1))
    given = {"position_ids": torch.cat([torch.arange(each.shape[1]) for each in parts])[None]}
    offsets = torch.tensor([0, 2, 11], dtype=torch.int32)
    given |= {"use_cache": False} if by == "positions" else {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with ar.enable(model, registry=without_masks()):
        apart.check_result(model(torch.cat(parts, 1), **given).logits)
    with ar.enable(model):
        torch._dynamo.reset()
        apart.check_result(torch.compile(model, backend="eager")(torch.cat(parts, 1), **given).logits)


@torch.no_grad()
def test_a_mask_that_the_model_edits_or_the_caller_gives_stays_a_mask():
    def hide_a_key(module, arguments, options):
        mask = options["attention_mask"]
        mask[:, :, 6:, 5] = False if mask.dtype == torch.bool else torch.finfo().min

    model, bias = tiny("mistral"), torch.randn(2, 1, 9, 9)
    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    eager = Baseline(model, lambda own: (own(TOKENS).logits, own(TOKENS, attention_mask=bias.clone()).logits))
    with ar.enable(model), torch.inference_mode():
        eager.check(model)


@pytest.mark.parametrize("padding", [(0, 0), (0, 3), (2, 5)])
@torch.no_grad()
def test_chunks_count_from_each_rows_first_token_after_any_prefix(padding):
    model, tokens = tiny("llama4_text"), torch.randint(3, 60, (2, 23))
    keep = (torch.arange(23) >= torch.tensor(padding)[:, None]).long()
    eager = Baseline(model, lambda own: own(tokens, attention_mask=keep).logits[keep.bool()])
    for registry in (None, without_masks()):
        with ar.enable(model, registry=registry) as handle:
            cache, found = None, []
            for start, end in itertools.pairwise((0, 7, 8, 10, 17, 23)):
                step = model(tokens[:, start:end], attention_mask=keep[:, :end], past_key_values=cache)
                cache, found = step.past_key_values, [*found, step.logits]
        eager.check_result(torch.cat(found, 1)[keep.bool()])
        assert any(each.spec.chunk == 4 for each in handle.selections)


def test_a_long_window_builds_no_mask(monkeypatch):
    model = tiny("mistral")
    monkeypatch.setattr(transformers_masks, "_full_mask", None)
    with ar.enable(model) as handle, torch.no_grad():
        model(torch.randint(60, (1, 600)))
    assert [each.spec.window for each in handle.selections] == [(3, 0)]


def test_training_with_dropout_and_gradient_checkpointing():
    model = tiny(attention_dropout=0.5).train()

    def step():
        torch.manual_seed(0)
        loss = model(TOKENS, attention_mask=MASKS["right"], labels=TOKENS, use_cache=False).loss
        return loss, gradients(loss, model)

    for registry in (None, without_masks()):
        with ar.enable(model, registry=registry):
            model.gradient_checkpointing_disable()
            plain = step()
            model.gradient_checkpointing_enable()
            assert all(map(torch.equal, step(), plain))
            assert abs(model.eval()(TOKENS, attention_mask=MASKS["right"], labels=TOKENS).loss - plain[0]) > 0.01
            model.train()


@pytest.mark.parametrize("family", ["gemma2", "t5", "llava"])
@torch.no_grad()
def test_loading_under_our_name(family):
    ar.register_transformers()
    eager, ours, inputs = tiny(family), tiny(family, "attn_registry"), inputs_for(family, MASKS["right"])
    ours.load_state_dict(eager.state_dict())
    Baseline(eager, lambda own: own(**inputs).logits[0, :7]).check(ours)
    with ar.use("fa"), pytest.raises(ar.NoBackendError):
        ours(**inputs)


def test_a_model_that_would_lose_its_causality_under_our_name_is_refused():
    ar.register_transformers()
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1)
    bloom = transformers.AutoModel.from_config(config, attn_implementation="attn_registry")
    with pytest.raises(ar.AttentionError, match="would never call us"):
        bloom(torch.tensor([[1, 2]]))
