"""The handle, and what `enable` leaves alone or refuses."""

import copy
import pickle
import sys

import pytest
import torch
import transformers

import attn_registry as ar
from accuracy import Baseline
from imaginary import Constant, backend, registry
from sandbox import run
from tiny import LLAMA, MASKS, TOKENS, inputs_for, tiny

PADDED = MASKS["left"]


@torch.no_grad()
def test_the_usual_layer_is_bound_at_once_and_again_after_a_move():
    model = tiny("gemma2", layer_types=["full_attention"] * 2)
    handle = ar.enable(model, "torch_sdpa")
    (bound,) = handle.selections
    assert (bound.spec.softcap, bound.spec.scale, bound.spec.num_kv_heads, bound.source) == (1.0, 0.5, 2, "enable")
    model(TOKENS)
    assert handle.selections == [bound]
    model.bfloat16()(TOKENS)
    assert [each.spec.dtype for each in handle.selections] == ["bfloat16"]


@torch.no_grad()
def test_settings_belong_to_one_model_and_disable_restores_it():
    pinned, other = tiny(), tiny()
    eager = Baseline(pinned, lambda own: own(TOKENS).logits)
    before = eager.result
    with ar.use(registry=registry(backend("seven", rank=None))):
        handles = ar.enable(pinned, "seven"), ar.enable(other)
    assert not torch.allclose(pinned(TOKENS).logits, before)
    assert torch.equal(copy.deepcopy(pinned)(TOKENS).logits, pinned(TOKENS).logits)
    other(TOKENS, attention_mask=PADDED)
    assert [{each.backend for each in handle.selections} for handle in handles] == [{"seven"}, {"torch_sdpa"}]

    with ar.enable(pinned, "torch_sdpa"):
        eager.check(pinned)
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

    model, made = (
        tiny("llava"),
        registry(backend("stepped", metadata=[ar.Option("step", required=True)], build=Stepped)),
    )
    handle = ar.enable(model, components={"text": "stepped"}, registry=made)
    for step in (1, 2):
        handle.set_metadata(step=step)
        model(**inputs_for("llava", MASKS["full"]))
    assert steps == [1, 2]
    with pytest.raises(ar.AttentionError, match="does not implement the metadata 'stpe'"):
        handle.set_metadata(stpe=3)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("dynamic", [None, True])
def test_an_enabled_model_compiles_as_one_graph_that_follows_its_handle(dynamic):
    model, made = tiny(), registry(backend("seven", {"features": ("causal", "gqa", "mask")}))
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for name in ("torch_sdpa", "seven"):
        with ar.enable(model, name, registry=made):
            inputs = {"input_ids": TOKENS, "attention_mask": PADDED, "use_cache": False}
            assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "bert", "t5", "whisper", "llava"])
@torch.no_grad()
def test_it_compiles_with_no_more_graph_breaks_than_sdpa(family):
    def graphs():
        torch._dynamo.reset()
        seen = []
        out = torch.compile(model, backend=lambda graph, _: seen.append(graph) or graph.forward)(**inputs)[0]
        return len(seen), out[0, :7]

    model, inputs = tiny(family, "sdpa"), inputs_for(family, MASKS["right"])
    count, sdpa = graphs()[0], Baseline(model, lambda own: own(**inputs)[0][0, :7])
    with ar.enable(model):
        ours, found = graphs()
    assert ours <= count
    sdpa.check_result(found)


@pytest.mark.parametrize("name", ["vision", "vision_config", "vision_tower"])
def test_a_component_has_its_own_backend_and_the_handle_prints_a_table(name):
    made = registry(backend("seven", rank=None))
    lines = str(ar.enable(tiny("llava"), components={name: "seven"}, registry=made)).splitlines()
    assert lines[0].split() == ["Component", "Layer", "Backend", "Reason"]
    assert [(line.split()[0], line[lines[0].index("Backend") :].split()[0]) for line in lines[1:]] == [
        ("vision", "seven"),
        ("text", "torch_sdpa"),
    ]


def test_a_role_has_its_own_backend():
    handle = ar.enable(
        tiny("whisper"), components={"decoder.cross": "seven"}, registry=registry(backend("seven", rank=None))
    )
    assert [each.role for each in handle.selections if each.backend == "seven"] == ["cross"]


@pytest.mark.parametrize("family", ["llava", "t5"])
def test_disable_restores_everything_and_a_checkpoint_is_ordinary(family, tmp_path):
    def state():
        return [
            (sorted(vars(each)), getattr(vars(each).get("config"), "_attn_implementation", None))
            for each in model.modules()
        ]

    model = tiny(family, "sdpa")
    model.save_pretrained(tmp_path / "plain")
    wrapped = torch.compile(model)
    before = state()
    with ar.enable(wrapped):
        assert state() != before
        model.save_pretrained(tmp_path / "enabled")
    assert state() == before
    for path in (tmp_path / "plain").iterdir():
        assert path.read_bytes() == (tmp_path / "enabled" / path.name).read_bytes()


@pytest.mark.slow
def test_an_enabled_model_can_be_unpickled_in_another_process(tmp_path):
    model = tiny("mistral")
    ar.enable(model, "torch_sdpa")
    (tmp_path / "model").write_bytes(pickle.dumps((model, TOKENS, model(TOKENS).logits.detach())))
    program = (
        "import pickle; model, tokens, out = pickle.load(open('model', 'rb')); assert model(tokens)[0].allclose(out)"
    )
    run(sys.executable, "-c", program, cwd=tmp_path)


def test_what_cannot_be_honoured_is_refused():
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1))
    mamba = transformers.MambaModel(transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1))
    for model, message in [
        (bloom, "would never call us"),
        (mamba, "has no layer"),
        (torch.nn.Linear(1, 1), "no attention to route in Linear"),
        ("a name", "not str"),
    ]:
        with pytest.raises(ar.AttentionError, match=message):
            ar.enable(model)
    with torch.device("meta"), pytest.raises(ar.AttentionError, match="eager attention alone"):
        ar.enable(transformers.AutoModel.from_config(transformers.AutoConfig.for_model("deepseek_v4", **LLAMA)))
    model = tiny()
    ar.enable(model)
    with pytest.raises(ar.AttentionError, match="passed 'output_attentions'"):
        model(TOKENS, output_attentions=True)
