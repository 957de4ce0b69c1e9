"""Time and memory of one causal attention over several single-threaded CPU ranks, beside one rank alone."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from timing import machine, peak_bytes
from torch import Tensor

import attn_registry as ar
from attn_registry import parallel

SCHEMES: dict[str, Callable[..., Tensor]] = {
    "Ulysses": parallel.ulysses_attention,
    "ring, zigzag": partial(parallel.ring_attention, layout="zigzag"),
    "ring, contiguous": parallel.ring_attention,
}


def inputs(length: int, grad: bool = False) -> list[Tensor]:
    return [torch.randn(1, length, 8, 64, requires_grad=grad) for _ in range(3)]


def speed(length: int, rounds: int) -> None:
    """The other ranks wait while the first runs the baseline, so that both are measured in one run."""
    whole, own = inputs(length), inputs(length // dist.get_world_size())
    rivals = {"one rank": lambda: dist.get_rank() or ar.attention(*whole, causal=True)}
    rivals |= {name: partial(scheme, *own, causal=True) for name, scheme in SCHEMES.items()}
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds + 1):
        for name in list(rivals)[:: 1 if turn % 2 else -1]:
            dist.barrier()
            start = time.perf_counter()
            rivals[name]()
            dist.barrier()
            samples[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(own[1:]) for name, own in samples.items()}
    if dist.get_rank() == 0:
        print(f"| Two ranks | Speed against one rank ({medians['one rank'] * 1e3:.0f} ms) |\n|---|---|")
        print(*(f"| {name} | {medians['one rank'] / medians[name]:.2f}x |" for name in SCHEMES), sep="\n", end="\n\n")


def peak_megabytes(attend: Callable[..., Tensor], length: int, grad: bool) -> float:
    """The most that torch's allocator holds on any rank, inputs included."""

    def work() -> None:
        out = attend(*inputs(length, grad), causal=True)
        if grad:
            out.backward(torch.ones_like(out))

    peak = torch.tensor(peak_bytes(work, "cpu"))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak) / 1e6


def memory(length: int) -> None:
    size = dist.get_world_size()
    for name, attend in ({"none": ar.attention} if size == 1 else dict(list(SCHEMES.items())[:2])).items():
        peaks = [peak_megabytes(attend, length // size, grad) for grad in (False, True)]
        if dist.get_rank() == 0:
            print(f"| {size} | {name} | {peaks[0]:.0f} MB | {peaks[1]:.0f} MB |", flush=True)


def on_rank(rank: int, size: int, store: str, work: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    work()
    dist.destroy_process_group()


def launch(size: int, work: Callable[[], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (size, f"{folder}/store", work), nprocs=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    print(f"{machine('cpu')}; {arguments.length:,} causal tokens, 8 heads of 64, fp32\n", flush=True)
    launch(2, partial(speed, arguments.length, arguments.rounds))
    print("| Ranks | Scheme | Peak for each rank | With the backward pass |\n|---|---|---|---|", flush=True)
    for size in (1, 2, 4):
        launch(size, partial(memory, arguments.length))


if __name__ == "__main__":
    main()
