"""Every backend that runs here, beside torch's own kernels: TFLOP/s for prefill, and GB/s for paged decode.

Results are compared before anything is timed. `--tiny` tries the script itself, also on a CPU.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import default_device, machine, medians
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attn_registry as ar

Rivals = dict[str, Callable[[], Tensor]]
HEADS, KV_HEADS, SIZE = 32, 8, 128


def layers(spec: ar.Spec, device: str) -> Iterator[tuple[str, ar.Attention]]:
    for backend in ar.list_backends():
        for part in backend.variants or [backend]:
            with contextlib.suppress(ar.NoBackendError):
                yield part.name, ar.Attention(spec, part.name, device)


def forced(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(kernel):
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


def prefill(batch: int, length: int, causal: bool, dtype: torch.dtype, device: str, heads: int) -> Rivals:
    q, k, v = torch.randn(3, batch, length, heads, SIZE, dtype=dtype, device=device)
    rivals: Rivals = {"SDPA flash": partial(forced, SDPBackend.FLASH_ATTENTION, q, k, v, causal)}
    if device == "cuda":
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device) if causal else None
        compiled = torch.compile(flex_attention, dynamic=False)
        rivals["SDPA cuDNN"] = partial(forced, SDPBackend.CUDNN_ATTENTION, q, k, v, causal)
        rivals["FlexAttention"] = lambda: compiled(
            *(each.transpose(1, 2) for each in (q, k, v)), block_mask=blocks
        ).transpose(1, 2)
    spec = ar.Spec(num_heads=heads, head_size=SIZE, dtype=dtype, causal=causal)
    return rivals | {name: partial(layer, q, k, v) for name, layer in layers(spec, device)}


def decode(batch: int, length: int, dtype: torch.dtype, device: str) -> Rivals:
    q = torch.randn(batch, HEADS, SIZE, dtype=dtype, device=device)
    k, v = torch.randn(2, batch, length, KV_HEADS, SIZE, dtype=dtype, device=device)
    rivals: Rivals = {"SDPA flash": lambda: forced(SDPBackend.FLASH_ATTENTION, q[:, None], k, v, False)[:, 0]}
    spec = ar.Spec(form="decode", num_heads=HEADS, num_kv_heads=KV_HEADS, head_size=SIZE, dtype=dtype)
    for name, layer in layers(spec, device):
        layout = ar.cache_layout(layer)
        table = torch.randperm(batch * length // layout.page_size)
        caches = layout.allocate(len(table), device)
        for cache, values in zip(caches, (k, v), strict=True):
            cache[table] = values.view(cache.shape)
        plan = layer.plan(page_table=table.view(batch, -1), kv_lens=[length] * batch)
        rivals[name] = partial(layer, q, *caches, plan)
    return rivals


def report(title: str, rivals: Rivals, work: float, unit: str, options: argparse.Namespace, peak: float = 0) -> None:
    print(f"\n{title}")
    working, expected = {}, None
    for name, rival in rivals.items():
        try:
            out = rival()
            expected = out if expected is None else expected
            torch.testing.assert_close(out, expected, atol=0.03, rtol=0.03)
            working[name] = rival
        except Exception as error:
            print(f"  {name:18} failed: {type(error).__name__}: {str(error).strip().splitlines()[0]}")
    # Calls in a row, so that the card is never waiting for Python.
    calls = 1 if options.tiny else 10
    runs = [lambda rival=rival: [rival() is None for _ in range(calls)] for rival in working.values()]
    seconds = [each / calls for each in medians(runs, options.rounds, options.device)]
    for name, time in zip(working, seconds, strict=True):
        share = f"  {work / time / peak:4.0%} of the card's bandwidth" if peak else ""
        print(f"  {name:18} {work / time:9.4g} {unit}  {seconds[0] / time:5.2f}x {next(iter(working))}{share}")


def peak_gigabytes(device: str) -> float:
    card = torch.cuda.get_device_properties(device) if device == "cuda" else None
    # The clock is in kHz and the bus in bits, and data moves on both edges.
    return 2 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device, tiny = options.device, options.tiny
    if device != "cuda" and not tiny:
        print("There is no GPU here, so benchmarks/gpu.py measures nothing.")
        return
    dtype = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16
    print(f"{machine(device)}, {dtype}, head size {SIZE}")
    heads = 1 if tiny else 16
    for batch, length in [(1, 64)] if tiny else [(16, 1024), (4, 4096), (1, 16384)]:
        for causal in (False, True):
            work = 4 * batch * heads * length**2 * SIZE / (1 + causal) / 1e12
            title = f"Prefill, {batch} x {length:,}, {heads} heads{', causal' * causal}"
            report(title, prefill(batch, length, causal, dtype, device, heads), work, "TFLOP/s", options)
    for batch, length in [(1, 256)] if tiny else [(1, 131072), (16, 16384), (128, 2048)]:
        work = 2 * batch * length * KV_HEADS * SIZE * dtype.itemsize / 1e9
        title = f"Paged decode, {batch} x {length:,}, {HEADS} over {KV_HEADS} heads (SDPA reads an unpaged cache)"
        report(title, decode(batch, length, dtype, device), work, "GB/s", options, peak_gigabytes(device))


if __name__ == "__main__":
    main()
