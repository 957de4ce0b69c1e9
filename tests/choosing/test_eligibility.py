"""Which backends can serve: hardware, packages, capabilities and limits."""

import itertools
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry._machine.named import NAMED_PLATFORMS
from imaginary import FORMS, backend, capability, codes, cuda, fleet, registry, spec

FLEET = fleet()


def select(platform, layer=None, registry=FLEET, **request):
    return ar.select(layer or spec(), platform=platform, registry=registry, **request)


def why(outcome, name):
    return " ".join(map(str, outcome.rejected[name]))


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"needs": "mask"}, "mask"),
        ({"needs": "sinks"}, "sinks"),
        ({"needs": "alibi"}, "alibi"),
        ({"needs": "lse"}, "lse"),
        ({"needs": "grad"}, "grad"),
        ({"needs": "deterministic"}, "deterministic"),
        ({"needs": "cuda_graph"}, "cuda_graph"),
        ({"causal": True}, "causal"),
        ({"num_kv_heads": 2}, "gqa"),
        ({"head_size_v": 64}, "head_size_v"),
        ({"window": (3, 0)}, "window"),
        ({"softcap": 30}, "softcap"),
        ({"dropout": 0.1}, "dropout"),
        ({"scale": -1}, "nonpositive_scale"),
        ({"dtype": "float64"}, "dtype"),
        ({"form": "varlen"}, "form"),
        ({"form": "decode", "kv_dtype": "fp8_e4m3"}, "kv_dtype"),
    ],
)
def test_what_is_not_declared_is_not_given(fields, code):
    bare = registry(backend("bare", {"features": (), "forms": ("dense", "decode")}))
    assert select("cpu", spec(), bare).backend == "bare"
    choice = select("cpu", spec(**fields), bare)
    assert choice.backend == "torch_sdpa"
    assert code in codes(choice, "bare")
    with pytest.raises(ar.NoBackendError, match="does not implement"):
        select("cpu", spec(**fields), bare, backend="bare")


def test_lse_and_gradients_are_a_pair_of_their_own():
    both = registry(backend("both", {"features": ("lse", "grad")}))
    assert codes(select("cpu", spec(needs=("lse", "grad")), both), "both") == ["lse_grad"]


def test_sinks_in_decode_say_nothing_about_prefill():
    assert select("b200", spec(form="decode", needs="sinks")).backend == "trtllm_mha"
    assert codes(select("b200", spec(form="prefill", needs="sinks")), "trtllm_mha") == ["sinks"]


def test_a_higher_sm_is_no_proof_and_both_sides_are_named():
    choice = select("rtx5090", spec(form="prefill"))
    assert "needs cuda SM100 or SM103, found cuda SM120" in why(choice, "trtllm_mha")
    assert select("rtx5090", spec(form="decode")).backend == "trtllm_mha"


def test_a_page_size_rejection_lists_the_sizes():
    choice = select("b200", spec(form="decode", page_size=1))
    assert "page size 1, only 16, 32 or 64" in why(choice, "trtllm_mha")


def test_each_kind_of_layer_falls_back_on_its_own():
    text, vision = (select("h100", spec(head_size=size), component=f"size_{size}") for size in (128, 72))
    assert (text.backend, vision.backend) == ("fa", "triton")
    assert json.loads(json.dumps(vision.to_dict()))["component"] == "size_72"
    finer = registry(backend("fa", {"head_sizes": range(8, 257, 8)}))
    assert select("h100", spec(head_size=72), finer).backend == "fa"

    layers = [spec(head_size=256, causal=True, window=(1023, 0))] * 25 + [spec(head_size=512, causal=True)] * 5
    assert [select("l4", layer).backend for layer in layers] == ["fa"] * 25 + ["triton"] * 5


def test_a_driver_that_is_too_old_for_the_wheel():
    wheel = registry(backend("wheel", hardware=[*cuda(80), *cuda(range(81, 130), driver_cuda=">=13.3")]))
    assert "needs a driver for CUDA >=13.3, found 13.0" in why(select("gb10", spec(), wheel), "wheel")
    assert select("a100", spec(), wheel).backend == "wheel"


