"""Latent caches, selected keys, trees and spans, each beside a yardstick. Results are checked before they are timed."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import default_device, machine, medians
from torch import Tensor

import attn_registry as ar
from attn_registry import reference

PAGE_SIZE = 16
GROUPED = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}
LATENT = {"num_heads": 128, "num_kv_heads": 1, "head_size": 576, "head_size_v": 512, "latent": True, "scale": 192**-0.5}
#: Four guesses at the next token, of which the likelier have more and deeper branches.
TREE = [-1, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 5, 5, 6, 8, 11]


class Step(NamedTuple):
    """Requests of equal lengths, whose pages are shuffled."""

    fields: dict[str, Any]
    q: Tensor
    k: Tensor
    v: Tensor
    plan: dict[str, Any]
    key_indices: Tensor | None = None

    def on(self, backend: str) -> Callable[[], Tensor]:
        spec = ar.Spec(**self.fields, dtype=self.q.dtype, page_size=PAGE_SIZE)
        layer = ar.Attention(spec, backend, self.q.device)
        return partial(layer, self.q, self.k, self.v, layer.plan(**self.plan), key_indices=self.key_indices)

    def check(self, out: Tensor) -> None:
        """The first request's first head, against the float64 reference."""
        q_len, kv_len = len(self.q) // len(self.plan["kv_lens"]), self.plan["kv_lens"][0]
        pages = self.plan["page_table"][0]
        k, v = (cache[:, :, :1][pages].flatten(0, 1) for cache in (self.k, self.v))
        options = {name: self.plan[name][:1] for name in ("spans", "tree") if name in self.plan}
        options |= {} if self.key_indices is None else {"key_indices": self.key_indices[:q_len]}
        expected, _ = reference.varlen_attention(
            self.q[:q_len, :1], k, v, [0, q_len], [0, kv_len], causal=True, scale=self.fields.get("scale"), **options
        )
        tolerance = 1e-4 if out.dtype == torch.float32 else 5e-2
        torch.testing.assert_close(out[:q_len, :1].cpu().double(), expected, atol=tolerance, rtol=tolerance)


class Case(NamedTuple):
    step: Step
    #: Another step on the same backend, or work that no backend does.
    yardstick: Step | Callable[[], object]


def make_step(layer: dict[str, Any], requests: int, q_len: int, kv_len: int, dtype: torch.dtype) -> Step:
    pages, size = requests * kv_len // PAGE_SIZE, layer["head_size"]
    q = torch.randn(requests * q_len, layer["num_heads"], size, dtype=dtype)
    k = torch.empty(pages, PAGE_SIZE, layer["num_kv_heads"], size, dtype=dtype).uniform_(-2, 2)
    v = k[..., : layer["head_size_v"]] if layer.get("latent") else torch.empty_like(k).uniform_(-2, 2)
    plan = {"page_table": torch.randperm(pages).view(requests, -1), "kv_lens": [kv_len] * requests}
    plan |= {"cu_seqlens_q": torch.arange(requests + 1) * q_len} if q_len > 1 else {}
    return Step(layer | {"form": "prefill" if q_len > 1 else "decode"}, q, k, v, plan)


def with_option(step: Step, name: str, each: list[Any]) -> Step:
    plan = step.plan | {name: [each] * len(step.plan["kv_lens"])}
    return step._replace(fields=step.fields | {"needs": [name]}, plan=plan)


def latent(dtype: torch.dtype) -> Case:
    step = make_step(LATENT, 8, 1, 4096, dtype)
    products = round(8 * 4096 * 128 * (576 + 512) / 512**3)
    a, b = torch.randn(2, products, 512, 512, dtype=torch.float32 if step.q.is_cpu else dtype)
    return Case(step, partial(torch.bmm, a, b, out=torch.empty_like(a)))


def selected(layer: dict[str, Any], requests: int, dtype: torch.dtype) -> Case:
    step = make_step(layer, requests, 1, 65536, dtype)
    indices = torch.stack([torch.randperm(65536)[:2048] for _ in range(requests)]).int()
    step = step._replace(fields=step.fields | {"needs": ["selected_keys"]}, key_indices=indices)
    return Case(step, make_step(layer, requests, 1, 2048, dtype))


def tree(kv_len: int, dtype: torch.dtype) -> Case:
    chain = make_step(GROUPED, 8, 16, kv_len, dtype)
    return Case(with_option(chain, "tree", TREE), chain)


def spans(dtype: torch.dtype) -> Case:
    causal = make_step({"num_heads": 8, "num_kv_heads": 4, "head_size": 128}, 1, 2048, 2048, dtype)
    return Case(with_option(causal, "spans", [(100, 356), (900, 1156)]), causal)


CASES: list[tuple[str, str, Callable[[torch.dtype], Case]]] = [
    ("latent decode, 128 heads, 8 x 4,096", "the matmul limit", latent),
    ("2,048 selected of 65,536, latent, 4 requests", "a cache of 2,048", partial(selected, LATENT, 4)),
    ("the same, 32 over 8 heads of 128, 2 requests", "a cache of 2,048", partial(selected, GROUPED, 2)),
    ("a tree of 16, 8 x 2,048", "a chain of 16", partial(tree, 2048)),
    ("the same, 8 x 128", "a chain of 16", partial(tree, 128)),
    ("two spans of 256 in 2,048", "causal alone", spans),
]


def measure(case: Case, backends: list[str], rounds: int, device: str, clock: Callable[[], float]) -> list[str]:
    """For each backend its time, and that over the yardstick's."""
    rivals: list[Callable[[], object]] = []
    for backend in backends:
        case.step.check((own := case.step.on(backend))())
        rivals += [own, case.yardstick.on(backend) if isinstance(case.yardstick, Step) else case.yardstick]
    times = medians(rivals, rounds, device, clock)
    pairs = zip(times[::2], times[1::2], strict=True)
    return [cell for own, yardstick in pairs for cell in (f"{own * 1e3:,.1f} ms", f"{own / yardstick:.2f}")]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--only", default="", help="a word that a case's name must have")
    parser.add_argument("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        torch.set_num_threads(1)
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    available = ar.available_backends(arguments.device)
    backends = [name for name in ("cpu_simd", "triton", "torch_sdpa") if name in available]

    print(f"{machine(arguments.device)}; medians of {arguments.rounds} alternating rounds")
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        headers = [f"Work, {name}", "Yardstick", *(f"`{each}` | Over the yardstick" for each in backends)]
        print(f"\n| {' | '.join(headers)} |\n" + "|---" * (len(headers) + len(backends)) + "|")
        for work, yardstick, make in CASES:
            if arguments.only in work:
                torch.manual_seed(0)
                with torch.device(arguments.device):
                    case = make(dtype)
                cells = measure(case, backends, arguments.rounds, arguments.device, clock)
                print(f"| {work} | {yardstick} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
