"""Timing for noisy machines, where rivals take turns and each gets its median; and peak memory."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def medians(
    rivals: Sequence[Callable[[], object]], rounds: int, device: str, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Seconds for each rival. The order is shuffled each round, so that none always follows the same other."""
    samples: list[list[float]] = [[] for _ in rivals]
    for turn in range(rounds + 1):
        for rival, own in random.Random(turn).sample(list(zip(rivals, samples, strict=True)), len(rivals)):
            start = clock()
            rival()
            torch.get_device_module(device).synchronize()
            own.append(clock() - start)
    return [statistics.median(own[1:]) for own in samples]


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that torch's allocator holds beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate((each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())), initial=0))


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    name = names[0].partition(":")[2].strip() if names else platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{device}: {name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"
