"""Missing, broken or unsupported: read from made-up installs, for an H100 that is not here."""

import json
import os
import sys
from importlib.metadata import packages_distributions

import pytest

from sandbox import run

PROGRAM = """
import json, sys
import attn_registry as ar
here = ar.load_platform(sys.argv[1]).replace(source="detected")
parts = [part for each in ar.list_backends(here) for part in (each, *each.variants)]
print(json.dumps({part.name: [part.status, " ".join(map(str, part.reasons))] for part in parts}))
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"PYTHONPATH": folder, "PATH": folder / "cuda/bin", "FLASHINFER_WORKSPACE_BASE": folder}
        self.variables |= {"CUDA_HOME": folder / "cuda"}
        # Kernel modules import torch, which is slow and beside the point.
        self.write("sitecustomize.py", SKIP_KERNELS)

    def write(self, name, text=""):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def install(self, distribution, version, module=None, code=""):
        stem = f"{distribution.replace('-', '_')}-{version}.dist-info"
        self.write(f"{stem}/METADATA", f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        if module:
            self.write(module, code)

    def with_flashinfer(self, *files):
        self.install("flashinfer-python", "0.7.8", "flashinfer/__init__.py")
        self.install("apache-tvm-ffi", "0.1.16")
        for name in files:
            self.write(f"cuda/{name}")

    def statuses(self, card="h100", **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FLASH", "CXX", "CC"))}
        environment = inherited | {name: str(value) for name, value in (self.variables | variables).items()}
        return json.loads(run(sys.executable, "-c", PROGRAM, card, env=environment))


SKIP_KERNELS = """
import importlib
real = importlib.import_module
def light(name, package=None):
    heavy = name == "torch" or (name.startswith("attn_backends") and name.count(".") > 1)
    return None if heavy else real(name, package)
importlib.import_module = light
"""
TOOLS = ("bin/nvcc", "bin/ninja", "bin/c++")


@pytest.fixture
def machine(tmp_path):
    if {"flash_attn", "flashinfer", "vllm", "sgl_fa3"} & set(packages_distributions()):
        pytest.skip("a real vendor package is installed")
    return Machine(tmp_path)


def test_missing_packages_come_with_their_install_commands(machine):
    found = machine.statuses()
    assert {found[name][0] for name in ("fa2", "fa3", "fa4", "flashinfer", "trtllm_mha")} == {"missing"}
    assert [found[name][0] for name in ("fa", "fa2_torch", "fa3_vllm")] == ["available", "available", "missing"]
    assert "--no-build-isolation flash-attn" in found["fa2"][1]
    assert "flash-attn-4[cu13]" in found["fa4"][1]
    assert "flashinfer download-kernels" in found["flashinfer"][1]
    assert found["trtllm_gen"][0] == "unsupported"
    assert "needs a C compiler" in found["triton"][1]
    assert "GPU_ARCHS=gfx942" in machine.statuses("mi300x")["fa2"][1]


def test_each_generation_is_detected_on_its_own(machine):
    machine.install("flash-attn-4", "4.0.0b43", "flash_attn/cute/__init__.py")
    found = machine.statuses()
    assert [found[name][0] for name in ("fa", "fa2", "fa3", "fa4")] == ["available", "missing", "missing", "available"]

    machine.install(
        "flash-attn", "2.8.3", "flash_attn/flash_attn_interface.py", "raise ImportError('undefined symbol')"
    )
    machine.install("fa3-fwd", "0.0.3", "fa3_fwd_interface.py")
    machine.write("flash_attn/cute/__init__.py", "raise AttributeError('overwritten')")
    found = machine.statuses()
    assert [found[name][0] for name in ("fa2", "fa3", "fa4")] == ["broken", "available", "broken"]
    assert "undefined symbol" in found["fa2"][1]


def test_the_engines_builds_are_found(machine):
    machine.install("sgl-fa3", "0.1.0.post1", "sgl_fa3/__init__.py")
    machine.install("vllm", "0.35.0", "vllm/__init__.py")
    machine.write("vllm/vllm_flash_attn/__init__.py")
    machine.write("vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so")
    found = machine.statuses()
    assert [found[name][0] for name in ("fa3_sglang", "fa3_vllm", "fa2_vllm")] == ["available", "available", "missing"]
    assert "is not in this build of vLLM" in found["fa2_vllm"][1]


def test_flashinfer_needs_a_compiler_or_prebuilt_kernels(machine):
    machine.with_flashinfer("bin/c++")
    status, reason = machine.statuses()["flashinfer"]
    assert (status, "there is no nvcc and no ninja" in reason) == ("missing", True)

    machine.with_flashinfer(*TOOLS)
    found = machine.statuses()
    assert [found[name][0] for name in ("flashinfer", "xqa", "fmha_v2")] == ["available", "available", "missing"]
    assert "cublasLt.h" in found["fmha_v2"][1]
    assert "FLASHINFER_DISABLE_JIT" in machine.statuses(FLASHINFER_DISABLE_JIT=0)["flashinfer"][1]

    machine.write("cuda/include/cuda.h", "#define CUDA_VERSION 12060\n")
    assert "nvcc is 12.6, and this card takes 12.8" in machine.statuses("rtx5090")["flashinfer"][1]
    machine.install("flashinfer-jit-cache", "0.7.7+cu130")
    assert machine.statuses("rtx5090")["flashinfer"][0] == "missing"


def test_prebuilt_kernels_of_the_same_version_do_but_not_for_fmha_v2(machine):
    machine.with_flashinfer()
    machine.install("flashinfer-jit-cache", "0.7.8+cu130")
    found = machine.statuses()
    assert [found[name][0] for name in ("flashinfer", "xqa", "fmha_v2")] == ["available", "available", "missing"]
    assert "never prebuilt" in found["fmha_v2"][1]
    machine.write(".cache/flashinfer/0.7.8/90a/cached_ops/trtllm_fmha_v2_q_paged_kv_nhd_bf16_bf16/module.so")
    assert machine.statuses()["fmha_v2"][0] == "available"


def test_trtllm_gen_needs_its_download(machine):
    machine.with_flashinfer(*TOOLS)
    assert machine.statuses("b200")["trtllm_gen"][0] == "available"
    status, reason = machine.statuses("b200", FLASHINFER_NO_DOWNLOAD=1)["trtllm_gen"]
    assert (status, "flashinfer download-kernels" in reason) == ("missing", True)
    machine.install("flashinfer-cubin", "0.7.8")
    assert machine.statuses("b200", FLASHINFER_NO_DOWNLOAD=1)["trtllm_gen"][0] == "available"


def test_a_wrong_target_or_cache_folder_is_broken(machine):
    machine.with_flashinfer(*TOOLS)
    assert machine.statuses(FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a")["flashinfer"][0] == "available"
    assert machine.statuses(FLASHINFER_CUDA_ARCH_LIST="8.0")["flashinfer"][0] == "broken"
    machine.write("a_file")
    assert "not writable" in machine.statuses(FLASHINFER_WORKSPACE_BASE=machine.folder / "a_file")["flashinfer"][1]
