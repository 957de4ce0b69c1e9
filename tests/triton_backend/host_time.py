"""The host's time for a call of the triton backend, with kernels compiled for an H100 and a driver that does nothing.

It times all Python from `Attention.forward` to Triton's C launcher. That launcher, and CUDA's own time, are left out.
"""

import time
import warnings
from functools import partial

import torch

import attn_registry as ar
from attn_backends.triton import attention_backends
from attn_registry.toolkit import Kernel
from cross_compile import driver_for, kernel_for, sample_call, usual_spec

CALLS, ROUNDS = 5, 300
SHAPES = {
    "decode, 256 requests": ("decode", 1, 200, 256),
    "decode, split and merged": ("decode", 1, 4096, 2),
    "paged prefill": ("prefill", 64, 200, 2),
    "dense, one query": ("dense", 1, 200, 2),
    "dense, with descriptors": ("dense", 128, 128, 1),
}


class Idle(Kernel):
    """Leaves only the registry's own checks."""

    def run(self, call):
        return call.q, None


def bound_call(kernel, call):
    (declared,), registry = attention_backends(), ar.Registry(installed=False)
    kernel.device = torch.device("cpu")
    claims = {"contract": 3, "hardware": "cpu", "capabilities": declared.capabilities}
    registry.register(ar.Backend(name="on_h100", **claims, build=lambda _: kernel))
    attn, plan = ar.Attention(kernel.spec, "on_h100", "cpu", registry=registry), None
    if kernel.spec.paged:
        indices = call.batch.host
        offsets = indices.cu_seqlens_q if kernel.spec.form == "prefill" else None
        plan = attn.plan(page_table=indices.page_table, kv_lens=indices.kv_lens, cu_seqlens_q=offsets)
    return partial(attn, call.q, call.k, call.v, plan), plan


def rivals(form, *sizes):
    """No kernel; a call like the last; one with a buffer; and a first layer, which is checked and prepared."""
    spec = usual_spec("h100", form, 128)
    kernel, call = kernel_for("h100", spec), sample_call(spec, *sizes)
    later, plan = bound_call(kernel, call)
    later()
    state = next(iter(plan._steps.values())).state if plan else kernel._unplanned
    cached = plan._kernels if plan else later.func._layer.kernels

    def first():
        state.launches.clear()
        cached.clear()
        later()

    return bound_call(Idle(kernel.setup), call)[0], later, partial(later, out=torch.empty_like(call.q)), first


def microseconds(calls):
    """The best of many short rounds, in turns."""
    best = [float("inf")] * len(calls)
    for _ in range(ROUNDS):
        for at, call in enumerate(calls):
            call()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            best[at] = min(best[at], (time.perf_counter() - start) / CALLS * 1e6)
    return best


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    print("| A call | With no kernel | With triton | Ratio | With `out=` | In a step's first layer |")
    print("|---" * 6 + "|")
    with driver_for(ar.load_platform("h100")), torch.no_grad():
        for name, shape in SHAPES.items():
            times = microseconds(rivals(*shape))
            idle, later, buffered, first = (f"{each:.0f} us" for each in times)
            print(f"| {name} | {idle} | {later} | {times[1] / times[0]:.1f}x | {buffered} | {first} |", flush=True)
