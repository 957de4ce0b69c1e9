"""Tuning from end to end, on a clock that the kernels move."""

import json
import sys

import pytest
import torch

import attn_registry as ar
import clocked
from attn_registry._cli.main import main
from clocked import backend, registry
from imaginary import small
from plain import GPT


def tune(backends, specs=None, lengths=(16, 256), **options):
    options = {"registry": backends, "clock": clocked.clock, "rounds": 3, "device": "cpu"} | options
    return ar.tune(specs or small(), 1, lengths, **options)


def statuses(run):
    return {each.name: each.status for each in run.timings}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", str(tmp_path / "m.json"))
    (tmp_path / "m.json").touch()
    return tmp_path / "m.json"


def crossing():
    """`short` wins below 100 rows."""
    return registry(backend("long", 90, lambda rows: 0.1), backend("short", 10, lambda rows: rows / 1000))


def test_times_are_measured_stored_and_used(file, tmp_path):
    backends, told, q = crossing(), [], torch.randn(1, 16, 2, 8)

    def one_off_cost():
        before = [ar.attention(q, q, q), clocked.now, ar.attention(q, q, q)][1]
        return pytest.approx(clocked.now - before)

    with ar.use(registry=backends, typical={"q_len": 16}):
        assert one_off_cost() == 0.1
        found = tune(backends, progress=lambda *news: told.append(news))
        assert one_off_cost() == 0.016
    seconds = [[each.seconds for each in run.timings] for run in found.measurements]
    assert seconds == [pytest.approx([0.1, 0.016]), pytest.approx([0.1, 0.256])]
    assert [each.first_call_seconds for each in found.measurements[0].timings] == pytest.approx([30.1, 30.016])
    assert (found.ok, found.path, told[0][1:], told[-1]) == (True, file, (0, 2), ("done", 2, 2))
    assert "1 16 16 short 16 ms 1.00x 0% 30 s long 100 ms 6.25x 0% 30.1 s" in " ".join(str(found).split())
    assert json.loads(file.read_text())["measurements"] == found.to_dict()["measurements"]

    layers = [ar.Attention(small(), device="cpu", registry=backends, typical={"q_len": n}) for n in (20, 300)]
    assert [each.selection.pin for each in layers] == ["short", "long"]
    assert layers[0].selection.reason.startswith("measured: 6.25x as fast as long (16 ms against 100 ms at batch 1, 16")
    found.plot(tmp_path / "times.svg")
    assert "short" in (tmp_path / "times.svg").read_text()


@pytest.mark.slow
def test_every_way_to_fail_is_a_result(file):
    limit = ar.CallLimit("short", "takes up to 200 keys", lambda extent: max(extent.kv_lens) > 200)
    backends = registry(
        backend("wrong", 90, spoil=clocked.wrong_when_long),
        backend("crash", 80, spoil=clocked.crash_in_a_round),
        backend("timeout", 70, spoil=clocked.hang),
        backend("memory", 60, spoil=clocked.exhaust_memory),
        backend("error", 50, spoil=clocked.fail),
        backend("ok", 40),
        backend("skipped", 30, limits=lambda setup: [limit]),
    )
    found = tune(backends, lengths=256, timeout=10)
    assert all(name == status for name, status in statuses(found.measurements[0]).items())
    for words in ("the end of the output is wrong", "signal 11", "within 10 s", "no kernel image", "up to 200 keys"):
        assert words in str(found)
    assert ar.select(small(), platform=found.platform, registry=backends).pin == "ok"


def test_every_form_and_need_is_checked_at_full_size():
    specs = [
        small(causal=True, needs=["mask", "sinks", "lse", "grad"], dropout=0.1),
        small(form="varlen", window=(5, 3), softcap=2.0, needs=["alibi"]),
        small(form="prefill", kv_dtype="fp8_e4m3", needs=["multi_item"]),
        small(form="decode", num_kv_heads=1, page_size=4, needs=["cuda_graph"]),
    ]
    backends = registry(backend("right", 1), backend("off", 2, spoil=clocked.wrong_when_long))
    found = ar.tune(specs, 101, [(9, 30)], registry=backends, clock=clocked.clock, rounds=3, device="cpu")
    assert [statuses(run) for run in found.measurements] == [{"off": "wrong", "right": "ok"}] * 4
    assert found.path is None


