"""The host's time for a call of the triton backend, with kernels compiled for an H100 and a driver that does nothing.

It times all Python from `Attention.forward` to Triton's C launcher. That launcher, and CUDA's own time, are left out.
"""

import statistics
import time
import warnings
from functools import partial

import torch

import attn_registry as ar
from attn_backends.triton import attention_backends
from cross_compile import driver_for, kernel_for, sample_call, usual_spec

CALLS, ROUNDS = 100, 31
SHAPES = {
    "decode, 256 requests": ("decode", 1, 200, 256),
    "decode, split and merged": ("decode", 1, 4096, 2),
    "paged prefill": ("prefill", 64, 200, 2),
    "dense, one query": ("dense", 1, 200, 2),
    "dense, with descriptors": ("dense", 128, 128, 1),
}


def rivals(form, q_len, kv_len, sequences):
    """A call that finds its launches, and one that must prepare them, as the first layer of a step does."""
    (declared,), spec, registry = attention_backends(), usual_spec("h100", form, 128), ar.Registry(installed=False)
    kernel = kernel_for("h100", spec)
    kernel.device = torch.device("cpu")
    claims = {"contract": 3, "hardware": "cpu", "capabilities": declared.capabilities}
    registry.register(ar.Backend(name="on_h100", **claims, build=lambda _: kernel))
    attn, call = ar.Attention(spec, "on_h100", "cpu", registry=registry), sample_call(spec, q_len, kv_len, sequences)
    plan = None
    if spec.paged:
        indices = call.batch.host
        offsets = indices.cu_seqlens_q if form == "prefill" else None
        plan = attn.plan(page_table=indices.page_table, kv_lens=indices.kv_lens, cu_seqlens_q=offsets)
    later = partial(attn, call.q, call.k, call.v, plan)
    later()
    state = next(iter(plan._steps.values())).state if plan else kernel._unplanned
    return later, lambda: (state.launches.clear(), later())


def microseconds(calls):
    samples = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, samples, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            own.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(own) for own in samples]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    print("| A call | Later layers | A step's first layer | Ratio |\n|---|---|---|---|")
    with driver_for(ar.load_platform("h100")), torch.no_grad():
        for name, shape in SHAPES.items():
            later, first = microseconds(rivals(*shape))
            print(f"| {name} | {later:.0f} us | {first:.0f} us | {later / first:.2f}x |", flush=True)
