"""The engine adapters: SGLang's tokens per second beside its torch_native, and each adapter's host time for a step.

Run it with .venv-engines/bin/python, which `make .venv-engines` sets up. It downloads SmolLM2-135M-Instruct (269 MB).
"""

import argparse
import json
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


def serve(model: str, backend: str, prompts: list[list[int]], layers: int) -> tuple[float, float, dict[int, str]]:
    """The seconds until every request has its first token, the seconds after that, and the texts."""
    import sglang

    sizes = {"max_total_tokens": 20_000, "json_model_override_args": json.dumps({"num_hidden_layers": layers})}
    greedy = {"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True}
    with sglang.Engine(model_path=model, attention_backend=backend, **sizes, **SGLANG) as engine:
        engine.generate(input_ids=[1] * 32, sampling_params=greedy | {"max_new_tokens": 2})
        texts, start, prefilled = {}, time.perf_counter(), 0.0
        for piece in engine.generate(input_ids=prompts, sampling_params=greedy, stream=True):
            if piece["index"] not in texts:
                prefilled = time.perf_counter()
            texts[piece["index"]] = piece["text"]
        return prefilled - start, time.perf_counter() - prefilled, texts


def throughput(model: str, layers: int) -> None:
    prompts = torch.randint(3, 49_000, (REQUESTS, PROMPT), generator=torch.Generator().manual_seed(0)).tolist()
    (*theirs, expected), (*ours, found) = (
        serve(model, each, prompts, layers) for each in ("torch_native", "attn_registry")
    )
    print(f"SGLang, {layers} layers, {REQUESTS} requests of {PROMPT:,} tokens and {NEW} new ones, in tokens per second")
    counts = (REQUESTS * PROMPT, REQUESTS * (NEW - 1))
    rows = zip(("prefill", "decode", "both"), *([*each, sum(each)] for each in (counts, theirs, ours)), strict=True)
    for name, count, peer, own in rows:
        print(f"  {name:8} torch_native {count / peer:6.1f}  attn_registry {count / own:6.1f}  {peer / own:.2f}x")
    if found != expected:
        raise SystemExit("The two backends gave different texts.")


def report(engine: str, length: int, steps: dict) -> None:
    for name, seconds in zip(steps, medians([*steps.values()], 500, "cpu"), strict=True):
        print(f"{engine}, {PLANNED} requests of {length:,} tokens, {name}: {seconds * 1e3:.3f} ms")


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
    report("vLLM", PROMPT, {name: partial(builder.build, 0, each) for name, each in batches.items()})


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
    # With short requests, next to nothing of the time is the gather of the page table.
    for length in (PROMPT, 16):
        common |= {
            "seq_lens_cpu": torch.full((PLANNED,), length),
            "extend_seq_lens_cpu": [length // 2] + [1] * (PLANNED - 1),
        }
        decode, mixed = (
            SimpleNamespace(forward_mode=each, **common) for each in (ForwardMode.DECODE, ForwardMode.MIXED)
        )
        steps = {
            "decode": partial(backend.init_forward_metadata, decode),
            "mixed": partial(backend.init_forward_metadata, mixed),
            "graph replay": partial(backend.init_forward_metadata_out_graph, decode),
        }
        report("SGLang", length, steps)


#: The engine that each part runs.
PARTS = {"throughput": "sglang", "vllm": "vllm", "sglang": "sglang"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all")
    parser.add_argument("--layers", type=int, default=30, help="of the model's 30, for a shorter throughput run")
    parser.add_argument("--inside", metavar="MODEL", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        planning = {"vllm": vllm_planning, "sglang": sglang_planning}
        planning.get(arguments.part[0], partial(throughput, layers=arguments.layers))(arguments.inside)
        return
    print(machine("cpu"), flush=True)
    inside = [sys.executable, __file__, "--layers", str(arguments.layers), "--inside", LAUNCH.smollm2()]
    settings = {"ATTN_REGISTRY_BACKEND": "cpu_simd", "VLLM_LOGGING_LEVEL": "ERROR"}
    # Each engine reads its hardware from the environment when it is imported.
    for part in arguments.part or PARTS:
        subprocess.run([*inside, "--part", part], env=LAUNCH.environment(PARTS[part]) | settings, check=True)


if __name__ == "__main__":
    main()
