"""Platforms that stand in for a machine that is not here."""

from .._data.platform import Platform

_GIB = 1 << 30
_TORCH = "2.13.0"


def _nvidia(name: str, device_name: str, sm: int, gib: int) -> Platform:
    return Platform(
        name=name,
        kind="cuda",
        device_name=f"NVIDIA {device_name}",
        sm=sm,
        memory_bytes=gib * _GIB,
        torch=_TORCH,
        cuda="13.0",
        cudnn="9.20.0",
        driver_cuda="13.0",
    )


def _amd(name: str, arch: str, gib: int, shared_kib: int) -> Platform:
    return Platform(
        name=name,
        kind="rocm",
        device_name=f"AMD Instinct {name.upper()}",
        arch=arch,
        memory_bytes=gib * _GIB,
        shared_memory_bytes=shared_kib * 1024,
        torch=_TORCH,
        rocm="7.2",
    )


NAMED_PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform(name="cpu", kind="cpu", device_name="CPU", torch=_TORCH),
        _nvidia("t4", "T4", sm=75, gib=16),
        _nvidia("a100", "A100", sm=80, gib=80),
        _nvidia("a10", "A10", sm=86, gib=24),
        _nvidia("l4", "L4", sm=89, gib=24),
        _nvidia("l40s", "L40S", sm=89, gib=48),
        _nvidia("rtx4090", "GeForce RTX 4090", sm=89, gib=24),
        _nvidia("h100", "H100", sm=90, gib=80),
        _nvidia("h200", "H200", sm=90, gib=141),
        _nvidia("b200", "B200", sm=100, gib=180),
        _nvidia("b300", "B300", sm=103, gib=270),
        _nvidia("rtx5090", "GeForce RTX 5090", sm=120, gib=32),
        _nvidia("gb10", "GB10", sm=121, gib=128),
        _amd("mi300x", "gfx942", gib=192, shared_kib=64),
        _amd("mi355x", "gfx950", gib=288, shared_kib=160),
        Platform(name="mps", kind="mps", device_name="Apple silicon", torch=_TORCH),
    )
}