def test_a_limit_can_depend_on_shared_memory_and_dtype():
    def limits(setup):
        needed, found = {"float16": 81_920, "float32": 116_992}[setup.spec.dtype], setup.platform.shared_memory_bytes
        if needed > found:
            yield ar.Rejection("shared_memory", f"needs {needed:,} B of shared memory, found {found:,} B")

    tiles = registry(backend("tiles", limits=limits))
    assert "81,920 B of shared memory, found 65,536" in why(select("t4", spec(dtype="fp16"), tiles), "tiles")
    assert select("rtx5090", spec(dtype="fp16"), tiles).backend == "tiles"
    assert "116,992 B of shared memory, found 101,376" in why(select("rtx5090", spec(dtype="fp32"), tiles), "tiles")


def test_a_required_backend_points_to_the_cache_type_that_it_has():
    layer = spec(form="decode", kv_dtype="fp8_e5m2")
    with pytest.raises(ar.NoBackendError, match="Store the cache as fp8_e4m3 or bfloat16"):
        select("h100", layer, backend="fa3")
    preferred = select("h100", layer, backend="fa3/auto")
    assert (preferred.backend, preferred.spec) == ("torch_sdpa", layer)
    assert preferred.reason.startswith("fa3 cannot serve this layer")


def test_a_kernel_that_rounds_the_query_says_so_and_can_be_ruled_out():
    layer = spec(form="decode", kv_dtype="fp8_e4m3")
    assert "rounds_query" in [note.code for note in select("h100", layer).notes]
    assert "exact_query" in codes(select("h100", layer.replace(needs="exact_query")), "fa")
    assert select("h100", spec(form="decode", needs="exact_query")).pin == "fa3"


def test_variants_are_judged_and_reported_one_by_one():
    choice = select("h100")
    assert (choice.backend, choice.variant, choice.pin, codes(choice, "fa2")) == ("fa", "fa3", "fa3", ["outranked"])
    assert select("h100", spec(needs="grad")).pin == select("h100", backend="fa2").pin == "fa2"
    assert "fa2, fa3: needs cuda SM80 to SM121, found cuda SM75" in why(select("t4"), "fa")


def test_a_pinned_variant_is_never_swapped_for_another():
    only_two = ar.load_platform("h100").replace(packages={"imaginary-fa3": None})
    assert select(only_two, backend="fa").variant == "fa2"
    with pytest.raises(ar.NoBackendError, match="fa3: needs imaginary-fa3, which is not installed"):
        select(only_two, backend="fa3")


@pytest.mark.parametrize(
    ("version", "fits"), [("2.6.3", False), ("2.7.0a0+git1", True), ("2.8+cu13", True), ("?", False)]
)
def test_package_versions(version, fits):
    choice = select(ar.load_platform("a100").replace(packages={"Imaginary_FA2": version}))
    assert (choice.backend == "fa") is fits
    assert fits or f"needs imaginary-fa2>=2.7, found {version}. Run: pip install" in why(choice, "fa")


def test_a_named_platform_says_what_it_assumes():
    assert "imaginary-fa3 3.0 is assumed" in select("h100").notes[-1].message


def test_a_choice_for_two_devices_holds_on_both():
    old, new = ar.Platform(name="v100", kind="cuda", sm=70, torch="2.13.0"), ar.load_platform("h100")
    assert [select(each).backend for each in (old, new)] == ["triton", "fa"]
    for pair in ([old, new], [new, old]):
        assert select(pair).backend == "triton"
        assert "on v100: needs cuda SM80 to SM121" in why(select(pair), "fa")


