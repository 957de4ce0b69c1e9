"""This machine's devices, each as a platform of its own."""

import ctypes
import os
import platform as host
import sys
from functools import lru_cache

from .._data.platform import Platform
from . import amd, nvidia
from .gpus import Gpu
from .processor import processor_name, usable_cores
from .software import TorchBuild, torch_build

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def detect_platforms() -> tuple[Platform, ...]:
    """Describe this machine's devices, without starting CUDA.

    Returns:
        The visible accelerators as torch numbers them, and last the CPU.
    """
    torch = sys.modules.get("torch")
    started = hasattr(torch, "cuda") and sys.modules["torch"].cuda.is_initialized()
    # Workers often set their visible devices after import, so the answer is kept per setting.
    return _detect(started, tuple(os.environ.get(name) for name in _VISIBILITY))


@lru_cache(maxsize=8)
def _detect(started: bool, _visibility: tuple[str | None, ...]) -> tuple[Platform, ...]:
    build = torch_build()
    gpus, driver, remarks = nvidia.Survey(amd.survey()) if build.rocm else nvidia.survey()
    if started:
        gpus = _from_torch(build)
    if gpus and not (build.cuda or build.rocm):
        remarks += (f"{gpus[0].name} is present, but torch has no CUDA support. Install a CUDA build of it.",)
        gpus = []
    if gpus and build.cuda and driver and _major(driver) < _major(build.cuda):
        driver = max(driver, _loaded_driver() or driver, key=_major)
    if gpus and build.cuda and driver and _major(driver) < _major(build.cuda):
        remarks += (
            f"torch is built for CUDA {build.cuda}, but the driver stops at {driver}, so torch cannot use "
            f"{gpus[0].name}. Update the driver, or install a torch build for CUDA {_major(driver)}.",
        )
        gpus = []
    if not (gpus or build.rocm) and (unused := amd.survey()):
        remarks += (f"{unused[0].name} is present, but torch has no ROCm support. Install a ROCm build of it.",)

    chip, cores = processor_name(), usable_cores()
    cpu = Platform(
        name="cpu",
        kind="cpu",
        source="detected",
        device_name=f"{chip}, {cores} core{'s' * (cores > 1)}",
        torch=build.torch,
        remarks=remarks,
    )
    if sys.platform == "darwin" and host.machine() == "arm64":
        return cpu.replace(name="mps", kind="mps", device_name=chip), cpu
    accelerators = (
        cpu.replace(
            name=f"cuda:{index}",
            kind="rocm" if build.rocm else "cuda",
            index=index,
            device_name=gpu.name,
            sm=gpu.sm,
            arch=gpu.arch,
            memory_bytes=gpu.memory_bytes,
            shared_memory_bytes=gpu.shared_memory_bytes,
            driver_cuda=driver,
            **build._asdict(),
        )
        for index, gpu in enumerate(gpus)
    )
    return (*accelerators, cpu)


def _loaded_driver() -> str | None:
    """The CUDA version of the library that torch would load. A forward-compatibility one is newer than NVML says."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else f"{version.value // 1000}.{version.value % 1000 // 10}"


def _from_torch(build: TorchBuild) -> list[Gpu]:
    """Once CUDA runs, its numbering is fixed, whatever the environment says now."""
    cuda = sys.modules["torch"].cuda
    return [
        Gpu(
            name=device.name,
            sm=None if build.rocm else 10 * device.major + device.minor,
            arch=device.gcnArchName.partition(":")[0] if build.rocm else None,
            memory_bytes=device.total_memory,
            shared_memory_bytes=getattr(device, "shared_memory_per_block_optin", None)
            or getattr(device, "shared_memory_per_block", None),
        )
        for device in map(cuda.get_device_properties, range(cuda.device_count()))
    ]


def _major(version: str) -> int:
    return int(version.partition(".")[0])
