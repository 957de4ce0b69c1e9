"""What the registry itself costs: a call on tiny inputs, a plan, chunks, a command, and many backends or specs."""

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
from attn_registry.toolkit import Call, Kernel, Result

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


class Idle(Kernel):
    """Plans nothing of its own, like the kernels of fa and triton, so that the host's share is all that is timed."""

    def run(self, call: Call) -> Result:
        raise NotImplementedError("it is only planned for")


def plans(device: str, rounds: int) -> None:
    registry, claims = (
        ar.Registry(),
        ar.Capability(forms="prefill", dtypes="float32", features=["causal", "cuda_graph"]),
    )
    kinds = ["cpu", "cuda", "rocm", "mps"]
    registry.register(ar.Backend(name="idle", contract=3, hardware=kinds, capabilities=[claims], build=Idle))
    spec = ar.Spec(form="prefill", num_heads=8, head_size=64, dtype="float32", page_size=1)
    layer = ar.Attention(spec, "idle", device, registry=registry)

    def row(lengths: list[int]) -> list[float]:
        lists = {"kv_lens": lengths, "cu_seqlens_q": list(range(257))}
        tensors = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in lists.items()}
        table = torch.arange(max(lengths), dtype=torch.int32, device=device).repeat(256, 1)
        bounds = {"max_q_len": 1, "max_kv_len": max(lengths)}
        graph = layer.graph_plan(256, max(lengths), 256)
        rivals = [
            partial(layer.plan, **lists, page_table=[list(range(length)) for length in lengths]),
            partial(layer.plan, **tensors, page_table=table),
            partial(layer.plan, **tensors, page_table=table, **bounds),
            partial(layer.plan, **lists, page_table=table, **bounds),
            partial(graph.update, **tensors, page_table=graph.indices.page_table, **bounds),
            partial(graph.update, **tensors, page_table=table, **bounds),
        ]
        # One at a time: a large copy just before would leave the others a cold cache.
        return [medians([each], 3 * rounds, device)[0] for each in rivals]

    print("\n| 256 requests | Host plan, lists | Tensors | Device plan | Host lengths | Device update | With a copy |")
    print("|---" * 7 + "|")
    steps = {
        "of 16 tokens": [16] * 256,
        "of 4,000": [4000] * 256,
        "one of 130,000, the rest of 20": [130_000] + [20] * 255,
    }
    for name, lengths in steps.items():
        print(f"| {name} | {' | '.join(f'{each * 1e3:.2f} ms' for each in row(lengths))} |")


def chunks(device: str, rounds: int) -> None:
    print("\n| 16,384 causal tokens in chunks of 512 | Time | Against 32 sequences of 512 |\n|---|---|---|")
    dtype = torch.float32 if device == "cpu" else torch.float16
    for name, grad in (("forward", False), ("forward and backward", True)):
        whole = [torch.randn(1, 16_384, 8, 64, device=device, dtype=dtype, requires_grad=grad) for _ in range(3)]
        batch = [each.detach().view(32, 512, 8, 64).requires_grad_(grad) for each in whole]

        def attend(inputs: list[torch.Tensor], chunk: int | None) -> torch.Tensor:
            out = ar.attention(*inputs, causal=True, chunk=chunk, backend="torch_sdpa")
            return torch.autograd.grad(out, inputs, out)[0] if out.requires_grad else out

        torch.testing.assert_close(attend(whole, 512).flatten(), attend(batch, None).flatten())
        ours, theirs = medians([partial(attend, whole, 512), partial(attend, batch, None)], rounds, device)
        print(f"| {name} | {ours * 1e3:.0f} ms | {ours / theirs:.2f}x |")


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
    plans(options.device, options.rounds)
    chunks(options.device, options.rounds)
    commands(options.rounds)
    growth()


if __name__ == "__main__":
    main()
