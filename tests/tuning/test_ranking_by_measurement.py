"""What stored measurements do to a choice, and what they never do."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from imaginary import backend, codes, fleet
from runs import CARD, SPEC, run, text

# On this card the declared order is fa3, fa2, triton, torch_cudnn_sdpa, torch_sdpa.
CUDNN = "torch_cudnn_sdpa"
_files = itertools.count()


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    folder, usual = tmp_path_factory.mktemp("measurements"), fleet()

    def chosen(*runs, spec=SPEC, platform=CARD, registry=usual, **request):
        (path := folder / f"{next(_files)}.json").write_text(text(*runs))
        with ar.use(registry=registry, measurements=path):
            return ar.select(spec, platform=platform, **request)

    return chosen


def notes(choice):
    return [note.code for note in choice.notes]


def test_a_clear_lead_outranks_the_declared_order_and_the_reason_has_the_figures(choose):
    choice = choose(run(fa3=1.5, torch_cudnn_sdpa=1.0))
    assert (choice.pin, choice.source) == (CUDNN, "automatic")
    assert choice.reason == "measured: 1.50x as fast as fa3 (1 ms against 1.5 ms at batch 1, 1,024 queries, 1,024 keys)"
    assert (codes(choice, "fa"), codes(choice, "triton")) == (["slower", "outranked"], ["outranked"])


@pytest.mark.parametrize("cudnn", [0.96, (0.5, 0.8, 1.0)], ids=["under a twentieth", "overlapping rounds"])
def test_a_lead_within_the_noise_changes_nothing(choose, cudnn):
    choice = choose(run(fa3=1.0, torch_cudnn_sdpa=cudnn))
    assert (choice.pin, "measured" in choice.reason) == ("fa3", False)


def test_each_head_size_follows_its_own_measurement(choose):
    narrow = SPEC.replace(head_size=64)
    runs = run(fa3=2, torch_cudnn_sdpa=1), run(spec=narrow, fa3=1, torch_cudnn_sdpa=2)
    assert (choose(*runs).pin, choose(*runs, spec=narrow).pin) == (CUDNN, "fa3")
    assert "; measured: 2.00x as fast as torch_cudnn_sdpa" in choose(*runs, spec=narrow).reason
    assert choose(*runs, spec=SPEC.replace(scale=0.3)).pin == CUDNN
    assert choose(*runs, spec=SPEC.replace(causal=True)).pin == "fa3"


@pytest.mark.parametrize(
    ("typical", "pin", "note"),
    [
        (None, "fa3", ["measured_mixed"]),
        ({"batch": 1}, "fa3", ["measured_mixed"]),
        ({"kv_len": 700}, CUDNN, []),
        (ar.Sizes(batch=2, q_len=6000, kv_len=6000), "fa3", []),
        ({"kv_len": 100}, "fa3", ["measured_far"]),
        ({"batch": 64, "kv_len": 512}, "fa3", ["measured_far"]),
    ],
)
def test_typical_sizes_say_which_run_applies(choose, typical, pin, note):
    choice = choose(run(512, fa3=2, torch_cudnn_sdpa=1), run(8192, fa3=50, torch_cudnn_sdpa=70), typical=typical)
    assert (choice.pin, notes(choice)) == (pin, note)


def test_a_layers_own_sizes_beat_those_around_it(choose):
    runs = run(512, fa3=2, torch_cudnn_sdpa=1), run(8192, fa3=50, torch_cudnn_sdpa=70)
    with ar.use(typical={"kv_len": 512}):
        assert (choose(*runs).pin, choose(*runs, typical={"kv_len": 8192}).pin) == (CUDNN, "fa3")


@pytest.mark.parametrize("typical", [512, {"length": 5}, {"batch": 0}, {"kv_len": "8"}])
def test_bad_typical_sizes_are_refused(typical):
    with pytest.raises(ar.AttentionError, match=r"typical|whole number"):
        ar.select(SPEC, typical=typical)


@pytest.mark.parametrize(
    ("asked", "pin"),
    [
        ({"backend": "triton"}, "triton"),
        ({"backend": "fa3"}, "fa3"),
        ({"backend": "fa"}, "fa2"),
        ({"backend": "triton/auto"}, "triton"),
        ({"backend": "flashinfer/auto"}, CUDNN),
        ({"default": "triton"}, "triton"),
        ({"allowed": ["fa3", "triton"]}, "fa3"),
    ],
)
def test_requests_and_constraints_come_first(choose, asked, pin):
    assert choose(run(fa3=3, fa2=2, triton=4, torch_cudnn_sdpa=1), **asked).pin == pin


def test_nothing_becomes_eligible_by_being_fast(choose):
    more = fleet()
    more.register(backend("rough", approximate=True))
    more.register(backend("unranked", rank=None))
    choice = choose(run(fa3=9, flashinfer=1, rough=1, unranked=1, gone=1), registry=more)
    assert (choice.pin, notes(choice)) == ("fa3", [])


@pytest.mark.parametrize(
    "changes", [{"device_name": "NVIDIA H200"}, {"torch": "2.99.0"}, {"cudnn": "9.99.0"}, {"source": "named"}]
)
def test_another_device_or_torch_ignores_them(choose, changes):
    assert choose(run(fa3=2, torch_cudnn_sdpa=1), platform=CARD.replace(**changes)).pin == "fa3"


def test_a_mix_of_devices_ignores_them(choose):
    assert choose(run(fa3=2, torch_cudnn_sdpa=1), platform=[CARD, CARD.replace(device_name="other")]).pin == "fa3"


def test_an_upgraded_package_voids_its_times_and_says_so(choose):
    upgraded = CARD.replace(packages={**CARD.packages, "imaginary-fa3": "3.1"})
    choice = choose(run(fa3=2, torch_cudnn_sdpa=1), platform=upgraded)
    assert (choice.pin, notes(choice)) == ("fa3", ["measured_stale"])


def test_other_backend_options_void_its_times(choose):
    more = fleet()
    more.register(backend("tiled", rank=1, options=[ar.Option("rows", int)]))
    measured = run(fa3=2, tiled=1)
    measured["timings"][1]["software"] = {"option rows": "64"}
    pins = [choose(measured, registry=more, backend_options={"tiled": {"rows": rows}}).pin for rows in (64, 32)]
    assert pins == ["tiled", "fa3"]


def test_times_hold_for_the_page_size_that_was_measured(choose):
    decode = SPEC.replace(form="decode")
    measured = run(spec=decode, fa3=2, triton=1)
    measured["timings"] = [each | {"page_size": 16} for each in measured["timings"]]
    pins = [choose(measured, spec=decode.replace(page_size=size)).pin for size in (None, 16, 64)]
    assert pins == ["triton", "triton", "fa3"]


def test_a_contender_that_failed_gives_way_but_can_still_be_requested(choose):
    measured = run(fa3="wrong", fa2=5, triton="skipped")
    assert choose(measured).reason.startswith("measured: fa3 gave wrong results at batch 1")
    assert notes(choose(measured, backend="fa3")) == ["measured_failure"]
    assert choose(run(fa3="skipped", fa2=5)).pin == "fa3"


def test_the_newest_run_counts_and_runs_are_never_mixed(choose):
    assert choose(run(fa3=2, triton=1), run(fa3=1, triton=2)).pin == "fa3"
    assert choose(run(fa3=9), run(triton=1)).pin == "fa3"


def test_a_servers_check_follows_them_phase_by_phase(tmp_path):
    decode = SPEC.replace(form="decode", causal=True, num_heads=32, num_kv_heads=8)
    (tmp_path / "m.json").write_text(text(run(spec=decode, fa3=3, flashinfer=2)))
    with ar.use(registry=fleet(), measurements=tmp_path / "m.json"):
        free, pinned = (ar.check_deployment(flags, CARD, env={}) for flags in ("", "--attention-backend fa"))
    assert (free.resolved["prefill_backend"], free.resolved["decode_backend"]) == ("fa", "flashinfer")
    assert "fa becomes flashinfer, because of a measurement: 1.50x as fast as fa3" in str(free.changes[0])
    assert (pinned.resolved["decode_variant"], "measurement" in str(pinned.changes)) == ("fa3", False)


NAMES = ["fa3", "fa2", "triton", CUDNN, "torch_sdpa"]


@given(st.lists(st.dictionaries(st.sampled_from(NAMES), st.floats(1, 2)), max_size=3))
def test_whoever_overtakes_the_first_was_faster_somewhere_and_clearly_slower_nowhere(choose, times):
    pin = choose(*(run(256 << at, **each) for at, each in enumerate(times))).pin
    ratios = [each["fa3"] / each[pin] for each in times if {"fa3", pin} <= each.keys()]
    assert pin == "fa3" or (max(ratios) > 1.049 and min(ratios) > 1 / 1.051)
    if len(times) == 1 and "fa3" in times[0]:
        assert times[0][pin] < 1.051 * min(times[0].values())
