"""The triton backend's numbers: in Triton's interpreter, and on a GPU where there is one."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from sandbox import ROOT, run

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ON = [
    pytest.param("cpu", id="interpreter"),
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU here")]
    ),
]

pytest.importorskip("triton", reason="Triton has no build for this system")


def environment(device):
    """Triton reads its switch as each kernel is defined, so the numbers run in a process of their own."""
    interpreter = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
    folders = [ROOT / "tests/running", *([HERE / "quick"] if interpreter else [])]
    return os.environ | interpreter | {"KERNEL_DEVICE": device, "PYTHONPATH": os.pathsep.join(map(str, folders))}


@pytest.mark.parametrize("device", ON)
def test_it_passes_the_conformance_kit(device):
    command = [sys.executable, "-m", "attn_registry", "verify", "--backend", "triton", "--platform", device, "--json"]
    (report,) = json.loads(run(*command, env=environment(device)))["backends"]
    assert report["passed"] > 800
    assert report["notes"] == (["its limits decline every case with bfloat16"] if device == "cpu" else [])


@pytest.mark.parametrize("device", ON)
def test_the_cases_beyond_the_kit(device):
    run(sys.executable, "-m", "pytest", "-q", "-x", HERE / "beyond_the_kit.py", env=environment(device))


@pytest.mark.parametrize("device", ON)
def test_the_gpu_benchmark_runs(device):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", "--rounds", "1", "--device", device]
    lines = [line.split() for line in run(*command, env=environment(device)).splitlines()]
    assert [words[2] for words in lines if words[:1] == ["triton"]] == ["TFLOP/s", "TFLOP/s", "GB/s"]
