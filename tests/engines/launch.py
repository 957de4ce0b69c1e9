"""The environments in which the two engines run on a CPU, with everything on loopback."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent

COMMON = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
# The environment is installed without bytecode, and compiling an engine again would double each start.
COMMON |= {"PYTHONDONTWRITEBYTECODE": ""}
VARIABLES = {
    "vllm": {
        # Its bookkeeping and sampling are Triton kernels.
        "TRITON_INTERPRET": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    },
    "sglang": {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"},
}


def environment(engine):
    paths = [HERE / "stand_ins" / f"for_{engine}", Path(sys.prefix) / "backends"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | COMMON | VARIABLES[engine] | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def smollm2():
    """The model's folder. It is downloaded on first use (269 MB)."""
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"])
