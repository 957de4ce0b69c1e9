"""Whether the FlashInfer package can get its kernels on a machine. Two backends are built on it.

It compiles or downloads them on first use, so without these checks a missing compiler would fail a request.
"""

import os
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from attn_registry import Fact, Note, Package, Platform, Rejection

DISTRIBUTION = "flashinfer-python"
DOWNLOAD = "Run: flashinfer download-kernels"
_CHECKED = "0.7.8"


def _install(platform: Platform) -> str:
    extra = "[cu13]" if (platform.cuda or "").startswith("13") else ""
    return f"pip install '{DISTRIBUTION}{extra}>=0.7.6,<0.8' && flashinfer download-kernels"


PACKAGES = (
    Package(DISTRIBUTION, _CHECKED, ">=0.7.6,<0.8", "flashinfer", _install),
    Package("apache-tvm-ffi", "0.1.16", ">=0.1.11,<0.2"),
)


def _toolkit() -> Path:
    nvcc = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(named) if named else Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")


def _cache() -> Path:
    return Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home(), ".cache", "flashinfer")


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _matching(distribution: str) -> bool:
    """FlashInfer ignores a package of kernels from another version, with only a log line."""
    found = _version(distribution)
    return found is not None and (found == _version(DISTRIBUTION) or "FLASHINFER_DISABLE_VERSION_CHECK" in os.environ)


def _cannot_compile() -> str | None:
    # Any text switches it on, even "0".
    if os.environ.get("FLASHINFER_DISABLE_JIT"):
        return "FLASHINFER_DISABLE_JIT is set"
    programs = {
        "nvcc": str(_toolkit() / "bin" / "nvcc"),
        "ninja": "ninja",
        "a C++ compiler": os.environ.get("CXX", "c++"),
    }
    absent = [name for name, program in programs.items() if not shutil.which(program)]
    return f"there is no {' and no '.join(name.removeprefix('a ') for name in absent)}" if absent else None


def _nvcc_version() -> str | None:
    header = _toolkit() / "include" / "cuda.h"
    found = header.is_file() and re.search(r"#define CUDA_VERSION (\d+)", header.read_text(errors="replace"))
    return found[1] if found else None


def _prebuilt() -> str | None:
    if _matching("flashinfer-jit-cache"):
        return "its flashinfer-jit-cache package"
    return "its earlier builds" if was_built("*") else None


def was_built(modules: str) -> bool:
    return any(_cache().glob(f"{_version(DISTRIBUTION)}/*/cached_ops/{modules}/*.so"))


def _cubins() -> str | None:
    named = os.environ.get("FLASHINFER_CUBIN_DIR")
    if not named and _matching("flashinfer-cubin"):
        return "installed"
    if any(Path(named or _cache() / "cubins").rglob("*.cubin")):
        return "some"
    return None if os.environ.get("FLASHINFER_NO_DOWNLOAD") else "download"


def _cache_state() -> str:
    existing = next(folder for folder in (_cache(), *_cache().parents) if folder.exists())
    return "writable" if existing.is_dir() and os.access(existing, os.W_OK) else "not writable"


FACTS = (
    Fact("flashinfer_cannot_compile", _cannot_compile),
    Fact("flashinfer_nvcc", _nvcc_version, "13000"),
    Fact(
        "flashinfer_cublas_headers", lambda: "found" if (_toolkit() / "include/cublasLt.h").exists() else None, "found"
    ),
    Fact("flashinfer_prebuilt", _prebuilt),
    Fact("flashinfer_cubins", _cubins, "installed"),
    Fact("flashinfer_cache", _cache_state, "writable"),
    Fact("flashinfer_arch_list", lambda: os.environ.get("FLASHINFER_CUDA_ARCH_LIST")),
)


def compile_obstacle(platform: Platform) -> str | None:
    """Why it cannot compile for this card."""
    sm, nvcc = platform.sm or 0, platform.facts["flashinfer_nvcc"]
    needed = 12090 if sm in (103, 121) else 12080 if sm >= 100 else 12000
    if nvcc and nvcc.isdigit() and int(nvcc) < needed:
        versions = [f"{number // 1000}.{number % 1000 // 10}" for number in (int(nvcc), needed)]
        return "nvcc is {}, and this card takes {}".format(*versions)
    return platform.facts["flashinfer_cannot_compile"]


def requires(platform: Platform) -> Iterator[Rejection]:
    if platform.facts["flashinfer_cache"] != "writable":
        message = "cannot be imported, because its cache folder is not writable"
        yield Rejection("broken_cache", message, "Point FLASHINFER_WORKSPACE_BASE at a writable folder.")
    if (obstacle := compile_obstacle(platform)) and not platform.facts["flashinfer_prebuilt"]:
        hint = f"Install the CUDA toolkit and ninja, or get prebuilt kernels. {DOWNLOAD}"
        yield Rejection("missing_compiler", f"has no prebuilt kernels, and cannot compile any: {obstacle}", hint)
    targets, sm = platform.facts["flashinfer_arch_list"], platform.sm or 0
    listed = [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", targets or "")]
    if targets and not any(major == sm // 10 and minor <= sm % 10 for major, minor in listed):
        message = f"would build for FLASHINFER_CUDA_ARCH_LIST ({targets}), which lacks {sm // 10}.{sm % 10}"
        yield Rejection("broken_target", message, "Add this card to that variable, or unset it.")


def first_use(platform: Platform) -> Note:
    if obstacle := compile_obstacle(platform):
        message = f"cannot compile ({obstacle}), and {platform.facts['flashinfer_prebuilt']} may lack this kernel"
        return Note("prebuilt_only", f"{message}; verify=True finds out at start-up")
    return Note("compiles", "may compile for minutes at its first call; warmup() does that ahead")


def workspace_mib(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 32 <= value <= 65_536:
        raise ValueError(f"it must be a whole number from 32 to 65536, not {value!r}")
    return value
