"""The handle's counts, times and sizes."""

import itertools

import pytest
import torch

import attn_registry as ar
from attn_registry._integrations import recording
from imaginary import backend, registry
from plain import GPT
from tiny import MASKS, TOKENS, tiny


@pytest.fixture
def ticking(monkeypatch):
    """Every call takes a millisecond."""
    ticks = itertools.count()
    monkeypatch.setattr(recording._TimedKernel, "_now", lambda self: next(ticks) / 1000)


@torch.no_grad()
def test_the_table_has_each_kind_of_layer_and_only_this_models_calls(ticking):
    model, other = tiny(), tiny()
    handle, _ = ar.enable(model), ar.enable(other)
    model(TOKENS)
    with handle.record():
        for own in (model, model, model, other):
            own(TOKENS)
        model(TOKENS, attention_mask=MASKS["left"])
    model(TOKENS)
    header, *rows = (line.split("  ") for line in str(handle).splitlines())
    assert [each.strip() for each in header if each] == [
        "Component",
        "Layer",
        "Backend",
        "Calls",
        "Time",
        "Share",
        "Reason",
    ]
    assert [[each.strip() for each in row if each][2:] for row in rows] == [
        ["torch_sdpa", "6", "6 ms", "75%", handle.selections[0].reason],
        ["torch_sdpa", "2", "2 ms", "25%", handle.selections[1].reason],
    ]
    with handle.record():
        assert handle.usage == []
        with pytest.raises(ar.AttentionError, match="recording already"), handle.record():
            pass


@torch.no_grad()
def test_a_generation_has_few_sizes_and_the_costliest_come_first(ticking):
    handle = ar.enable(model := tiny())
    with handle.record():
        model.generate(TOKENS, min_new_tokens=21, max_new_tokens=21, do_sample=False)
    (usage,) = handle.usage
    assert usage.calls == 42
    assert [(each.batch, each.q_len, each.kv_len) for each in usage.sizes] == [(2, 1, 29), (2, 1, 15), (2, 9, 9)]


@torch.no_grad()
def test_calls_beyond_a_backends_limits_count_for_the_one_that_took_them():
    limit = ar.CallLimit("short", "takes at most 4 keys", lambda extent: max(extent.kv_lens) > 4)
    made = registry(backend("seven", limits=lambda setup: [limit]))
    handle = ar.enable(model := GPT(), registry=made)
    with handle.record():
        model(TOKENS[:, :4]), model(TOKENS), model(TOKENS)
    assert {each.backend: each.calls for each in handle.usage} == {"seven": 2, "torch_sdpa": 4}
    assert "the calls were beyond seven's limits" in str(handle)


@torch.no_grad()
def test_the_profiler_shows_each_call_by_its_backend():
    made, q = registry(backend("seven", rank=None)), torch.randn(1, 4, 2, 8)
    ar.enable(model := GPT(), "seven", registry=made)

    def run():
        return model(TOKENS), ar.attention(q, q, q), ar.varlen_attention(q[0], q[0], q[0], [0, 4], [0, 4])

    run()
    with torch.profiler.profile() as profile:
        run()
    named = {each.key: each.count for each in profile.key_averages() if each.key.startswith("attn_registry")}
    assert named == {"attn_registry::seven": 2, "attn_registry::torch_sdpa": 2}
