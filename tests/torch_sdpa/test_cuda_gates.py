"""Every fused CUDA call that torch_sdpa makes is one that torch's real gates accept for that card.

It needs a CUDA build of torch but no GPU: `make test-cuda-build`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(not torch.version.cuda or sys.platform != "linux", reason="needs a CUDA build of torch")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    library = tmp_path_factory.mktemp("runtime") / "fake_cudart.so"
    # The headers come with torch's own dependencies: the runtime's from NVIDIA, and crt/ with Triton.
    site = Path(torch.__file__).parents[1]
    folders = [*site.glob("nvidia/*/include"), site / "triton/backends/nvidia/include"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", *(f"-I{each}" for each in folders), "-o", library, HERE / "fake_cudart.c"],
        check=True,
    )
    return library


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
def test_torch_accepts_every_fused_call(runtime, sm):
    environment = os.environ | {"LD_PRELOAD": str(runtime), "FAKE_SM": str(sm)}
    child = subprocess.run(
        [sys.executable, HERE / "cuda_gates_child.py"], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr[-3000:]
    seen = json.loads(child.stdout)
    assert seen["efficient_attention"] > 50
    assert ("flash_attention" in seen) is (sm >= 80)
