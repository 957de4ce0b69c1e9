"""`attn-registry report` finds planted faults, outlives what goes wrong, and names nobody."""

import dataclasses
import getpass
import json
import os
import platform
import subprocess
import sys
import time

import pytest

import attn_registry as ar
from attn_registry._cli.main import main
from attn_registry._report import conformance, run
from attn_registry._report.order import most_telling_first
from attn_registry._report.privacy import Scrubber
from attn_registry._select.assess import assess
from attn_registry._select.request import Request
from attn_registry.testing._cases import Cases
from faulty import WINDOWS, after, planted
from imaginary import backend
from sandbox import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def report(path, capsys):
    def reported(*backends, flags=(), status):
        made = ar.Registry(installed=False)
        for each in backends:
            made.register(each)
        with ar.use(registry=made):
            found = main(["report", "--output", str(path), "--jobs", "2", "--budget", "1h", *flags])
        out, err = capsys.readouterr()
        assert found == status, err + out
        return err if status == 2 else (json.loads(path.read_text()), out)

    return reported


def named(name, declaration):
    return dataclasses.replace(declaration, name=name)


def few_queries(setup):
    """It keeps the tests quick."""
    yield ar.CallLimit("long", "takes up to 33 queries", lambda extent: max(extent.q_lens) > 33)


@pytest.mark.slow
def test_faults_that_only_real_work_shows_are_found_beside_a_crash(report, path, monkeypatch):
    def drops_the_window(spec):
        return {"window": None} if (spec.dtype, spec.head_size) == ("float16", 128) else {}

    def crashes_or_tells_on_its_user(kernel, call):
        if kernel.spec.causal:
            os.abort()
        if kernel.spec.scale is None:
            return kernel.inner.run(call)
        raise OSError(f"{getpass.getuser()} on {platform.node()} cannot read {__file__} with {os.environ['HF_TOKEN']}")

    monkeypatch.setenv("HF_TOKEN", "opensesame")
    monkeypatch.setattr(conformance, "_SHRINK_SECONDS", 0)
    monkeypatch.setattr(conformance, "_MOST_LOSSES_ALIKE", 1)
    monkeypatch.setattr(run, "problems_for", lambda platform: [])
    wide = {"dtypes": ["float32", "float16", "bfloat16"], "head_sizes": [64, 128]}
    zeros = after(lambda call, out, lse: (out * (call.k.shape[1] < 1024 or out.element_size() > 2), lse))
    content, text = report(
        named("half", planted(WINDOWS, drops_the_window, can=wide, limits=few_queries)),
        named("long", planted(around=zeros, limits=few_queries)),
        named("crashes", planted(["causal"], around=crashes_or_tells_on_its_user, limits=few_queries)),
        status=1,
    )
    found = {each["name"]: each for each in content["conformance"]}
    assert (content["state"], [each["left"] for each in found.values()]) == ("finished", [0] * 3)
    assert all("'float16'" in each["program"] and "window=" in each["program"] for each in found["half"]["failures"])
    assert "kv_lens=[4200, 4200]" in found["long"]["failures"][0]["program"]
    assert [found[name]["verdict"] for name in found] == ["failed"] * 3
    crashes = found["crashes"]
    assert {each["kind"] for each in crashes["failures"]} == {"crash", "error"}
    assert min(crashes["passed"], crashes["skipped"]) > 0
    assert "<name> on <name> cannot read .../test_report.py with <secret>" in text.replace("<home>", "")
    assert "opensesame" not in path.read_text()
    assert str(ROOT) not in path.read_text()


@pytest.mark.slow
def test_no_backend_is_a_failure_and_no_time_is_no_verdict(report):
    content, _ = report(backend("elsewhere", hardware=[ar.Hardware("cuda", sm=[1])]), status=1)
    assert content["reasons"] == ["no backend runs here"]
    assert "Add --resume" in report(status=2)
    assert "another machine, other code" in report(planted(), flags=["--resume"], status=2)

    hangs = planted(around=lambda kernel, call: time.sleep(600))
    content, text = report(hangs, flags=["--overwrite", "--budget", "4"], status=3)
    assert (content["state"], content["conformance"][0]["failed"]) == ("out of time", 0)
    assert "planted has not finished a case" in text


@pytest.mark.slow
@pytest.mark.parametrize("text", ["{", "[]", '{"format": "attn-registry-report", "version": 1}'])
def test_a_file_that_is_no_report_is_left_alone(text, report, path):
    path.write_text(text)
    assert "not a report" in report(flags=["--resume"], status=2)
    assert path.read_text() == text


