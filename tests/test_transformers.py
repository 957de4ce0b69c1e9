"""`enable` on tiny random models, against Transformers' eager attention."""

import copy

import pytest
import torch
import transformers

import attn_registry as ar
from imaginary import Constant, backend, registry

# The weights are large, so that a dropped soft cap or sink shows.
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "phi3": {"eos_token_id": 1},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}
TOKENS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])


def tiny(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mask", [PADDED, torch.ones_like(PADDED)], ids=["padded", "full"])
def test_logits_and_gradients_match_eager(family, mask):
    model = tiny(family)

    def run():
        logits = model(TOKENS, attention_mask=mask).logits[mask.bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = run()
    with ar.enable(model, "torch_sdpa") as handle:
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert any("grad" in each.spec.needs for each in handle.selections)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("mask", [PADDED, torch.ones_like(PADDED)], ids=["padded", "full"])
def test_generation_matches_eager(family, cache, mask):
    model = tiny(family, sliding_window=64) if cache else tiny(family)
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    expected = model.generate(TOKENS, **options)
    with ar.enable(model):
        assert torch.equal(model.generate(TOKENS, **options), expected)


@torch.no_grad()
def test_the_usual_layer_is_bound_at_once_and_again_after_a_move():
    model = tiny("gemma2", sliding_window=64)
    handle = ar.enable(model, "torch_sdpa")
    (bound,) = handle.selections
    assert (bound.spec.softcap, bound.spec.scale, bound.spec.num_kv_heads, bound.source) == (1.0, 0.5, 2, "enable")
    model(TOKENS)
    assert handle.selections == [bound]
    model.bfloat16()(TOKENS)
    assert [each.spec.dtype for each in handle.selections] == ["float32", "bfloat16"]


@torch.no_grad()
def test_settings_belong_to_one_model_and_disable_restores_it():
    pinned, other = tiny(), tiny()
    before = pinned(TOKENS).logits
    with ar.use(registry=registry(backend("seven", rank=None))):
        handles = ar.enable(pinned, "seven"), ar.enable(other)
    assert not torch.allclose(pinned(TOKENS).logits, before)
    assert torch.equal(copy.deepcopy(pinned)(TOKENS).logits, pinned(TOKENS).logits)
    other(TOKENS, attention_mask=PADDED)
    assert [{each.backend for each in handle.selections} for handle in handles] == [{"seven"}, {"torch_sdpa"}]

    with ar.enable(pinned, "torch_sdpa"):
        torch.testing.assert_close(pinned(TOKENS).logits, before, atol=1e-4, rtol=1e-4)
        with pytest.raises(ar.AttentionError, match="enabled again later"):
            handles[0].disable()
    handles[0].disable()
    assert pinned.config._attn_implementation == "eager"
    assert torch.equal(pinned(TOKENS).logits, before)


def test_a_failure_comes_at_enable_and_leaves_the_model_as_it_was():
    model = tiny("gemma2")
    with pytest.raises(ar.NoBackendError, match="does not implement a soft cap"):
        ar.enable(model, "seven", registry=registry(backend("seven")))
    with pytest.raises(ar.AttentionError, match="'vae' reached no layer"):
        ar.enable(model, components={"vae": "torch_sdpa"})
    assert model.config._attn_implementation == "eager"


@torch.no_grad()
def test_metadata_reaches_the_backend():
    steps = []

    class Stepped(Constant):
        def plan(self, batch):
            steps.append(batch.metadata["step"])

    model, made = tiny(), registry(backend("stepped", metadata=[ar.Option("step", required=True)], build=Stepped))
    handle = ar.enable(model, "stepped", registry=made)
    for step in (1, 2):
        handle.set_metadata(step=step)
        model(TOKENS)
    assert steps == [1, 2]
    with pytest.raises(ar.AttentionError, match="does not implement the metadata 'stpe'"):
        handle.set_metadata(stpe=3)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [None, True])
def test_an_enabled_model_compiles_as_one_graph_that_follows_its_handle(dynamic):
    model, made = tiny(), registry(backend("seven", {"features": ("causal", "gqa", "mask")}))
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for name in ("torch_sdpa", "seven"):
        with ar.enable(model, name, registry=made):
            inputs = {"input_ids": TOKENS, "attention_mask": PADDED, "use_cache": False}
            torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_honoured_is_refused():
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1))
    t5 = transformers.T5Model(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
    for model, message in [(bloom, "no Llama-style"), (t5, "several parts"), (torch.nn.Linear(1, 1), "not Linear")]:
        with pytest.raises(ar.AttentionError, match=message):
            ar.enable(model)
    with torch.device("meta"), pytest.raises(ar.AttentionError, match="eager attention alone"):
        ar.enable(transformers.AutoModel.from_config(transformers.AutoConfig.for_model("deepseek_v4", **SIZES)))
    model = tiny()
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match="passed 'output_attentions'"):
        model(TOKENS, output_attentions=True)
