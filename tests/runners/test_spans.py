"""Images as spans, and an indexer's choice as selected keys."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils as masks

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from attn_registry import reference
from attn_registry._integrations import transformers_call
from attn_registry._integrations.mask_tensors import structure_of
from attn_registry._integrations.transformers_layers import COMPONENT, FACTS, LayerFacts
from attn_registry._integrations.transformers_masks import make_mask
from attn_registry._integrations.transformers_rules import read_rules
from sweep_models import SIZES, tiny_model
from tiny import MASKS, TOKENS, inputs_for, tiny, without, without_masks

CAUSAL, WINDOW = masks.causal_mask_function, masks.sliding_window_overlay(3)
PATTERNS = {
    "full": lambda blocks: masks.or_masks(CAUSAL, blocks),
    "blocks beat the window": lambda blocks: masks.or_masks(masks.and_masks(WINDOW, CAUSAL), blocks),
    "the window cuts blocks": lambda blocks: masks.and_masks(masks.or_masks(CAUSAL, blocks), WINDOW),
}
RUNS = st.lists(st.tuples(st.integers(-1, 3), st.integers(1, 4)), min_size=10, max_size=10)
LESSER = without("spans")


@settings(max_examples=150)
@given(
    st.sampled_from(list(PATTERNS)),
    st.tuples(RUNS, RUNS),
    st.booleans(),
    st.sampled_from([(10, 0, 0), (4, 6, 0), (1, 9, 0), (4, 6, 2), (5, 2, 0)]),
    st.sampled_from([(0, 0), (2, 0), (0, 3)]),
    st.sampled_from([None, LESSER]),
)
def test_any_blocks_mean_what_transformers_mask_does(pattern, runs, distinct, place, padding, registry):
    rows = [
        [at if distinct and block >= 0 else block for at, (block, n) in enumerate(row) for _ in range(n)]
        for row in runs
    ]
    blocks, keep = torch.tensor([row[:10] for row in rows]), torch.ones(2, 10, dtype=torch.bool)
    keep[1, : padding[0]] = keep[1, 10 - padding[1] :] = False
    q_len, q_offset, kv_offset = place
    sizes = {
        "batch_size": 2,
        "q_length": q_len,
        "kv_length": 10 - kv_offset,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
    }
    asked = sizes | {"mask_function": PATTERNS[pattern](masks.blockwise_overlay(blocks)), "attention_mask": keep}
    asked["allow_is_causal_skip"] = False
    theirs, ours = masks.sdpa_mask(**asked), make_mask(**asked)
    assert torch.equal(structure_of(ours)[0].mask("cpu").expand_as(theirs), theirs)

    q, (k, v) = torch.randn(2, q_len, 2, 8).double(), torch.randn(2, 2, 10 - kv_offset, 2, 8).double()
    with ar.use(registry=registry):
        found, _ = transformers_call._attend(torch.nn.Module(), *(each.transpose(1, 2) for each in (q, k, v)), ours)
    real = keep[:, q_offset : q_offset + q_len]
    torch.testing.assert_close(found[real], reference.attention(q, k, v, mask=theirs)[0][real])


@pytest.mark.parametrize(
    "join",
    [
        lambda blocks: blocks,
        lambda blocks: masks.and_masks(CAUSAL, blocks),
        lambda blocks: masks.and_masks(masks.or_masks(CAUSAL, blocks), CAUSAL),
        lambda blocks: masks.or_masks(masks.chunked_causal_mask_function(2, torch.zeros(1).long()), blocks),
        lambda blocks: masks.or_masks(CAUSAL, blocks, blocks),
        lambda blocks: masks.or_masks(CAUSAL, WINDOW),
    ],
)
def test_other_uses_of_blocks_stay_masks(join):
    assert read_rules(join(masks.blockwise_overlay(torch.zeros(1, 4).long()))) is None


def needs_seen(handle):
    return {need for each in handle.usage for need in each.selection.spec.needs} - {"grad"}


@pytest.mark.parametrize("padding", ["full", "left"])
def test_gemma3s_images_need_no_mask(padding):
    def run(own):
        logits = own(**inputs).logits[MASKS[padding].bool()]
        return logits, gradients(loss_of(logits), own)

    model, inputs = tiny("gemma3"), inputs_for("gemma3", MASKS[padding])
    eager = Baseline(model, run)
    with ar.enable(model, registry=without_masks()) as handle, handle.record():
        eager.check(model)
    assert needs_seen(handle) == {"spans"}


@torch.no_grad()
def test_paligemmas_prefix_needs_no_mask():
    model, suffix = tiny_model("paligemma", SIZES[0]), (torch.arange(9) >= torch.tensor([[4], [6]])).long()
    eager = Baseline(model, lambda own: own(TOKENS, token_type_ids=suffix)[0])
    with ar.enable(model, registry=without_masks()) as handle, handle.record():
        eager.check(model)
    assert needs_seen(handle) == {"spans"}


@pytest.mark.parametrize(("registry", "need"), [(without_masks(), "selected_keys"), (without("selected_keys"), "mask")])
@torch.no_grad()
def test_an_indexers_keys_are_a_mask_only_for_a_backend_that_does_not_take_them(registry, need):
    model = tiny_model("deepseek_v32", SIZES[0])
    assert model.config.index_topk < TOKENS.shape[1]
    eager = Baseline(model, lambda own: own(TOKENS, attention_mask=MASKS["left"])[0][MASKS["left"].bool()])
    with ar.enable(model, registry=registry) as handle, handle.record():
        eager.check(model)
    assert needs_seen(handle) == {need}


def test_indices_that_repeat_or_lie_past_the_keys_count_as_in_transformers_mask():
    (q, k, v), layer = torch.randn(3, 1, 2, 4, 8).double(), torch.nn.Module()
    setattr(layer, FACTS, LayerFacts(mask_holds_indices=True))
    indices = torch.tensor([[[0, 0, -1], [1, 4, 0], [2, -7, 2], [3, 1, 3]]], dtype=torch.int32)
    mask = masks.build_selection_mask(indices, 4)[:, None]
    with ar.use(registry=without_masks()):
        found, _ = transformers_call._attend(layer, q, k, v, mask, indices=indices)
    torch.testing.assert_close(found, reference.attention(*(each.transpose(1, 2) for each in (q, k, v)), mask=mask)[0])


@pytest.mark.slow
def test_a_compiled_layer_needs_no_mask_either():
    def run(q, blocks, indices):
        function = PATTERNS["the window cuts blocks"](masks.blockwise_overlay(blocks))
        mask = make_mask(batch_size=1, q_length=6, kv_length=6, mask_function=function, allow_is_causal_skip=False)
        return [transformers_call._attend(layer, q, q, q, mask, **more)[0] for more in ({}, {"indices": indices})]

    layer = torch.nn.Module()
    setattr(layer, FACTS, LayerFacts(mask_holds_indices=True))
    torch._dynamo.reset()
    compiled = torch.compile(run, backend="eager", fullgraph=True)
    with ar.use(registry=without_masks()):
        setattr(layer, COMPONENT, transformers_call._component_in_force())
    for blocks in ([-1, 0, 0, 0, -1, -1], [0, 0, -1, 1, 1, 1]):
        inputs = torch.randn(1, 2, 6, 8), torch.tensor([blocks]), torch.randint(6, (1, 6, 3))
        torch.testing.assert_close(compiled(*inputs), run(*inputs))