PLUGIN = """
import os, time
import attn_registry as ar
from faulty import planted

def waits_at_the_gate(kernel, call):
    if call.q.shape[1] == 33:
        with open("waiting", "w") as file:
            print(os.getpid(), file=file)
        while not os.path.exists("open"):
            time.sleep(0.1)
    return kernel.inner.run(call)

def limits(setup):
    yield ar.CallLimit("long", "is slow", lambda extent: max(extent.kv_lens) not in (7, 33, 1024))

@ar.hookimpl
def attention_backends():
    can = {"dtypes": "float32", "head_sizes": [128]}
    return [planted(["causal", "cuda_graph"], around=waits_at_the_gate, can=can, limits=limits)]
"""


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.mark.slow
def test_a_kill_leaves_a_valid_file_and_no_process_and_the_report_resumes(path, tmp_path):
    (tmp_path / "gated.py").write_text(PLUGIN)
    (tmp_path / "fatal.py").write_text("import os\nos.abort()")
    (metadata := tmp_path / "outside-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[attn_registry]\nfatal = fatal\ngated = gated\n")
    command = [sys.executable, ROOT / "scripts/from_checkout.py", "report", "-o", path, "--backend", "planted"]
    command += ["--jobs", "1", "--budget", "1h", "--resume", "--json"]
    env = os.environ | {
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests/plugins'}",
        "ATTN_REGISTRY_BLOCK": "attn-registry",
    }

    def waiting():
        entries = json.loads(path.read_text())["conformance"] if (tmp_path / "waiting").exists() else []
        return any("q_lens=[33, 33]" in each for entry in entries for each in entry["under_way"])

    with subprocess.Popen(command, cwd=tmp_path, env=env) as process:
        try:
            until(lambda: process.poll() is not None or waiting())
        finally:
            process.kill()
    before = json.loads(path.read_text())
    assert (before["state"], before["ok"], before["conformance"][0]["passed"] > 0) == ("running", False, True)
    assert ar.load_platform(path).backends == ("planted",)
    until(lambda: not is_alive((tmp_path / "waiting").read_text().strip()))

    (tmp_path / "open").touch()
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    content = json.loads(done.stdout)
    assert (done.returncode, content["reasons"]) == (1, ["the plugin fatal did not load"])
    assert "signal 6" in content["plugin_errors"][0]["message"]
    (entry,) = content["conformance"]
    assert (content["state"], entry["passed"], entry["left"]) == ("finished", entry["cases"], 0)
    assert entry["done"].startswith(before["conformance"][0]["done"])
    assert (content["graphs"][0]["captured"], content["host_syncs"][0]["checked"]) == (False, False)
    measured = [(each["name"], each["unit"], each["beside"]) for each in content["benchmarks"] if each["ratio"]]
    assert ("planted", "TFLOP/s", "SDPA flash") in measured


def test_on_a_gpu_the_first_cases_are_those_that_models_run():
    (triton,) = (each for each in ar.Registry()._catalog().candidates if each.name == "triton")
    seed = assess(triton, ar.Spec(num_heads=1, head_size=64, dtype="fp16"), [ar.load_platform("h100")], Request())
    cases = Cases(seed, deep=False, bases=[True]).taken
    ordered = most_telling_first(cases)
    assert (len(ordered), set(ordered)) == (len(cases), set(cases))
    first = ordered[:16]
    assert {(each.spec.dtype, each.spec.head_size) for each in first[:11]} == {("bfloat16", 128)}
    forms = {"dense", "varlen", "prefill", "decode"}
    assert {each.spec.form for each in first if max(each.kv_lens) > 1024} == forms
    assert {each.spec.form for each in first if "cuda_graph" in each.spec.needs} == forms
    everything = {(each.spec.form, trait) for each in cases for trait in each.traits}
    assert {(each.spec.form, trait) for each in ordered[: len(cases) // 8] for trait in each.traits} == everything


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("/Users/Ada King/env/lib/site-packages/kernels/_C.so: no symbol", "<home>.../kernels/_C.so: no symbol"),
        ("in '/scratch/team/run.py', line 3", "in '.../run.py', line 3"),
        (r"C:\work\team\run.py", ".../run.py"),
        ("ada@gpu-7.lab.example.org, or GPU-7", "<name>@<name>, or <name>"),
        ("GET https://me:word@proxy.example.org/a?b=c failed", "GET <url> failed"),
        (f"hunter22 or hf_{'a' * 30}", "<secret> or <secret>"),
        ("peer 10.1.2.3 of 203.0.113.9:29500", "peer <address> of <address>"),
        ("adapter fa/triton/auto, 3/4 of cuDNN 9.20.0.48", "adapter fa/triton/auto, 3/4 of cuDNN 9.20.0.48"),
    ],
)
def test_what_names_somebody_is_taken_out(text, public, monkeypatch):
    for name, value in {
        "HOME": "/Users/Ada King",
        "USER": "ada",
        "HOSTNAME": "gpu-7",
        "MY_API_KEY": "hunter22",
    }.items():
        monkeypatch.setenv(name, value)
    assert Scrubber().scrubbed({"notes": [text], "name": "ada"}) == {"notes": [public], "name": "ada"}
