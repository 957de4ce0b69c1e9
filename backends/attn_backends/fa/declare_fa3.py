"""FlashAttention-3. Its version stays 3.0.0 whatever was built, so the installed files say what it can do."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from attn_registry import Capability, Fact, Hardware, Package, Platform, Rank, Rejection, Setup, Spec, Variant

from .._declining import declined
from .common import DTYPES, PACKED, PAGED, SCORING, shared_limits

#: Upstream's own build, and a forward-only repackaging. Each has an interface and a record of its build flags.
MODULES = {"flash_attn_interface": "flash_attn_config", "fa3_fwd_interface": "fa3_fwd_config"}

# Its host code lets SM100 through, but holds no kernel for it.
_HOPPER, _AMPERE = Hardware("cuda", sm=(90,), cuda=">=12.3"), Hardware("cuda", sm=(80, 86, 87, 89))
_SIZES = range(8, 257, 8)
_REBUILD = "Build it without that FLASH_ATTENTION_DISABLE switch, or choose another backend."


def _source(module: str) -> str | None:
    found = importlib.util.find_spec(module)
    return Path(found.origin).read_text(encoding="utf-8") if found and found.origin else None


def _left_out() -> str | None:
    """The features that the installed build lacks, by the names of its flags."""
    for interface, config in MODULES.items():
        if (code := _source(interface)) is not None:
            flags = re.findall(r"DISABLE_(\w+)['\"]: *True", _source(config) or "")
            # As a parameter: old builds have the word in their docstrings too.
            has_lse = re.search(r"return_attn_probs(: bool)? ?= ?False", code)
            return " ".join(flags + ([] if has_lse else ["LSE"]))
    return None


def _flags_needed(spec: Spec) -> dict[str, bool]:
    return {
        "BACKWARD": "grad" in spec.needs,
        "PAGEDKV": spec.paged,
        "VARLEN": spec.form != "dense",
        "LOCAL": spec.window is not None,
        "SOFTCAP": spec.softcap is not None,
        "FP16": spec.dtype == "float16" and not spec.kv_dtype,
        "FP8": spec.kv_dtype is not None,
        "HDIMDIFF64": spec.head_size != spec.head_size_v and spec.head_size <= 64,
        "HDIMDIFF192": spec.head_size != spec.head_size_v and spec.head_size > 64,
    }


def _requires(platform: Platform) -> Iterator[Rejection]:
    if platform.sm != 90 and "SM8x" in (platform.facts["fa3_left_out"] or ""):
        yield Rejection("missing_kernels", "was built without its kernels for SM80 to 89", _REBUILD)


def _limits(setup: Setup) -> Iterator[Rejection]:
    spec, left_out = setup.spec, (setup.platform.facts["fa3_left_out"] or "").split()
    size, size_v, grad = spec.head_size, spec.head_size_v, "grad" in spec.needs
    yield from shared_limits(spec)
    for flag in (flag for flag, needed in _flags_needed(spec).items() if needed and flag in left_out):
        yield Rejection("build", f"was built without {flag}, which this layer needs", _REBUILD)
    if all(f"HDIM{built}" in left_out for built in (64, 96, 128, 192, 256) if built >= size):
        yield Rejection("build", f"was built without a kernel for head size {size}", _REBUILD)
    if "LSE" in left_out and "lse" in spec.needs and not spec.paged:
        yield declined("lse", "the log-sum-exp in this old build", "Build a newer commit.")

    narrower_v, wider_v = 128 < size <= 192 and 96 < size_v <= 128, size <= 64 and size_v > size and not spec.kv_dtype
    if size != size_v and not (narrower_v or (wider_v and not grad)):
        pairs = "136 to 192 with 104 to 128, or up to 64 with a larger one and no gradients"
        yield declined("head_size_v", f"head size {size} with V size {size_v}: only {pairs}")
    if grad and "deterministic" in spec.needs and size > 192:
        yield declined("deterministic", "deterministic gradients above head size 192")


def _rank(setup: Setup) -> Rank:
    if setup.platform.sm == 90:
        return Rank(95, "written for Hopper, and SGLang's default there")
    return Rank(70, "on Ampere it is level with FlashAttention-2, and takes any page size")


def _install(platform: Platform) -> str:
    source = "git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper"
    return f"pip install ninja packaging wheel && pip install --no-build-isolation '{source}'"


def _capabilities(hardware: Hardware, *more: str, fp8: tuple[str, ...] = ()) -> tuple[Capability, ...]:
    here, features = (hardware,), (*SCORING, *more)
    return (
        Capability(forms=PACKED, dtypes=DTYPES, features=(*features, "grad"), head_sizes=_SIZES, hardware=here),
        Capability(
            forms=PAGED,
            dtypes=DTYPES,
            features=features,
            head_sizes=_SIZES,
            hardware=here,
            kv_dtypes=fp8,
            rounds_query=bool(fp8),
            needs_zeroed=True,
        ),
    )


VARIANT = Variant(
    name="fa3",
    aliases=("flash_attention_3",),
    hardware=(_AMPERE, _HOPPER),
    packages=(Package("flash_attn_3", "3.0.0", install=_install, also_named=("fa3-fwd",)),),
    facts=(Fact("fa3_left_out", _left_out, ""),),
    requires=_requires,
    capabilities=(*_capabilities(_HOPPER, "head_size_v", fp8=("fp8_e4m3",)), *_capabilities(_AMPERE)),
    limits=_limits,
    rank=_rank,
    build="attn_backends.fa.fa3:Flash3",
)
