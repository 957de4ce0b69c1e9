"""The engine adapters: SGLang's tokens per second beside its torch_native, and each adapter's host time for a step.

Run it with .venv-engines/bin/python, which `make .venv-engines` sets up. It downloads SmolLM2-135M-Instruct (269 MB).
"""

import argparse
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from timing import machine, medians

LAUNCH = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "tests/engines/launch.py"))
SGLANG = {"device": "cpu", "dtype": "float32", "disable_overlap_schedule": True, "grammar_backend": "none"}
REQUESTS, PROMPT, NEW = 16, 1000, 64
PLANNED = 256


def serve(model: str, backend: str, prompts: list[list[int]]) -> tuple[float, float, list[list[int]]]:
    """The seconds for the prompts, and then for the new tokens after the cached prompts; and those tokens."""
    import sglang

    with sglang.Engine(model_path=model, attention_backend=backend, max_total_tokens=20_000, **SGLANG) as engine:

        def generate(inputs: list[list[int]], count: int) -> tuple[float, list[list[int]]]:
            start, greedy = time.perf_counter(), {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            results = engine.generate(input_ids=inputs, sampling_params=greedy)
            return time.perf_counter() - start, [each["output_ids"] for each in results]

        generate([[1] * 32], 2)
        return generate(prompts, 1)[0], *generate(prompts, NEW)


def throughput(model: str) -> None:
    prompts = torch.randint(3, 49_000, (REQUESTS, PROMPT), generator=torch.Generator().manual_seed(0)).tolist()
    (*theirs, expected), (*ours, found) = (serve(model, each, prompts) for each in ("torch_native", "attn_registry"))
    if found != expected:
        raise SystemExit("The two backends gave different tokens.")
    print(f"SGLang, {REQUESTS} requests of {PROMPT:,} tokens and {NEW} new ones, in tokens per second")
    counts = (REQUESTS * PROMPT, REQUESTS * NEW)
    rows = zip(("prefill", "decode", "both"), *([*each, sum(each)] for each in (counts, theirs, ours)), strict=True)
    for name, count, peer, own in rows:
        print(f"  {name:8} torch_native {count / peer:6.1f}  attn_registry {count / own:6.1f}  {peer / own:.2f}x")


def report(engine: str, steps: dict) -> None:
    for name, seconds in zip(steps, medians([*steps.values()], 500, "cpu"), strict=True):
        print(f"{engine}, {PLANNED} requests of {PROMPT:,} tokens, {name}: {seconds * 1e3:.3f} ms")


def vllm_planning(model: str) -> None:
    import vllm
    from vllm.v1.attention.backend import CommonAttentionMetadata

    memory = {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.1}
    llm = vllm.LLM(model, attention_backend="CUSTOM", dtype="float32", enforce_eager=True, block_size=16, **memory)
    (builder,) = llm.collective_rpc(lambda worker: worker.model_runner.attn_groups[0][0].get_metadata_builder())

    def batch(size: int, first: int = 1) -> CommonAttentionMetadata:
        offsets, lengths = torch.tensor([0, *range(first, first + size)]).int(), torch.full((size,), PROMPT).int()
        sizes, table = (size, first + size - 1, first, PROMPT), torch.ones(size, 512).int()
        return CommonAttentionMetadata(offsets, offsets, lengths, *sizes, table, None, seq_lens_cpu_upper_bound=lengths)

    builder.build_for_cudagraph_capture(batch(PLANNED + 1))
    batches = {"decode": batch(PLANNED), "mixed": batch(PLANNED, 500), "graph replay": batch(PLANNED + 1)}
    report("vLLM", {name: partial(builder.build, 0, each) for name, each in batches.items()})


def sglang_planning(model: str) -> None:
    from sglang.benchmark.model_batch import _load_rank_model
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, ServerArgs

    load_plugins()
    settings = ServerArgs(model_path=model, attention_backend="attn_registry", max_total_tokens=2048, **SGLANG)
    settings.resolve_once()
    runner, *_ = _load_rank_model(settings, PortArgs.init_new(settings), 0, 0, set_cpu_affinity=False)
    backend, rows = runner.torch_runner.attn_backend, torch.arange(PLANNED)
    common = {"batch_size": PLANNED, "req_pool_indices": rows, "out_cache_loc": rows, "bidir_blocks": None}
    common |= {"seq_lens_cpu": torch.full((PLANNED,), PROMPT), "extend_seq_lens_cpu": [500] + [1] * (PLANNED - 1)}
    decode, mixed = (SimpleNamespace(forward_mode=each, **common) for each in (ForwardMode.DECODE, ForwardMode.MIXED))
    steps = {
        "decode": partial(backend.init_forward_metadata, decode),
        "mixed": partial(backend.init_forward_metadata, mixed),
    }
    report("SGLang", steps | {"graph replay": partial(backend.init_forward_metadata_out_graph, decode)})


PARTS = {"throughput": ("sglang", throughput), "vllm": ("vllm", vllm_planning), "sglang": ("sglang", sglang_planning)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all")
    parser.add_argument("--inside", metavar="MODEL", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return PARTS[arguments.part[0]][1](arguments.inside)
    print(machine("cpu"), flush=True)
    # Each engine reads its hardware from the environment when it is imported.
    for part in arguments.part or PARTS:
        variables = LAUNCH.environment(PARTS[part][0]) | {
            "ATTN_REGISTRY_BACKEND": "cpu_simd",
            "VLLM_LOGGING_LEVEL": "ERROR",
        }
        subprocess.run(
            [sys.executable, __file__, "--part", part, "--inside", LAUNCH.smollm2()], env=variables, check=True
        )
    return None


if __name__ == "__main__":
    main()
