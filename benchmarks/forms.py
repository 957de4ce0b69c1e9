"""Our backends beside plain torch, FlexAttention and ONNX Runtime. Results are compared before anything is timed."""

import argparse
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from peers import Problem, flex, onnx_runtime
from timing import default_device, machine, medians
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attn_registry as ar


class Case(NamedTuple):
    baseline: Callable[[], Tensor]
    #: One call for each of our backends.
    ours: list[Callable[[], Tensor]]
    #: Something that does the unavoidable part of the work at the machine's best speed.
    limit: Callable[[], object]
    #: The same work for the peers.
    problem: Problem
    #: Brings the baseline's result into our layout, outside the timing.
    align: Callable[[Tensor], Tensor] = lambda out: out


class Bench:
    def __init__(self, dtype: torch.dtype, device: str, backends: list[str]) -> None:
        self.dtype, self.device, self.backends = dtype, device, backends
        self.random = random.Random(0)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def ours(
        self, q: Tensor, k: Tensor, v: Tensor, step: dict[str, Any] | None = None, **fields: Any
    ) -> list[Callable[[], Tensor]]:
        sizes = {"num_heads": q.shape[-2], "num_kv_heads": k.shape[-2], "head_size": q.shape[-1]}
        spec = ar.Spec(**sizes, dtype=self.dtype, causal=True, **fields)
        layers = [ar.Attention(spec, backend, self.device) for backend in self.backends]
        return [partial(layer, q, k, v, step and layer.plan(**step)) for layer in layers]

    def causal_mask(self, length: int) -> Tensor:
        return torch.ones(length, length, dtype=torch.bool, device=self.device).tril()

    def products(self, scores: float) -> Callable[[], object]:
        """Square matrix products with as many operations as that many visible scores need, on 8 heads of 64."""
        dtype = torch.float32 if self.device == "cpu" else self.dtype
        a, b = torch.randn(2, round(scores * 8 * 64 * 4 / (2 * 512**3)), 512, 512, dtype=dtype, device=self.device)
        return partial(torch.bmm, a, b, out=torch.empty_like(a))

    def reading(self, tokens: int) -> Callable[[], object]:
        """One pass over as many bytes as that many tokens' keys and values have, on 8 heads of 128."""
        return torch.ones(tokens * 2 * 8 * 128 * self.dtype.itemsize // 4, device=self.device).sum

    def dense(self) -> Case:
        q, k, v = self.randn(3, 2, 1024, 8, 64)
        problem = Problem(q, k, v, [1024] * 2)
        return Case(lambda: sdpa(q, k, v, is_causal=True), self.ours(q, k, v), self.products(1024**2), problem)

    def window(self) -> Case:
        q, k, v = self.randn(3, 1, 4096, 8, 64)
        mask, ours = self.causal_mask(4096).triu(-255), self.ours(q, k, v, window=(255, 0))
        problem = Problem(q, k, v, [4096], window=256)
        return Case(lambda: sdpa(q, k, v, attn_mask=mask), ours, self.products(4096 * 256), problem)

    def ragged(self, masked: bool = True) -> Case:
        lengths = [1024, *(self.random.randint(40, 300) for _ in range(11))]
        padded = self.randn(3, 12, 1024, 8, 64)
        real = (torch.arange(1024) < torch.tensor(lengths)[:, None]).to(self.device)
        packed, offsets = padded[:, real], [0, *itertools.accumulate(lengths)]
        mask = self.causal_mask(1024) & real[:, None, None]
        ours = self.ours(*packed, {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}, form="varlen")
        # With the padding on the right, the causal flag alone is right too, and is torch's best case.
        hiding = {"attn_mask": mask} if masked else {"is_causal": True}
        limit = self.products(sum(length**2 / 2 for length in lengths))
        return Case(lambda: sdpa(*padded, **hiding), ours, limit, Problem(*padded, lengths), lambda out: out[real])

    def decode(self, heads_first: bool = False) -> Case:
        q = self.randn(8, 1, 32, 128)
        k, v = self.randn(2, 8, 8, 2048, 128).transpose(2, 3) if heads_first else self.randn(2, 8, 2048, 8, 128)
        problem = Problem(q, k, v, [2048] * 8)
        return Case(lambda: sdpa(q, k, v, enable_gqa=True), self.ours(q, k, v), self.reading(8 * 2048), problem)

    def paged(self, heads_first: bool = False) -> Case:
        lengths = [self.random.randint(1000, 2048) for _ in range(16)]
        q, (k, v) = self.randn(16, 32, 128), self.randn(2, 2048, 16, 8, 128)
        if heads_first:
            k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (k, v))
        table = torch.randperm(2048, device=self.device).view(16, 128)
        ours = self.ours(q, k, v, {"page_table": table, "kv_lens": lengths}, form="decode", page_size=16)
        # The peers get the keys gathered beforehand.
        problem = Problem(q[:, None], *(cache[table].flatten(1, 2) for cache in (k, v)), lengths)

        def request(row: int, length: int) -> Tensor:
            pages = table[row, : -(-length // 16)]
            keys, values = (cache[pages].flatten(0, 1)[None, :length] for cache in (k, v))
            return sdpa(q[row, None, None], keys, values, enable_gqa=True)[0]

        limit = self.reading(sum(lengths))
        return Case(lambda: torch.cat(list(map(request, range(16), lengths))), ours, limit, problem)

    def softcap(self) -> Case:
        q, k, v = self.randn(3, 1, 2048, 8, 64)
        hidden, ours = ~self.causal_mask(2048), self.ours(q, k, v, softcap=30.0)

        def eager() -> Tensor:
            # In float32 on a CPU: without native bf16, its matmul is a hundred times slower, and no fair rival.
            wide = torch.float32 if self.device == "cpu" else self.dtype
            queries, keys, values = (each.transpose(1, 2).to(wide) for each in (q, k, v))
            scores = torch.tanh(queries @ keys.mT * (64**-0.5 / 30)) * 30
            return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).transpose(1, 2).to(self.dtype)

        return Case(eager, ours, self.products(2048**2 / 2), Problem(q, k, v, [2048], softcap=30.0))


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


CASES: list[tuple[str, str, Callable[[Bench], Case]]] = [
    ("dense causal, 2 x 1,024", "the same SDPA call", Bench.dense),
    ("causal window of 256 in 4,096", "SDPA with a ready mask", Bench.window),
    ("ragged: 1,024 and eleven of 40 to 300", "padded SDPA with a ready mask", Bench.ragged),
    ("the same", "padded SDPA with `is_causal` alone", lambda bench: bench.ragged(masked=False)),
    ("decode, 8 x 2,048", "SDPA with `enable_gqa`", Bench.decode),
    ("the same, cache stored heads first", "SDPA with `enable_gqa`", lambda bench: bench.decode(heads_first=True)),
    ("paged decode, 16 of 1,000 to 2,048", "gather and SDPA per request", Bench.paged),
    ("the same, pages stored heads first", "gather and SDPA per request", lambda bench: bench.paged(heads_first=True)),
    ("soft cap, causal, 2,048", "the eager formula", Bench.softcap),
]


def measure(case: Case, with_peers: bool, rounds: int, device: str) -> list[str]:
    """For each backend its speed and its share of the limit, and then the peers' speeds."""
    expected = case.align(case.baseline())
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    check = partial(torch.testing.assert_close, expected=expected, atol=tolerance, rtol=tolerance)
    for own in case.ours:
        check(own())
    peers = [make(case.problem) for make in (flex, onnx_runtime) if with_peers]
    for peer in filter(None, peers):
        check(peer.outputs(peer.run()).reshape(expected.shape))

    rivals = [case.baseline, case.limit, *case.ours, *(peer.run for peer in peers if peer)]
    baseline, limit, *times = medians(rivals, rounds, device)
    cells = [cell for own in times[: len(case.ours)] for cell in (f"{baseline / own:.2f}x", f"{limit / own:.0%}")]
    theirs = iter(times[len(case.ours) :])
    return cells + [f"{baseline / next(theirs):.2f}x" if peer else "" for peer in peers]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", default=default_device())
    arguments = parser.parse_args()
    backends = [name for name in ("cpu_simd", "torch_sdpa") if name in ar.available_backends(arguments.device)]

    print(f"{machine(arguments.device)}; medians of {arguments.rounds} alternating rounds")
    for name, dtype, peers in (
        ("fp32", torch.float32, ["FlexAttention", "ONNX Runtime"]),
        ("bf16", torch.bfloat16, []),
    ):
        headers = [f"Work, {name}", "Baseline", *(f"`{each}` | Of the limit" for each in backends), *peers]
        print(f"\n| {' | '.join(headers)} |\n" + "|---" * (len(headers) + len(backends)) + "|")
        for work, rival, make in CASES:
            torch.manual_seed(0)
            cells = measure(
                make(Bench(dtype, arguments.device, backends)), bool(peers), arguments.rounds, arguments.device
            )
            print(f"| {work} | {rival} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
