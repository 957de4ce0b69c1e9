"""cpu_simd: vectorised C++ kernels for the forward pass on a CPU, with a variant for each instruction set."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from attn_registry import Backend, Capability, Fact, Package, Platform, Rank, Rejection, Setup, Variant, hookimpl

_FEATURES = (
    *("causal", "gqa", "head_size_v", "window", "noncausal_window", "chunk", "nonpositive_scale"),
    *("softcap", "alibi", "sinks", "lse", "deterministic", "cuda_graph"),
)
_PAGED_FEATURES = (*_FEATURES, "latent", "selected_keys", "tensor_scales")


class _InstructionSet(NamedTuple):
    name: str
    title: str
    #: Floats in a vector.
    lanes: int
    #: Added to the rank, so that the widest variant comes first.
    bonus: int


_INSTRUCTION_SETS = (
    _InstructionSet("avx512", "AVX-512F", lanes=16, bonus=2),
    _InstructionSet("avx2", "AVX2, FMA and F16C", lanes=8, bonus=1),
    _InstructionSet("portable", "128-bit vectors", lanes=4, bonus=0),
)


def _cpu_features() -> str | None:
    from .library import cpu_features

    try:
        return " ".join(cpu_features())
    except OSError:
        return None


def _features_of(platform: Platform) -> list[str]:
    return (platform.facts.get("cpu_features") or "").split()


def _requires(instructions: _InstructionSet, platform: Platform) -> Iterator[Rejection]:
    if not _features_of(platform):
        hint = "Install attn-registry-cpu-simd again, on this machine."
        yield Rejection("broken_library", "needs its compiled library, found none that loads", hint)
    elif instructions.name not in _features_of(platform):
        yield Rejection("hardware", f"needs a CPU with {instructions.title}, found one without")


def _why_not_first(instructions: _InstructionSet, setup: Setup) -> str | None:
    """Why torch_sdpa is, or may be, the faster for this layer."""
    spec = setup.spec
    if min(spec.head_size, spec.head_size_v) < instructions.lanes:
        return "a head does not fill a vector"
    if spec.form == "decode":
        return None
    if instructions.name == "portable":
        return "its 128-bit kernels are known to beat torch's only in paged decode"
    # With these options torch_sdpa computes in float32 too.
    if spec.dtype in _features_of(setup.platform) and spec.features.isdisjoint({"softcap", "alibi"}):
        return f"torch uses this CPU's {spec.dtype} arithmetic, and these kernels multiply in float32"
    if (
        spec.dtype == "float32"
        and spec.head_size > 128
        and spec.features.isdisjoint({"causal", "window", "chunk", "softcap", "alibi", "latent", "selected_keys"})
    ):
        return "plain attention on heads this large is two matrix products, which torch does as fast"
    return None


def _rank(instructions: _InstructionSet, setup: Setup) -> Rank:
    if why := _why_not_first(instructions, setup):
        return Rank(6 + instructions.bonus, why)
    return Rank(20 + instructions.bonus, f"one fused kernel for {instructions.title}")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    capability = partial(Capability, dtypes=("float32", "bfloat16", "float16"), head_sizes=range(1, 577))
    paged = partial(capability, kv_dtypes=("fp8_e4m3", "fp8_e5m2"))
    yield Backend(
        name="cpu_simd",
        contract=3,
        summary="vectorised C++ kernels, forward only; the first available variant runs",
        hardware="cpu",
        packages=(Package("torch", checked="2.13.0", versions=">=2.10", module="torch"),),
        facts=(Fact("cpu_features", _cpu_features, assumed="portable avx2"),),
        capabilities=(
            capability(forms="dense", features=(*_FEATURES, "mask", "spans", "selected_keys")),
            capability(forms="varlen", features=(*_FEATURES, "spans")),
            paged(forms="prefill", features=(*_PAGED_FEATURES, "spans", "tree")),
            paged(forms="decode", features=_PAGED_FEATURES),
        ),
        variants=[
            Variant(name=f"cpu_{each.name}", requires=partial(_requires, each), rank=partial(_rank, each))
            for each in _INSTRUCTION_SETS
        ],
        build="attn_cpu_simd.kernel:CpuSimd",
    )
