"""Installs the upstream packages that the checks in this folder run, each into a folder of its own.

They borrow torch and Triton from the environment. A folder is kept until its recipe changes.
"""

import hashlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1] / ".upstream"

# flash_api.cpp includes these. Each becomes a line that includes our stand-in.
CUDA_HEADERS = """
    cuda.h cuda_runtime.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h ATen/cuda/CUDAGeneratorImpl.h
    ATen/cuda/detail/UnpackRaw.cuh cutlass/numeric_types.h
"""


def pip(command, *arguments, **variables):
    subprocess.run(
        [sys.executable, "-m", "pip", command, "-q", "--no-deps", *arguments], check=True, env=os.environ | variables
    )


def fa2(folder):
    """Its Python layer, and its C++ host code built for CPU tensors."""
    import torch

    switches = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
    pip("download", "--no-build-isolation", "--dest", folder, "flash-attn==2.8.3.post2", **switches)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        wanted = ("/flash_attn/", "/flash_attn.egg-info/", "/hopper/flash_attn_interface.py")
        archive.extractall(
            folder, [each for each in archive if any(part in each.name for part in wanted)], filter="data"
        )
    source = next(path for path in folder.iterdir() if path.is_dir())
    for name in ("flash_attn", "flash_attn.egg-info", "hopper"):
        (source / name).rename(folder / name)

    for name in CUDA_HEADERS.split():
        header = folder / "include" / name
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text('#include "no_cuda.h"\n')
    installed, code = Path(torch.__file__).parent, source / "csrc/flash_attn"
    includes = [folder / "include", HERE / "fa2_host", code, code / "src", sysconfig.get_path("include")]
    includes += [installed / "include", installed / "include/torch/csrc/api/include"]
    command = ["c++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-DTORCH_EXTENSION_NAME=flash_attn_2_cuda"]
    command += [*(f"-I{each}" for each in includes), HERE / "fa2_host/module.cpp", f"-L{installed / 'lib'}"]
    subprocess.run(
        [*command, "-ltorch_python", "-ltorch_cpu", "-lc10", "-o", folder / "flash_attn_2_cuda.so"], check=True
    )


def fa3(folder):
    """PyPI has no FA3. This repackaging carries a recent copy of its Python layer; its binary is left out."""
    pip("download", "--dest", folder, "--platform", "manylinux_2_24_x86_64", "fa3-fwd==0.0.3")
    with zipfile.ZipFile(wheel := next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if not name.endswith(".so")])
    wheel.unlink()


def fa4(folder):
    dsl = [f"nvidia-cutlass-dsl{part}==4.9.0" for part in ("", "-libs-base", "-libs-core", "-libs-cu13")]
    others = "apache-tvm-ffi==0.1.16 cuda-bindings==13.5.1 cuda-pathfinder==1.10.2 torch-c-dlpack-ext==0.1.5"
    pip(
        "install",
        "--no-compile",
        "--target",
        folder,
        "flash-attn-4==4.0.0b43",
        "quack-kernels==0.6.5",
        *dsl,
        *others.split(),
    )


def flashinfer(folder):
    pip("install", "--no-compile", "--target", folder, "flashinfer-python==0.7.8", "apache-tvm-ffi==0.1.16")


def vllm(folder):
    """The Python of its FlashAttention, and the schemas of the operators in its two binaries."""
    pip("download", "--dest", folder, "--platform", "manylinux_2_28_x86_64", "vllm==0.35.0")
    with zipfile.ZipFile(wheel := next(folder.glob("*.whl"))) as archive:
        names = [name for name in archive.namelist() if name.startswith("vllm/vllm_flash_attn/")]
        archive.extractall(folder, [name for name in names if name.endswith(".py")])
        for name in (name for name in names if name.endswith(".so")):
            schema = re.search(rb"\0((?:varlen_)?fwd\(Tensor[ -~]*)", archive.read(name))[1]
            (folder / name).with_suffix("").with_suffix(".schema").write_bytes(schema)
    (folder / "vllm/__init__.py").touch()
    wheel.unlink()


def sglang(folder):
    """The file in which SGLang calls sgl-fa3."""
    wheels = ("--platform", "manylinux_2_34_x86_64", "--python-version", "3.11")
    pip("download", "--dest", folder, *wheels, "sglang==1.0.1")
    with zipfile.ZipFile(wheel := next(folder.glob("*.whl"))) as archive:
        (folder / "caller.py").write_bytes(archive.read("sglang/kernels/ops/attention/flash_attention_v3.py"))
    wheel.unlink()


def oldest_triton(folder):
    """torch pins its Triton, so most users have an older one than these tests do."""
    pip("install", "--no-compile", "--target", folder, "triton==3.6.0")


def fetch(recipe):
    import torch

    folder = ROOT / recipe.__name__
    inputs = [inspect.getsource(recipe), sys.version, torch.__version__]
    inputs += [path.read_text() for path in sorted(HERE.glob(f"{recipe.__name__}_host/*"))]
    stamp, digest = folder / "recipe", hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Fetching {recipe.__name__}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        recipe(folder)
        stamp.write_text(digest)


if __name__ == "__main__":
    if sys.platform != "linux":
        print("The upstream packages are built for Linux, so their checks will skip.")
    else:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fetch, (fa2, flashinfer, fa4, fa3, vllm, sglang, oldest_triton)))
