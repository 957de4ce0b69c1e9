"""cpu_simd beside torch_sdpa over many shapes, to find any on which it is the slower. Results are compared first."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import machine, medians
from torch import Tensor

import attn_registry as ar

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Shape(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    size: int
    #: Fields of the spec.
    options: dict[str, Any]
    #: "padding", "boolean" or "additive".
    mask: str | None = None
    #: How many keys each query selects.
    selected: int | None = None

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.q_len:,} x {self.kv_len:,}, {self.heads} over {self.kv_heads} of {self.size}"
        options = [name if value is True else f"{name} {value}" for name, value in self.options.items()]
        options += [f"{self.mask} mask"] * bool(self.mask) + [f"{self.selected} selected"] * bool(self.selected)
        return ", ".join([sizes, *options])


CAUSAL = {"causal": True}
LATENT = {"page_size": 64, "head_size_v": 512, "latent": True, "scale": 0.07}
SHAPES = [
    Shape(1, 1, 1, 1, 1, 8, {}),
    Shape(1, 8, 8, 4, 4, 32, {}),
    Shape(1, 16, 16, 12, 12, 64, CAUSAL),
    Shape(1, 17, 17, 12, 12, 64, {}),
    Shape(1, 32, 32, 8, 2, 64, CAUSAL),
    Shape(1, 64, 64, 4, 4, 64, {}),
    Shape(512, 4, 4, 4, 4, 16, {}),
    Shape(64, 49, 49, 3, 3, 32, {}, "additive"),
    Shape(4, 197, 197, 12, 12, 64, {}),
    Shape(8, 128, 128, 12, 12, 64, {}, "padding"),
    Shape(1, 512, 512, 8, 8, 64, {}, "boolean"),
    Shape(1, 512, 512, 8, 8, 64, {}, "additive"),
    Shape(1, 1024, 1024, 8, 8, 8, {}),
    Shape(1, 1024, 1024, 8, 8, 40, {}),
    Shape(1, 1024, 1024, 4, 4, 128, {}),
    Shape(1, 1024, 1024, 2, 2, 256, {}),
    Shape(1, 1024, 1024, 1, 1, 512, {}),
    Shape(1, 1024, 1024, 1, 1, 512, CAUSAL),
    Shape(1, 4096, 4096, 1, 1, 64, {}),
    Shape(1, 4096, 77, 8, 8, 40, {}),
    *(Shape(1, 1024, kv_len, 8, 8, 64, {}) for kv_len in (1, 2, 4, 16)),
    Shape(1, 1024, 1024, 8, 2, 128, CAUSAL),
    Shape(1, 1, 16, 9, 3, 64, CAUSAL),
    Shape(1, 1, 256, 12, 12, 64, CAUSAL),
    Shape(1, 1, 1024, 8, 8, 20, CAUSAL),
    Shape(4, 1, 128, 9, 3, 64, CAUSAL, "padding"),
    Shape(1, 1, 32768, 1, 1, 128, CAUSAL),
    Shape(1, 1, 8192, 32, 1, 128, CAUSAL),
    Shape(1, 1, 4096, 32, 32, 128, CAUSAL),
    *(Shape(1, q_len, 2048, 8, 8, 64, {}) for q_len in (5, 12, 17, 24)),
    Shape(16, 1, 24, 8, 2, 64, {"form": "decode", "page_size": 1}),
    Shape(4, 1, 2048, 32, 8, 128, {"form": "decode", "page_size": 1}),
    Shape(4, 1, 2048, 32, 8, 128, {"form": "decode", "page_size": 16, "kv_dtype": "fp8_e4m3"}),
    Shape(2, 1, 2048, 16, 1, 576, {"form": "decode", "page_size": 64, "head_size_v": 512}),
    Shape(2, 128, 1024, 8, 2, 128, {"form": "prefill", "page_size": 16}),
    Shape(2, 1, 2048, 16, 1, 576, {"form": "decode", **LATENT}),
    Shape(1, 8, 1024, 16, 1, 576, {"form": "prefill", **LATENT}, selected=256),
    *(Shape(1, 256, 1024, 4, 4, 64, CAUSAL, selected=count) for count in (64, 128, 1024)),
]


def spec_of(shape: Shape, dtype: torch.dtype) -> ar.Spec:
    sizes = {"num_heads": shape.heads, "num_kv_heads": shape.kv_heads, "head_size": shape.size}
    needs = ["mask"] * bool(shape.mask) + ["selected_keys"] * bool(shape.selected)
    return ar.Spec(**sizes, dtype=dtype, needs=needs, **shape.options)


def prepare(shape: Shape, dtype: torch.dtype, backends: list[str]) -> list[Callable[[], Tensor]]:
    (batch, q_len, kv_len, heads, kv_heads, size, _, mask, selected), spec = shape, spec_of(shape, dtype)
    layers = [ar.Attention(spec, backend, "cpu") for backend in backends]
    q = torch.randn(batch, q_len, heads, size, dtype=dtype)
    k, v = (torch.randn(batch, kv_len, kv_heads, each, dtype=dtype) for each in (size, spec.head_size_v))
    indices = torch.rand(batch, q_len, kv_len).topk(selected).indices if selected else None
    if not spec.paged:
        return [partial(layer, q, k, v, mask=mask and make_mask(shape, dtype), key_indices=indices) for layer in layers]

    stored = torch.float8_e4m3fn if spec.kv_dtype else dtype
    k, v = (each.view(-1, spec.page_size, *each.shape[2:]).to(stored) for each in (k, v))
    v = k[..., : spec.head_size_v] if spec.latent else v
    indices = None if indices is None else indices.flatten(0, 1)
    step = {"page_table": torch.randperm(len(k)).view(batch, -1), "kv_lens": [kv_len] * batch}
    step |= {"cu_seqlens_q": torch.arange(batch + 1) * q_len} if spec.form == "prefill" else {}
    return [partial(layer, q.flatten(0, 1), k, v, layer.plan(**step), key_indices=indices) for layer in layers]


def make_mask(shape: Shape, dtype: torch.dtype) -> Tensor:
    torch.manual_seed(0)
    if shape.mask == "padding":
        return torch.arange(shape.kv_len) < torch.randint(shape.kv_len // 2, shape.kv_len, (shape.batch, 1, 1, 1))
    values = torch.randn(shape.heads, shape.q_len, shape.kv_len, dtype=dtype)
    return values if shape.mask == "additive" else values[0] > -1


def repeat(call: Callable[[], Tensor], times: int) -> None:
    for _ in range(times):
        call()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--backend", default="cpu_simd", help="or one of its variants")
    parser.add_argument("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        torch.set_num_threads(1)
    clock = time.thread_time if arguments.cpu_time else time.perf_counter

    print(f"{machine('cpu')}; medians of {arguments.rounds} alternating rounds\n")
    print(f"| Batch x queries x keys, heads | {' | '.join(DTYPES)} |\n" + "|---" * 4 + "|")
    for shape in SHAPES:
        cells = []
        for dtype in DTYPES.values():
            rivals = prepare(shape, dtype, ["torch_sdpa", arguments.backend])
            tolerance = 1e-4 if dtype == torch.float32 else 5e-2
            torch.testing.assert_close(rivals[1](), rivals[0](), atol=tolerance, rtol=tolerance)
            start = time.perf_counter()
            rivals[0]()
            times = 1 + int(2e-3 / (time.perf_counter() - start))
            repeated = [partial(repeat, each, times) for each in rivals]
            baseline, ours = medians(repeated, arguments.rounds, "cpu", clock)
            chosen = ar.Attention(spec_of(shape, dtype), device="cpu").selection.backend == "cpu_simd"
            cells.append(f"{baseline / ours:.2f}x" + ("" if chosen else ", not chosen"))
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