def test_when_all_are_rejected_one_error_has_everything():
    with pytest.raises(ar.NoBackendError) as caught:
        select("t4", spec(form="prefill", dtype="float32", needs="grad"), component="vae", backend="fa/auto")
    text, error = str(caught.value), caught.value
    assert text.splitlines()[0] == "No compatible attention backend is available for component 'vae'"
    assert all(part in text for part in ("SM75", "'fa/auto'", "prefill float32"))
    assert len(error.rejected) == 6
    assert codes(error, "trtllm_mha") == ["hardware"]
    assert codes(error, "flashinfer") == ["dtype", "grad"]
    assert all(each.message in text for found in error.rejected.values() for each in found)
    assert error.to_dict()["backend"] is None
    assert str(pickle.loads(pickle.dumps(error))) == text


def test_an_empty_registry_says_so():
    with pytest.raises(ar.NoBackendError, match="no backend is registered"):
        select("cpu", registry=ar.Registry(installed=False))


@pytest.mark.parametrize("field", ["limits", "rank", "requires"])
@pytest.mark.parametrize("function", [lambda _: 1 / 0, lambda _: "yes"])
def test_a_faulty_declaration_rules_out_only_itself(field, function):
    choice = select("cpu", spec(), registry(backend("faulty", **{field: function})))
    assert (choice.backend, codes(choice, "faulty")) == ("torch_sdpa", ["broken_declaration"])


def test_rank_can_follow_the_spec_and_never_follows_the_order_of_registration():
    def per_shape(setup):
        return ar.Rank(5, "plans for each shape") if setup.spec.form == "decode" else 90

    backends = [backend("planner", rank=per_shape), backend("b"), backend("a"), backend("unranked", rank=None)]
    for order in itertools.permutations(backends):
        assert [select("cpu", spec(form=form), registry(*order)).pin for form in ("dense", "decode")] == [
            "planner",
            "a",
        ]
    assert select("cpu", spec(), registry(*backends), backend="unranked").backend == "unranked"


def test_options_reach_the_limits_and_are_checked_by_name():
    def limits(setup):
        if setup.options["skip"] and setup.platform.sm == 120:
            yield ar.Rejection("skip", "cannot skip on SM120")

    skipper = registry(backend("skipper", options=[ar.Option("skip", float, default=0.0)], limits=limits))
    assert select("rtx5090", spec(), skipper).backend == "skipper"
    choice = select("rtx5090", spec(), skipper, backend_options={"Skipper": {"skip": "0.5"}})
    assert (codes(choice, "skipper"), choice.notes[0].code) == (["skip"], "unused_options")
    for options, message in [({"skipp": 1}, "Did you mean 'skip'"), ({"skip": "x"}, "cannot be 'x'"), (1, "mapping")]:
        with pytest.raises(ar.AttentionError, match=message):
            select("cpu", spec(), skipper, backend_options={"skipper": options})


def test_a_capability_can_be_narrower_than_its_backend():
    narrow = registry(backend("narrow", capabilities=[capability(hardware=[ar.Hardware("rocm", archs=["gfx950"])])]))
    assert "needs rocm gfx950, found rocm gfx942" in why(select("mi300x", spec(), narrow), "narrow")
    assert ar.available_backends("mi300x", registry=narrow) == ["torch_sdpa"]
    assert ar.available_backends("mi355x", registry=narrow) == ["narrow", "torch_sdpa"]


@given(
    platform=st.sampled_from(list(NAMED_PLATFORMS)),
    layer=st.builds(
        spec,
        form=st.sampled_from(FORMS),
        dtype=st.sampled_from(["fp16", "bf16", "fp32"]),
        head_size=st.sampled_from([64, 72, 512]),
        window=st.sampled_from([None, (7, 0)]),
        needs=st.sets(st.sampled_from(["sinks", "lse", "deterministic"]), max_size=1),
    ),
)
def test_every_backend_is_accounted_for_and_the_pin_gives_the_choice_again(platform, layer):
    choice = select(platform, layer)
    assert choice.backend not in choice.rejected
    assert {choice.backend, *choice.rejected} - {"fa2", "fa3"} == {each.name for each in FLEET.backends}
    assert all(choice.rejected.values())
    assert select(platform, layer, backend=choice.pin).pin == choice.pin
