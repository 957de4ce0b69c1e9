"""cpu_simd: vectorised C++ kernels for the forward pass on a CPU, with a variant for each instruction set."""

import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from attn_registry import Backend, Capability, Fact, Package, Platform, Rank, Rejection, Setup, Variant, hookimpl

_DTYPES = ("float32", "bfloat16", "float16")
_HEAD_SIZES = range(1, 577)
_FEATURES = (
    *("causal", "gqa", "head_size_v", "window", "noncausal_window", "chunk", "nonpositive_scale"),
    *("softcap", "alibi", "sinks", "lse", "deterministic", "cuda_graph"),
)
_NEEDS = {"avx512": "AVX-512F", "avx2": "AVX2, FMA and F16C", "portable": "nothing"}


def _instruction_sets() -> str | None:
    from .library import instruction_sets

    try:
        return " ".join(instruction_sets())
    except OSError:
        return None


def _requires(name: str, platform: Platform) -> Iterator[Rejection]:
    found = platform.facts.get("instruction_sets")
    if not found:
        yield Rejection("broken_library", "needs its compiled library, found none that loads", "Reinstall it.")
    elif name not in found.split():
        yield Rejection("hardware", f"needs a CPU with {_NEEDS[name]}, found one without", "Ask for 'cpu_simd'.")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    shared = {"dtypes": _DTYPES, "head_sizes": _HEAD_SIZES}
    yield Backend(
        name="cpu_simd",
        contract=3,
        summary="vectorised C++ kernels, forward only",
        hardware="cpu",
        packages=(Package("torch", checked="2.13.0", versions=">=2.10", module="torch"),),
        facts=(Fact("instruction_sets", _instruction_sets, assumed="portable avx2"),),
        capabilities=(
            Capability(forms="dense", features=(*_FEATURES, "mask"), **shared),
            Capability(forms="varlen", features=_FEATURES, **shared),
            Capability(forms=("prefill", "decode"), features=_FEATURES, kv_dtypes=("fp8_e4m3", "fp8_e5m2"), **shared),
        ),
        variants=[Variant(name=f"cpu_{name}", requires=partial(_requires, name), rank=30-i) for i, name in enumerate(_NEEDS)],
        build="attn_cpu_simd.kernel:CpuSimd",
    )
