"""What the registry itself costs: a call on tiny inputs, a whole command, and many backends or specs."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from timing import default_device, machine, medians
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import attn_registry as ar

CALLS = 200


@torch.no_grad()
def calls(device: str, rounds: int) -> None:
    q, k, v = torch.randn(3, 1, 8, 4, 32, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)
    heads_first = [each.transpose(1, 2) for each in (q, k, v)]
    layer = ar.Attention(ar.Spec(num_heads=4, head_size=32, dtype=q.dtype), "torch_sdpa", device).eval()
    rivals: dict[str, Callable[[], object]] = {
        "Diffusers' `dispatch_attention_fn`": lambda: dispatch_attention_fn(q, k, v),
        "raw SDPA": lambda: scaled_dot_product_attention(*heads_first),
        "Transformers' `sdpa_attention_forward`": lambda: sdpa_attention_forward(
            layer, *heads_first, None, is_causal=False
        ),
        "a bound `Attention`": lambda: layer(q, k, v),
        "`ar.attention`": lambda: ar.attention(q, k, v, backend="torch_sdpa"),
    }

    def repeat(rival: Callable[[], object]) -> None:
        for _ in range(CALLS):
            rival()

    seconds = medians([partial(repeat, each) for each in rivals.values()], 10 * rounds, device)
    print("\n| A call | Time | Against Diffusers' |\n|---|---|---|")
    for name, own in zip(rivals, seconds, strict=True):
        print(f"| {name} | {own / CALLS * 1e6:.1f} us | {own / seconds[0]:.2f}x |")


def commands(rounds: int) -> None:
    lines = {
        "`import torch`": ["-c", "import torch"],
        **{
            f"`{name} --platform h100`": ["-m", "attn_registry", name, "--platform", "h100"]
            for name in ("list", "explain", "check")
        },
    }
    # pip gave torch its bytecode. An editable install gets its own in the warm-up round, unless this forbids it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, env=environment, check=True, capture_output=True)
    rivals = [partial(run, [sys.executable, *each]) for each in lines.values()]
    seconds = medians(rivals, rounds, "cpu")
    print("\n| A whole process | Time | Share of `import torch` |\n|---|---|---|")
    for name, own in zip(lines, seconds, strict=True):
        print(f"| {name} | {own * 1e3:.0f} ms | 1/{seconds[0] / own:.1f} |")


def with_backends(count: int) -> None:
    registry, capability = ar.Registry(installed=False), ar.Capability(forms="dense", dtypes="float16")
    for at in range(count):
        registry.register(
            ar.Backend(name=f"b{at}", hardware="cuda", capabilities=[capability], rank=at, build="no:where")
        )
    for size in range(1, 11):
        ar.select(ar.Spec(num_heads=1, head_size=size, dtype="float16"), platform="h100", registry=registry)
    ar.list_backends("h100", registry=registry)


def with_specs(count: int) -> None:
    registry = ar.Registry()
    for at in range(count):
        ar.select(ar.Spec(num_heads=1 + at, head_size=128, dtype="float16"), platform="h100", registry=registry)


def growth() -> None:
    print("\n| Ten times as many | Time before | Time after | Growth |\n|---|---|---|---|")
    for name, work, count in (
        ("backends: register, 10 selections and a listing", with_backends, 20),
        ("specs", with_specs, 1000),
    ):
        few, many = medians([partial(work, count), partial(work, 10 * count)], 3, "cpu")
        print(
            f"| {count:,} to {10 * count:,} {name} | {few * 1e3:,.0f} ms | {many * 1e3:,.0f} ms | {many / few:.1f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print(machine(options.device))
    calls(options.device, options.rounds)
    commands(options.rounds)
    growth()


if __name__ == "__main__":
    main()
