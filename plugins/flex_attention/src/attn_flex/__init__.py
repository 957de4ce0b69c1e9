"""flex_attention: torch's FlexAttention, compiled, with block masks that skip what a query cannot see."""

import os
import shutil
from collections.abc import Iterator

from attn_registry import Backend, Capability, Fact, Hardware, Note, Package, Platform, Rank, Rejection, Setup, hookimpl

_CPU = Hardware("cpu")
_GPUS = (Hardware("cuda", sm=range(80, 122)), Hardware("rocm", archs=("gfx90a", "gfx942", "gfx950")))
_FORMS = ("dense", "varlen")
_DTYPES = ("float32", "bfloat16", "float16")
_FORWARD = ("causal", "gqa", "window", "noncausal_window", "chunk", "softcap", "alibi")


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "g++"))


def _cpu_has_avx2() -> str | None:
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as info:
            return "yes" if any(line.startswith("flags") and " avx2" in line for line in info) else None
    except OSError:
        return None


def _requires(platform: Platform) -> Iterator[Rejection]:
    if not platform.facts.get("cxx"):
        yield Rejection("missing_compiler", "needs a C++ compiler, found none", "Install g++, or set CXX.")
    if platform.kind == "cpu" and not platform.facts.get("avx2"):
        yield Rejection("hardware", "needs a Linux CPU with AVX2, found another", "Choose another backend.")


def _limits(setup: Setup) -> Iterator[Note]:
    yield Note("compiles", "compiles for seconds at its first calls of each dtype and head shape; warmup() starts that")


def _rank(setup: Setup) -> Rank:
    spec = setup.spec
    if setup.platform.kind == "cpu":
        return Rank(5, "on a CPU it compiles for long, and has no backward pass or LSE")
    if spec.form == "varlen" or spec.features & {"window", "softcap", "alibi", "sinks"}:
        return Rank(40, "one fused kernel where SDPA needs tiles or a loop")
    return Rank(8, "SDPA has a fused kernel for plain attention, with nothing to compile")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="flex_attention",
        aliases=("flex",),
        contract=3,
        summary="torch's FlexAttention with block masks",
        hardware=(_CPU, *_GPUS),
        packages=(Package("torch", checked="2.13.0", versions=">=2.10", module="torch.nn.attention.flex_attention"),),
        facts=(Fact("cxx", _compiler, assumed="g++"), Fact("avx2", _cpu_has_avx2, assumed="yes")),
        requires=_requires,
        capabilities=(
            Capability(
                forms=_FORMS,
                dtypes=_DTYPES,
                features=_FORWARD,
                head_sizes=range(16, 257, 8),
                hardware=[_CPU],
                needs_host_lengths=True,
            ),
            Capability(
                forms=_FORMS,
                dtypes=_DTYPES,
                features=(*_FORWARD, "sinks", "lse", "grad", "lse_grad"),
                head_sizes=range(16, 257, 8),
                hardware=_GPUS,
                needs_host_lengths=True,
            ),
        ),
        limits=_limits,
        rank=_rank,
        build="attn_flex.kernel:Flex",
    )
