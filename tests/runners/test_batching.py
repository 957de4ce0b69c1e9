"""Transformers' continuous batching, against `generate` on the model's eager attention."""

import copy
import dataclasses
import gc

import pytest
import torch
import transformers

import attn_registry as ar
from attn_backends.torch_sdpa import attention_backends
from attn_registry._integrations.component import Component
from sweep_models import SIZES, tiny_model
from tiny import tiny

SHARED = list(range(3, 14))
PROMPTS = [[*SHARED, 20, 21], [5, 9], [*SHARED, 30], [40, 41, 42, 43, 44, 45, 46]]
GREEDY = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)


@pytest.fixture(autouse=True)
def _quick_stop(monkeypatch):
    """Each manager ends with a full collection, which takes longer than these models do."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


def small_cache(**changes):
    """Prompts are cut into chunks, which share steps with other requests' decoding."""
    return transformers.ContinuousBatchingConfig(**{"page_size": 4, "num_blocks": 32, "max_batch_tokens": 8} | changes)


def batched(model, config=None, **options):
    results = model.generate_batch(PROMPTS, GREEDY, config or small_cache(), **options).values()
    assert [each.error for each in results] == [None] * len(PROMPTS)
    return [each.generated_tokens for each in results]


def one_by_one(model):
    return [model.generate(torch.tensor([each]), GREEDY)[0, len(each) :].tolist() for each in PROMPTS]


@pytest.mark.parametrize(
    ("build", "forms"),
    [
        (tiny, {"prefill", "decode"}),
        (lambda: tiny("gemma2"), {"prefill", "decode", "varlen"}),
        (lambda: tiny("gpt_oss"), {"prefill", "decode", "varlen"}),
        (lambda: tiny("mistral"), {"varlen"}),
        (lambda: tiny_model("deepseek_v3", SIZES[0]), {"varlen"}),
    ],
    ids=["llama", "gemma2", "gpt_oss", "mistral", "deepseek_v3"],
)
def test_it_gives_the_tokens_of_generate(build, forms):
    model = build()
    expected = one_by_one(model)
    with ar.enable(model) as handle:
        assert batched(model) == expected
    assert {each.spec.form for each in handle.selections} - {"dense"} == forms
    assert "init_continuous_batching" not in vars(model)


def test_each_step_has_one_plan_and_the_cache_is_read_in_place(monkeypatch):
    model, steps, plans, make_plan = tiny(), [], [], Component.plan
    monkeypatch.setattr(Component, "plan", lambda *given: plans.append(given[1].k) or make_plan(*given))
    model.register_forward_pre_hook(lambda _, __, given: steps.append(given["cache"]), with_kwargs=True)
    ar.enable(model)
    batched(model)
    # The first pass only shows Transformers the shapes.
    assert len(plans) == len(steps[1:]) > 6
    assert {each.untyped_storage().data_ptr() for each in plans} == {steps[1].cache_tensor.data_ptr()}


def test_a_backend_without_pages_gets_varlen():
    (stock,) = attention_backends()
    made, model = ar.Registry(installed=False), tiny()
    made.register(dataclasses.replace(stock, capabilities=stock.capabilities[:2]))
    expected = one_by_one(model)
    ar.enable(model, registry=made)
    assert batched(model) == expected


def test_a_step_that_is_padded_for_the_compiler():
    model = tiny()
    expected = one_by_one(model)
    ar.enable(model)
    compile_config = transformers.CompileConfig(backend="eager", mode=None)
    config = small_cache(q_padding_interval_size=8, kv_padding_interval_size=16, decode_compile_config=compile_config)
    with torch.compiler.set_stance("force_eager"):
        assert batched(model, config) == expected


def test_a_manager_never_outlives_the_attention_that_it_was_built_for():
    model = tiny("llama", "sdpa")
    expected = batched(model, persistent_manager=True)
    handle = ar.enable(model)
    assert batched(copy.deepcopy(model)) == batched(model, persistent_manager=True) == expected
    running = model.continuous_batching_context_manager(persistent_manager=True)
    with running as manager, pytest.raises(ar.AttentionError, match="Stop its manager first"):
        handle.disable()
    handle.disable()
    with pytest.raises(ar.AttentionError, match="Make another"):
        manager.start()
    assert batched(model) == expected