def test_names_choose_the_contenders_and_a_damaged_file_gives_one_warning(file):
    file.write_text("{")
    backends = registry(backend("a", 3), backend("b", None), backend("c", 2), backend("d", 1, hardware="cuda"))
    with pytest.warns(ar.AttentionWarning) as caught:
        found = tune(backends, backend=["b", "c", "d"])
    assert [statuses(run) for run in found.measurements] == [{"b": "ok", "c": "ok"}] * 2
    left_out, not_stored = (str(each.message) for each in caught)
    assert (left_out.endswith("needs cuda, found cpu."), "is not JSON" in not_stored) == (True, True)
    assert (found.path, file.read_text(), "tie" in str(found)) == (None, "{", True)


@pytest.mark.slow
def test_a_tuned_config_serves_the_enabled_model(file, tmp_path):
    import transformers

    from tiny import LLAMA

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **LLAMA))
    model.save_pretrained(tmp_path / "model")
    backends = crossing()
    tune(backends, str(tmp_path / "model"), lengths=16)
    assert [each.pin for each in ar.enable(model.eval(), registry=backends).selections] == ["short"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lengths": [0]}, "Each length must be a whole number"),
        ({"lengths": [(1, 2, 3)]}, "a pair"),
        ({"lengths": 1 << 40}, "over the limit of 16,777,216 tokens"),
        ({"rounds": 2}, "at least 3"),
        ({"backend": "shrot"}, "Did you mean 'short'"),
        ({"device": "h100"}, "There is no device 'h100' here"),
        ({"measurements": 2.5}, "a file's path, or 'off'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, cause):
    with pytest.raises(ar.AttentionError, match=cause):
        tune(crossing(), **options)


LAYER = ["--num-heads", "2", "--head-size", "8", "--dtype", "fp32"]


def test_the_command_stores_what_explain_then_shows(tmp_path, capsys):
    where = ["--platform", "cpu", "--measurements", str(tmp_path / "m.json"), *LAYER]
    sizes = ["--lengths", "4:128", "--batch-sizes", "32", "--rounds", "3"]
    # It runs on the real clock, so a wrong result decides, and not a time.
    with ar.use(registry=registry(backend("first", 9, spoil=clocked.wrong_when_long), backend("second", 1))):
        assert main(["tune", *where, *sizes, "--plot", str(tmp_path / "t.PNG"), "--json"]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["measurements"][0]["sizes"] == {"batch": 32, "q_len": 4, "kv_len": 128}
        assert "0 of 1 runs" in err
        assert (tmp_path / "t.PNG").read_bytes().startswith(b"\x89PNG")
        where[1] = str(tmp_path / "here.json:cpu")
        assert main(["snapshot", "-o", str(tmp_path / "here.json")]) == 0
        for flags, pin in (([], "second"), (["--typical", "batch=1"], "first"), (["--measurements", "off"], "first")):
            capsys.readouterr()
            assert main(["explain", *where, *flags, "--json"]) == 0
            assert json.loads(capsys.readouterr().out)[0]["pin"] == pin


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--plot", "times.txt"], 2, "must end in .png"),
        (["--plot", "times.png"], 2, "pip install 'attn-registry[plot]'"),
        (["--dtype", "fp32", "--backend", "fa", "--device", "cpu"], 1, "No compatible attention backend"),
    ],
)
def test_the_command_refuses_before_it_measures(flags, status, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["tune", *flags]) == status
    assert cause in "".join(capsys.readouterr())


@pytest.mark.gpu
@pytest.mark.parametrize("needs", [(), ("cuda_graph",)])
def test_on_a_gpu_with_events(gpu, needs):
    if gpu != "cuda":
        pytest.skip("needs CUDA or ROCm")
    spec = ar.Spec(num_heads=8, head_size=128, dtype="float16", form="decode", needs=needs)
    found = ar.tune(spec, 8, 1024, device=gpu)
    assert set(statuses(found.measurements[0]).values()) == {"ok"}, str(found)


@torch.no_grad()
def test_a_handle_gives_its_layers_and_sizes_and_then_follows_the_results(file):
    model, tokens = GPT(), torch.zeros(2, 16, dtype=torch.long)
    handle = ar.enable(model, registry=crossing())
    with pytest.raises(ar.AttentionError, match=r"with handle\.record\(\)"):
        ar.tune(handle)
    with handle.record():
        model(tokens)
    assert [each.backend for each in handle.usage] == ["long"]

    (run,) = ar.tune(handle, clock=clocked.clock, rounds=3).measurements
    assert (run.spec, run.sizes) == (handle.selections[0].spec, ar.Sizes(batch=2, q_len=16, kv_len=16))
    assert [each.backend for each in handle.selections] == ["short"]
    with handle.record():
        model(tokens)
    assert [(each.backend, each.calls) for each in handle.usage] == [("short", 2)]
