"""NVIDIA GPUs in torch's order, found without starting CUDA in this process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .gpus import Gpu, visible


class Survey(NamedTuple):
    gpus: list[Gpu]
    driver_cuda: str | None = None
    remarks: tuple[str, ...] = ()


def survey() -> Survey:
    try:
        import pynvml
    except ImportError:
        # As in a checkout that was never installed. macOS has neither the package nor the cards.
        return Survey([] if sys.platform == "darwin" else _ask_the_driver() or [])
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Survey([])
        return _without_nvml(error)
    try:
        return _with_nvml(pynvml)
    except pynvml.NVMLError as error:
        return _without_nvml(error)
    finally:
        pynvml.nvmlShutdown()


def _with_nvml(nvml: Any) -> Survey:
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    gpus = [_describe(nvml, handle) for handle in handles]
    version = nvml.nvmlSystemGetCudaDriverVersion()
    driver = f"{version // 1000}.{version % 1000 // 10}"
    in_bus_order = visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))

    # NVML counts whole cards along the bus. CUDA counts MIG slices, and by default puts the fastest card first.
    reordered = len({gpu.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    sliced = any(_if_supported(nvml, nvml.nvmlDeviceGetMigMode, handle, [0])[0] for handle in handles)
    if not reordered and not sliced:
        return Survey(in_bus_order, driver)
    exact = _ask_the_driver()
    if exact is None:
        remark = "The CUDA driver did not say how it numbers the GPUs. Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        return Survey(in_bus_order, driver, (remark,))
    return Survey(exact, driver)


def _without_nvml(error: Exception) -> Survey:
    gpus = _ask_the_driver()
    return Survey(gpus) if gpus else Survey([], None, (f"The NVIDIA driver does not answer: {error}.",))


def _describe(nvml: Any, handle: Any) -> Gpu:
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    # Chips that share the host's memory report none of their own.
    memory = _if_supported(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, None)
    return Gpu(
        name=nvml.nvmlDeviceGetName(handle),
        uuid=nvml.nvmlDeviceGetUUID(handle),
        sm=10 * major + minor,
        memory_bytes=None if memory is None else memory.total,
    )


def _if_supported(nvml: Any, query: Any, handle: Any, otherwise: Any) -> Any:
    try:
        return query(handle)
    except nvml.NVMLError:
        return otherwise


def _ask_the_driver() -> list[Gpu] | None:
    script = Path(__file__).with_name("cuda_child.py")
    try:
        child = subprocess.run([sys.executable, "-I", script], capture_output=True, timeout=60, check=True)
        return [Gpu(**gpu) for gpu in json.loads(child.stdout)]
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
