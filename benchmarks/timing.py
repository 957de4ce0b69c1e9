"""Timing for noisy machines: rivals take turns, and each gets its median."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def medians(rivals: Sequence[Callable[[], object]], rounds: int, device: str) -> list[float]:
    """Seconds for each rival. The order flips each round, so that none always finds a warm cache."""
    samples: list[list[float]] = [[] for _ in rivals]
    for turn in range(rounds + 1):
        for rival, own in list(zip(rivals, samples, strict=True))[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            rival()
            torch.get_device_module(device).synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in samples]


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    name = names[0].partition(":")[2].strip() if names else platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{device}: {name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"
