"""The builds of FlashAttention that come inside torch, vLLM and SGLang, so that nothing has to be compiled.

Each ranks just below upstream's own package of its generation.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.version import Version

from attn_registry import (
    CallLimit,
    Capability,
    Fact,
    Hardware,
    Note,
    Package,
    Platform,
    Rank,
    Rejection,
    Setup,
    Variant,
)

from .._declining import declined
from . import declare_fa2, declare_fa3, declare_fa4
from .common import DTYPES, PACKED, PAGED, SCORING

_SIZES = range(8, 257, 8)


def _below(own: Callable[[Setup], Rank], by: int, provider: str) -> Callable[[Setup], Rank]:
    return lambda setup: Rank(own(setup).value - by, f"{provider}'s build; {own(setup).why}")


# torch builds FlashAttention-2 without soft caps and without ALiBi, though its op takes slopes.
_TORCH_FEATURES = tuple(each for each in SCORING if each != "softcap")


def _torch_requires(platform: Platform) -> Iterator[Rejection]:
    if platform.facts["fa2_torch_on_windows"]:
        yield Rejection("missing_kernels", "is not in torch's builds for Windows", "Choose another backend.")


def _torch_limits(setup: Setup) -> Iterator[Rejection | CallLimit]:
    spec, platform = setup.spec, setup.platform
    yield from declare_fa2.limits_of_any_build(setup)
    if spec.paged and Version(platform.version("torch") or "0").release < (2, 13):
        yield declined("form", f"a paged cache in torch {platform.torch}", "Upgrade torch to 2.13 or later.")
    if {"grad", "deterministic"} <= spec.features:
        yield declined("deterministic", "deterministic gradients, which follow a switch for the whole process")
    if "grad" in spec.needs and 192 < spec.head_size <= 224 and platform.sm in (86, 89, 120, 121):
        yield declined("head_size", "gradients for head sizes 200 to 224 on this card, which torch refuses too")


_TORCH = Variant(
    name="fa2_torch",
    provides="fa2",
    hardware=(declare_fa2.NVIDIA,),
    packages=(Package("torch", "2.13.0", ">=2.10", "torch"),),
    facts=(Fact("fa2_torch_on_windows", lambda: "yes" if sys.platform == "win32" else None),),
    requires=_torch_requires,
    capabilities=(
        Capability(forms=PACKED, dtypes=DTYPES, features=(*_TORCH_FEATURES, "dropout", "grad"), head_sizes=_SIZES),
        *declare_fa2.paged(declare_fa2.NVIDIA, 256, _TORCH_FEATURES),
    ),
    limits=_torch_limits,
    rank=_below(declare_fa2.rank, 1, "torch"),
    build="attn_backends.fa.from_torch:Torch2",
)

_VLLM_FILES = {"2": "_vllm_fa2_C*", "3": "_vllm_fa3_C*", "4": "cute/interface.py"}


def _vllm_lacks() -> str | None:
    """The generations that the installed vLLM has no files for, as in its builds for other devices."""
    found = importlib.util.find_spec("vllm")
    if found is None or found.origin is None:
        return None
    folder = Path(found.origin).with_name("vllm_flash_attn")
    return " ".join(generation for generation, files in _VLLM_FILES.items() if not any(folder.glob(files)))


def _from_vllm(
    generation: int,
    hardware: Hardware,
    capabilities: tuple[Capability, ...],
    limits: Callable[[Setup], Iterator[Rejection | Note | CallLimit]],
    rank: Callable[[Setup], Rank],
    *packages: Package,
) -> Variant:
    def requires(platform: Platform) -> Iterator[Rejection]:
        if str(generation) in (platform.facts["vllm_lacks_fa"] or ""):
            yield Rejection("missing_kernels", "is not in this build of vLLM", "Install vLLM's wheel for CUDA.")

    return Variant(
        name=f"fa{generation}_vllm",
        provides=f"fa{generation}",
        hardware=(hardware,),
        packages=(Package("vllm", "0.35.0", ">=0.35", "vllm.vllm_flash_attn", assumed=False), *packages),
        facts=(Fact("vllm_lacks_fa", _vllm_lacks),),
        requires=requires,
        capabilities=capabilities,
        limits=limits,
        # Last among the providers, because importing vLLM changes settings of torch's compiler.
        rank=_below(rank, 2, "vLLM"),
        build=f"attn_backends.fa.from_vllm:Vllm{generation}",
    )


_FORK3 = tuple(declare_fa3.capabilities(declare_fa3.HOPPER, "sinks"))
_VLLM2 = (
    Capability(forms="varlen", dtypes=DTYPES, features=(*SCORING, "alibi"), head_sizes=_SIZES),
    *declare_fa2.paged(declare_fa2.NVIDIA, 16),
)
_VLLM4_FEATURES = (*SCORING, "sinks", "head_size_v")
_VLLM4 = (
    Capability(forms=PACKED, dtypes=DTYPES, features=_VLLM4_FEATURES, head_sizes=range(8, 193, 8)),
    Capability(
        forms=PAGED,
        dtypes=DTYPES,
        features=_VLLM4_FEATURES,
        head_sizes=range(16, 193, 16),
        page_sizes=range(16, 65_537, 16),
        preferred_page_size=128,
        needs_zeroed=True,
    ),
)

_SGLANG = Variant(
    name="fa3_sglang",
    provides="fa3",
    hardware=(declare_fa3.HOPPER,),
    packages=(Package("sgl-fa3", "0.1.0.post1", ">=0.1,<0.2", "sgl_fa3", assumed=False),),
    capabilities=_FORK3,
    limits=declare_fa3.limits_of_any_build,
    rank=_below(declare_fa3.rank, 1, "SGLang"),
    build="attn_backends.fa.from_sglang:Sglang3",
)

VARIANTS = (
    _TORCH,
    _from_vllm(2, declare_fa2.NVIDIA, _VLLM2, declare_fa2.limits_of_any_build, declare_fa2.rank),
    _SGLANG,
    _from_vllm(3, declare_fa3.HOPPER, _FORK3, declare_fa3.limits_of_any_build, declare_fa3.rank),
    _from_vllm(
        4,
        Hardware("cuda", sm=(100, 103)),
        _VLLM4,
        declare_fa4.limits,
        declare_fa4.rank,
        Package("nvidia-cutlass-dsl", "4.9.0", module="vllm.vllm_flash_attn.cute.interface"),
    ),
)
