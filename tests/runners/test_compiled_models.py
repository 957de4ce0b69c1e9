"""Compiling a model changes neither its results nor the kinds of call that reach a backend."""

import pytest
import torch
import transformers

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from tiny import MASKS, TOKENS, tiny, without_masks

pytestmark = pytest.mark.slow

ENDS = torch.tensor([0, 2, 9, 14, 18], dtype=torch.int32)
PACKED = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 0, 1, 2, 3]])
BATCHES = {
    "unpadded": {},
    "ones": {"attention_mask": MASKS["full"]},
    "padded": {"attention_mask": MASKS["right"]},
    "packed": {"position_ids": PACKED},
    "offsets": {"position_ids": PACKED, "cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS},
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def one_layer(family="llama", **changes):
    chunked = {"no_rope_layers": [1]} if family == "llama4_text" else {}
    return tiny(family, num_hidden_layers=1, **chunked, **changes)


def training_step(model, batch, forward=None):
    out = (model if forward is None else forward)(TOKENS, use_cache=False, **batch)[0]
    out = out[batch.get("attention_mask", MASKS["full"]).bool()]
    return out, gradients(loss_of(out), model)


def kinds(model, run):
    with ar.enable(model, registry=without_masks()) as handle:
        return run(), {each.spec for each in handle.selections}


@pytest.mark.parametrize(
    ("family", "batch"),
    [*(("llama", each) for each in BATCHES), ("mistral", "unpadded"), ("llama4_text", "packed"), ("bert", "padded")],
)
def test_a_compiled_training_step_asks_for_what_an_uncompiled_one_does(family, batch):
    model, batch = one_layer(family), BATCHES[batch]
    eager = Baseline(model, lambda own: training_step(own, batch))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    found, asked = kinds(model, lambda: training_step(model, batch, compiled))
    eager.check_result(found)
    assert asked == kinds(model, lambda: training_step(model, batch))[1]


@torch.no_grad()
def test_one_graph_serves_any_padding_and_any_length():
    model, graphs = one_layer("mistral"), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    with ar.enable(model, registry=without_masks()):
        for name, length in (("full", 9), ("left", 9), ("right", 7), ("left", 6)):
            given = {"input_ids": TOKENS[:, :length].clone(), "attention_mask": MASKS[name][:, :length].clone()}
            assert torch.equal(compiled(**given, use_cache=False).logits, model(**given).logits)
    assert len(graphs) == 1


@pytest.mark.parametrize("batch", ["unpadded", "padded", "packed"])
def test_layers_that_are_compiled_one_by_one_need_no_mask(batch):
    model, batch = tiny("mistral"), BATCHES[batch]
    eager = Baseline(model, lambda own: training_step(own, batch))
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    with ar.enable(model, registry=without_masks()):
        eager.check(model)


@pytest.mark.parametrize("graph_break", [False, True])
@pytest.mark.parametrize("edited", [False, True])
@torch.no_grad()
def test_a_mask_keeps_its_structure_across_a_graph_break_unless_it_is_edited(graph_break, edited):
    def hook(module, arguments, options):
        mask = options["attention_mask"]
        if edited:
            mask[:, :, 6:, 5] = False if mask.dtype == torch.bool else torch.finfo().min
        if graph_break:
            torch._dynamo.graph_break()

    model = one_layer()
    model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    eager = Baseline(model, lambda own: own(TOKENS[:1], use_cache=False).logits)
    with ar.enable(model, registry=None if edited else without_masks()):
        eager.check(torch.compile(model, backend="eager"))


def test_dropout_drops_the_same_weights_in_both_passes():
    model = one_layer(attention_dropout=0.5).double().train()
    compiled, embeds = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(2, 9, 32).double()

    def loss(given):
        torch.manual_seed(0)
        return loss_of(compiled(inputs_embeds=given, attention_mask=MASKS["right"], use_cache=False).logits)

    with ar.enable(model):
        # Norms and rotations are computed in float32, so the steps must be large.
        assert torch.autograd.gradcheck(loss, embeds.requires_grad_(), eps=1e-3, rtol=1e-2, fast_mode=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_inductor_with_checkpointing_gives_the_uncompiled_step(autocast):
    def step(own, forward=None):
        with torch.autocast("cpu", enabled=autocast):
            return [each.float() for each in training_step(own, BATCHES["padded"], forward)]

    model = one_layer().train()
    eager = Baseline(model, step)
    model.gradient_checkpointing_enable()
    with ar.enable(model, registry=without_masks()):
        eager.check_result(step(model, torch.compile(model)))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_a_compiled_decode_step_on_a_static_cache_never_waits_for_the_host(family):
    model, graphs = one_layer(family), []
    options = {"attention_mask": MASKS["full"], "max_new_tokens": 3, "cache_implementation": "static"}
    expected = model.generate(TOKENS, **options)
    model.forward = torch.compile(
        model.forward, backend=lambda graph, _: graphs.append(graph.code) or graph.forward, fullgraph=True
    )
    with ar.enable(model):
        assert torch.equal(model.generate(TOKENS, **options), expected)
    assert len(graphs) > 1
    assert not any("attend_structured" in each for each in graphs[1:])


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_model_follows_other_padding(strict):
    model = one_layer()
    eager = Baseline(model, lambda own: own(TOKENS, attention_mask=MASKS["right"], use_cache=False).logits)
    with ar.enable(model):
        example = {"attention_mask": MASKS["full"], "use_cache": False}
        eager.check(torch.export.export(model, (TOKENS,), example, strict=strict).module())


@torch.no_grad()
def test_a_model_loaded_by_name_compiles_as_one_graph():
    ar.register_transformers()
    model = transformers.AutoModel.from_config(one_layer().config, attn_implementation="attn_registry").eval()
    given = {"input_ids": TOKENS, "attention_mask": MASKS["left"], "use_cache": False}
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(**given)[0], model(**given)[0])
