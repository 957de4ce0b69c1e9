"""Timing calls on a device."""

import time
from collections.abc import Callable
from functools import cache

import torch

Clock = Callable[[], float]

# More than any card's L2 cache. Between two calls of a real layer, a whole model passes through it.
_FLUSH_BYTES = 256 << 20


def wall_seconds(call: Callable[[], object], repeats: int, device: torch.device, clock: Clock | None) -> float:
    """For each call, with the host's work and the wait for the device."""
    clock, synchronize = clock or time.perf_counter, torch.get_device_module(device).synchronize
    synchronize()
    start = clock()
    for _ in range(repeats):
        call()
    synchronize()
    return (clock() - start) / repeats


def call_seconds(call: Callable[[], object], repeats: int, device: torch.device, clock: Clock | None) -> float:
    """For each call. On CUDA and ROCm it is the time between two events, from a cold cache."""
    if clock is not None or device.type != "cuda":
        return wall_seconds(call, repeats, device, clock)
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in pairs:
        _flush_buffer(device).zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return float(sum(start.elapsed_time(end) for start, end in pairs)) / repeats / 1e3


@cache
def _flush_buffer(device: torch.device) -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
