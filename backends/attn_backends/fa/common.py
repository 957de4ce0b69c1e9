"""What the declarations of all generations share."""

from collections.abc import Iterator

from attn_registry import Rejection, Spec

from .._declining import declined

DTYPES = ("float16", "bfloat16")
PACKED, PAGED = ("dense", "varlen"), ("prefill", "decode")
SCORING = ("causal", "gqa", "window", "noncausal_window", "softcap", "lse", "deterministic", "cuda_graph")
#: Composable Kernel's offsets are signed 32-bit numbers.
ROCM_OFFSETS = 2**31 - 1


def shared_limits(spec: Spec) -> Iterator[Rejection]:
    if spec.form == "varlen" and {"grad", "cuda_graph"} <= spec.features:
        yield declined("cuda_graph", "varlen gradients in a CUDA graph: those of the padding would be undefined")
    if spec.kv_dtype and (spec.head_size % 16 or spec.head_size_v % 16):
        yield declined("head_size", f"head size {spec.head_size} with an fp8 cache, only multiples of 16")
