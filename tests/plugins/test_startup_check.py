"""A kernel that imports but cannot launch, or gives wrong numbers, is found before the first request."""

import pytest
import torch
import transformers

import attn_registry as ar
from faulty import FAULTS, after, cannot_launch, planted
from imaginary import FORMS, codes, registry, small


def layer(form="dense", **fields):
    return small(form=form, head_size=16, dtype="bfloat16", **{"causal": False} | fields)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "around",
    [cannot_launch, after(lambda c, out, lse: (out * torch.nan, lse)), after(lambda c, out, lse: (out + 1, lse))],
)
def test_it_becomes_a_rejection_in_every_form_however_it_was_asked_for(form, around, monkeypatch):
    with ar.use(registry=registry(planted(form=form, around=around))):
        assert ar.Attention(layer(form), device="cpu").selection.backend == "planted"
        choices = [ar.Attention(layer(form), device="cpu", verify=True).selection]
        with ar.use(components="vae=planted/auto", verify=True), ar.component("vae"):
            choices.append(ar.Attention(layer(form), device="cpu").selection)
            assert ar.Attention(layer(form), device="cpu", verify=False).selection.backend == "planted"
        assert [(each.backend, codes(each, "planted")) for each in choices] == [("torch_sdpa", ["verification"])] * 2

        monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "planted")
        with pytest.raises(ar.NoBackendError, match="failed its start-up check") as caught:
            ar.Attention(layer(form), device="cpu", verify=True)
        assert isinstance(caught.value.__cause__, RuntimeError | AssertionError)


@pytest.mark.parametrize(
    ("fault", "fields"), [("wrong gradient", {"needs": "grad"}), ("ignored window", {"causal": True, "window": (3, 0)})]
)
def test_it_checks_what_the_spec_needs_under_any_mode(fault, fields):
    with torch.inference_mode(), torch.device("meta"), ar.use(registry=registry(FAULTS[fault][0]), verify=True):
        assert ar.Attention(layer(), device="cpu").selection.backend == "planted"
        assert ar.Attention(layer(**fields), device="cpu").selection.backend == "torch_sdpa"


def test_it_makes_one_call_for_each_backend_and_spec_and_leaves_the_seed_alone():
    calls = []
    made = registry(planted(around=lambda kernel, call: calls.append(call) or kernel.inner.run(call)))
    state = torch.get_rng_state()
    for name in "abc":
        ar.Attention(layer(), device="cpu", component=name, registry=made, verify=True)
    assert len(calls) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_a_backend_that_cannot_be_checked_does_not_pass_as_checked():
    made = registry(planted(metadata=[ar.Option("step", required=True)]))
    with pytest.raises(ar.NoBackendError, match="metadata step has no example"):
        ar.Attention(layer(), "planted", "cpu", registry=made, verify=True)


def test_enable():
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    made = registry(planted(["causal"], around=cannot_launch))
    (choice,) = ar.enable(transformers.LlamaModel(config).bfloat16(), registry=made, verify=True).selections
    assert "no kernel image is available" in choice.rejected["planted"][0].message
