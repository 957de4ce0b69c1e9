"""torch_sdpa beside what one would write with torch alone. Results are compared before anything is timed."""

import argparse
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import default_device, machine, medians
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attn_registry as ar


class Pair(NamedTuple):
    baseline: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    #: Something that does the unavoidable part of the work at the machine's best speed.
    limit: Callable[[], object]
    #: Brings the baseline's result into our layout, outside the timing.
    align: Callable[[Tensor], Tensor] = lambda out: out


class Bench:
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device = dtype, device
        self.random = random.Random(0)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def layer(self, heads: int, size: int, **fields: Any) -> ar.Attention:
        spec = ar.Spec(num_heads=heads, head_size=size, dtype=self.dtype, causal=True, **fields)
        return ar.Attention(spec, backend="torch_sdpa", device=self.device)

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

    def dense(self) -> Pair:
        q, k, v = self.randn(3, 2, 1024, 8, 64)
        layer = self.layer(8, 64)
        return Pair(lambda: sdpa(q, k, v, is_causal=True), lambda: layer(q, k, v), self.products(1024**2))

    def window(self) -> Pair:
        q, k, v = self.randn(3, 1, 4096, 8, 64)
        mask, layer = self.causal_mask(4096).triu(-255), self.layer(8, 64, window=(255, 0))
        return Pair(lambda: sdpa(q, k, v, attn_mask=mask), lambda: layer(q, k, v), self.products(4096 * 256))

    def ragged(self, masked: bool = True) -> Pair:
        lengths = [1024, *(self.random.randint(40, 300) for _ in range(11))]
        padded = self.randn(3, 12, 1024, 8, 64)
        real = (torch.arange(1024) < torch.tensor(lengths)[:, None]).to(self.device)
        packed, offsets = padded[:, real], [0, *itertools.accumulate(lengths)]
        mask, layer = self.causal_mask(1024) & real[:, None, None], self.layer(8, 64, form="varlen")
        plan = layer.plan(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        # With the padding on the right, the causal flag alone is right too, and is torch's best case.
        hiding = {"attn_mask": mask} if masked else {"is_causal": True}
        limit = self.products(sum(length**2 / 2 for length in lengths))
        return Pair(lambda: sdpa(*padded, **hiding), lambda: layer(*packed, plan), limit, lambda out: out[real])

    def decode(self, heads_first: bool = False) -> Pair:
        q = self.randn(8, 1, 32, 128)
        k, v = self.randn(2, 8, 8, 2048, 128).transpose(2, 3) if heads_first else self.randn(2, 8, 2048, 8, 128)
        layer = self.layer(32, 128, num_kv_heads=8)
        return Pair(lambda: sdpa(q, k, v, enable_gqa=True), lambda: layer(q, k, v), self.reading(8 * 2048))

    def paged(self) -> Pair:
        lengths = [self.random.randint(1000, 2048) for _ in range(16)]
        q, (k, v) = self.randn(16, 32, 128), self.randn(2, 2048, 16, 8, 128)
        table = torch.randperm(2048, device=self.device).view(16, 128)
        layer = self.layer(32, 128, num_kv_heads=8, form="decode", page_size=16)
        plan = layer.plan(page_table=table, kv_lens=lengths)

        def request(row: int, length: int) -> Tensor:
            pages = table[row, : -(-length // 16)]
            keys, values = (cache[pages].flatten(0, 1)[None, :length] for cache in (k, v))
            return sdpa(q[row, None, None], keys, values, enable_gqa=True)[0]

        limit = self.reading(sum(lengths))
        return Pair(lambda: torch.cat(list(map(request, range(16), lengths))), lambda: layer(q, k, v, plan), limit)

    def softcap(self) -> Pair:
        q, k, v = self.randn(3, 1, 2048, 8, 64)
        hidden, layer = ~self.causal_mask(2048), self.layer(8, 64, softcap=30.0)

        def eager() -> Tensor:
            # In float32 on a CPU: without native bf16, its matmul is a hundred times slower, and no fair rival.
            wide = torch.float32 if self.device == "cpu" else self.dtype
            queries, keys, values = (each.transpose(1, 2).to(wide) for each in (q, k, v))
            scores = torch.tanh(queries @ keys.mT * (64**-0.5 / 30)) * 30
            return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).transpose(1, 2).to(self.dtype)

        return Pair(eager, lambda: layer(q, k, v), self.products(2048**2 / 2))


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


CASES: list[tuple[str, str, Callable[[Bench], Pair]]] = [
    ("dense causal, 2 x 1,024", "the same SDPA call", Bench.dense),
    ("causal window of 256 in 4,096", "SDPA with a ready mask", Bench.window),
    ("ragged: 1,024 and eleven of 40 to 300", "padded SDPA with a ready mask", Bench.ragged),
    ("the same", "padded SDPA with `is_causal` alone", lambda bench: bench.ragged(masked=False)),
    ("decode, 8 x 2,048", "SDPA with `enable_gqa`", Bench.decode),
    ("the same, cache stored heads first", "SDPA with `enable_gqa`", lambda bench: bench.decode(heads_first=True)),
    ("paged decode, 16 of 1,000 to 2,048", "gather and SDPA per request", Bench.paged),
    ("soft cap, causal, 2,048", "the eager formula", Bench.softcap),
]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", default=default_device())
    arguments = parser.parse_args()

    print(f"{machine(arguments.device)}; medians of {arguments.rounds} alternating rounds\n")
    print("| Work | Baseline | fp32 | Of the limit | bf16 | Of the limit |\n" + "|---" * 6 + "|")
    for work, rival, make in CASES:
        cells = []
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 5e-2)):
            torch.manual_seed(0)
            pair = make(Bench(dtype, arguments.device))
            torch.testing.assert_close(pair.ours(), pair.align(pair.baseline()), atol=tolerance, rtol=tolerance)
            baseline, ours, limit = medians(pair[:3], arguments.rounds, arguments.device)
            cells += [f"{baseline / ours:.2f}x", f"{limit / ours:.0%}"]
        print(f"| {work} | {rival} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
