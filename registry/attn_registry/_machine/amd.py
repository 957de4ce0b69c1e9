"""AMD GPUs in torch's order, read from the files that the ROCm runtime itself reads."""

import os
from pathlib import Path

from .gpus import Gpu, visible


def survey(root: Path = Path("/")) -> list[Gpu]:
    nodes = sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*"), key=lambda node: int(node.name))
    gpus = [gpu for node in nodes if (gpu := _describe(node, root))]
    # The runtime filters first, and HIP then numbers what is left.
    gpus = visible(gpus, os.environ.get("ROCR_VISIBLE_DEVICES"))
    return visible(gpus, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def _describe(node: Path, root: Path) -> Gpu | None:
    values = _properties(node)
    target = values.get("gfx_target_version")
    render = f"renderD{values.get('drm_render_minor')}"
    # CPUs are nodes too, and a container sees the nodes of GPUs that it was not given.
    if not target or not os.access(root / "dev/dri" / render, os.R_OK):
        return None
    arch = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
    return Gpu(
        name=_read(root / "sys/class/drm" / render / "device/product_name").strip() or f"AMD {arch}",
        uuid=f"GPU-{values.get('unique_id', 0):016x}",
        arch=arch,
        memory_bytes=_properties(node / "mem_banks/0").get("size_in_bytes"),
        shared_memory_bytes=values.get("lds_size_in_kb", 64) * 1024,
    )


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
