"""Every fused CUDA call that we make into torch is one that its real gates accept for that card.

It needs a CUDA build of torch but no GPU: `make test-cuda-build`.
"""

import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sandbox import run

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


def ask(program, runtime, sm):
    return json.loads(
        run(sys.executable, HERE / program, env=os.environ | {"LD_PRELOAD": str(runtime), "FAKE_SM": str(sm)})
    )


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
def test_torch_accepts_every_fused_call(runtime, sm):
    seen = ask("torch_sdpa_child.py", runtime, sm)
    assert seen["efficient_attention"] > 50
    assert ("flash_attention" in seen) is (sm >= 80)


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
def test_torch_accepts_what_cudnn_declares_and_refuses_the_rest(runtime, sm):
    seen = ask("cudnn_child.py", runtime, sm)
    assert seen.keys() == ({"refused"} if sm == 75 else {"accepted", "refused"})


@pytest.mark.parametrize("sm", [75, 80, 89, 120])
def test_torch_accepts_what_its_flash_attention_declares_and_refuses_the_rest(runtime, sm):
    seen = ask("flash_child.py", runtime, sm)
    assert seen.keys() == ({"refused"} if sm == 75 else {"accepted", "refused"})


@pytest.mark.parametrize("option", ["alibi", "softcap"])
def test_torch_still_compiles_these_out_of_its_flash_attention(option):
    library = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
        assert code.find(f"This flash attention build does not support {option}".encode()) >= 0
