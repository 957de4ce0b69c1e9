"""FlashAttention from torch, vLLM and SGLang, seen through the selector."""

import pytest

import attn_registry as ar
from imaginary import backend, registry, small
from runs import CARD, SPEC, run, text

NOT_COMPILED = {"flash-attn": None, "flash_attn_3": None, "flash-attn-4": None, "flashinfer-python": None}
VLLM, SGLANG = {"vllm": "0.35.0"}, {"sgl-fa3": "0.1.0.post1"}


def choice(card, packages, request=None, torch="2.13.0", **fields):
    platform = ar.load_platform(card).replace(packages=NOT_COMPILED | packages, torch=torch)
    spec = ar.Spec(**{"num_heads": 32, "num_kv_heads": 8, "head_size": 128, "dtype": "bf16", "causal": True} | fields)
    return ar.select(spec, request, platform=platform)


@pytest.mark.parametrize(
    ("card", "packages", "fields", "pin"),
    [
        ("a100", {}, {"form": "varlen", "window": (99, 0), "needs": "grad"}, "fa2_torch"),
        ("h100", {}, {"needs": "lse"}, "fa2_torch"),
        ("a100", {}, {"form": "decode", "page_size": 256}, "fa2_torch"),
        ("a100", {}, {"form": "decode", "page_size": 256, "torch": "2.12.1"}, "triton"),
        ("a100", {}, {"softcap": 30.0}, "triton"),
        ("a100", VLLM, {"form": "decode", "page_size": 16, "needs": "alibi"}, "fa2_vllm"),
        ("h100", VLLM, {"form": "prefill", "needs": "sinks"}, "fa3_vllm"),
        ("h100", VLLM, {"needs": "grad"}, "fa2_torch"),
        ("h100", VLLM | SGLANG, {"form": "decode", "needs": "sinks"}, "fa3_sglang"),
        ("h100", VLLM | {"flash_attn_3": "3.0.0"}, {"form": "decode"}, "fa3"),
        ("b200", VLLM, {"form": "decode", "needs": "sinks"}, "fa4_vllm"),
    ],
)
def test_nothing_has_to_be_compiled(card, packages, fields, pin):
    assert choice(card, packages, **fields).pin == pin


def test_a_generation_is_served_by_whoever_brings_it():
    assert choice("h100", VLLM, "flash_attention_2").pin == "fa2_torch"
    assert choice("h100", VLLM, "fa3").pin == "fa3_vllm"
    assert choice("h100", {"flash-attn": "2.8.3"}, "fa2").pin == "fa2"
    assert "torch's build" in choice("a100", {}).reason
    with pytest.raises(ar.NoBackendError, match="fa3_vllm"):
        choice("h100", {}, "fa3")


def test_a_pin_gives_its_own_build_though_another_was_measured_faster(tmp_path):
    made = registry(backend("made", variants=[ar.Variant(name="own"), ar.Variant(name="lent", provides="own", rank=1)]))
    (tmp_path / "runs.json").write_text(text(run(own=2.0, lent=1.0)))
    with ar.use(registry=made, measurements=tmp_path / "runs.json"):
        assert [ar.select(SPEC, request, platform=CARD).pin for request in ("made", "own")] == ["lent", "own"]


def test_a_named_platform_has_no_engine():
    with pytest.raises(ar.NoBackendError, match="a named platform is not taken to have"):
        choice("h100", {}, "fa3_sglang")


def test_a_variant_provides_only_one_beside_it():
    variants = [ar.Variant(name="own"), ar.Variant(name="borrowed", provides="another")]
    with pytest.raises(ar.PluginError, match="'borrowed' provides 'another', which is no variant beside it"):
        registry(backend("made", variants=variants))


def test_the_kit_never_checks_a_provider_in_place_of_a_build_that_fails():
    variants = [ar.Variant(name="own", build="no_such_module:Kernel"), ar.Variant(name="lent", provides="own")]
    made = registry(backend("made", variants=variants))
    assert ar.Attention(small(), "own", "cpu", registry=made).selection.variant == "lent"
    own = next(each for each in made._catalog().candidates if each.name == "own")
    with pytest.raises(ar.NoBackendError, match="no_such_module"):
        ar.Attention(small(), "own", "cpu", registry=registry(own.without_providers))
