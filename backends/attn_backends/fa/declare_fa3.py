"""FlashAttention-3. Its version stays 3.0.0 whatever was built, so the installed files say what it can do."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from attn_registry import Capability, Fact, Hardware, Package, Platform, Rank, Rejection, Setup, Spec, Variant

from .._declining import LATENT_SIZES, declined, other_than_deepseek
from .common import DTYPES, PACKED, PAGED, SCORING, shared_limits

#: Upstream's own build, and a forward-only repackaging. Each has an interface and a record of its build flags.
MODULES = {"flash_attn_interface": "flash_attn_config", "fa3_fwd_interface": "fa3_fwd_config"}

# Its host code lets SM100 through, but holds no kernel for it.
HOPPER, _AMPERE = Hardware("cuda", sm=(90,), cuda=">=12.3"), Hardware("cuda", sm=(80, 86, 87, 89))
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


def _kernel_size(spec: Spec) -> int:
    """Of a latent cache, only the columns past V count as K."""
    return spec.head_size - spec.head_size_v if spec.latent else spec.head_size


def _flags_needed(spec: Spec) -> dict[str, bool]:
    return {
        "BACKWARD": "grad" in spec.needs,
        "PAGEDKV": spec.paged,
        "VARLEN": spec.form != "dense",
        "LOCAL": spec.window is not None,
        "SOFTCAP": spec.softcap is not None,
        "FP16": spec.dtype == "float16" and not spec.kv_dtype,
        "FP8": spec.kv_dtype is not None,
        "HDIMDIFF64": spec.head_size != spec.head_size_v and _kernel_size(spec) <= 64,
        "HDIMDIFF192": spec.head_size != spec.head_size_v and _kernel_size(spec) > 64,
    }


def _requires(platform: Platform) -> Iterator[Rejection]:
    if platform.sm != 90 and "SM8x" in (platform.facts["fa3_left_out"] or ""):
        yield Rejection("missing_kernels", "was built without its kernels for SM80 to 89", _REBUILD)


def _limits(setup: Setup) -> Iterator[Rejection]:
    spec, left_out = setup.spec, (setup.platform.facts["fa3_left_out"] or "").split()
    size = _kernel_size(spec)
    for flag in (flag for flag, needed in _flags_needed(spec).items() if needed and flag in left_out):
        yield Rejection("build", f"was built without {flag}, which this layer needs", _REBUILD)
    if all(f"HDIM{built}" in left_out for built in (64, 96, 128, 192, 256) if built >= size):
        yield Rejection("build", f"was built without a kernel for head size {size}", _REBUILD)
    if "LSE" in left_out and "lse" in spec.needs and not spec.paged:
        yield declined("lse", "the log-sum-exp in this old build", "Build a newer commit.")
    yield from limits_of_any_build(setup)


def limits_of_any_build(setup: Setup) -> Iterator[Rejection]:
    spec = setup.spec
    size, size_v, grad = spec.head_size, spec.head_size_v, "grad" in spec.needs
    yield from shared_limits(spec)
    yield from other_than_deepseek(spec)
    if spec.latent:
        return
    if size == size_v == LATENT_SIZES[1]:
        yield declined("head_size", f"head size {size}, only up to 256")
    narrower_v, wider_v = 128 < size <= 192 and 96 < size_v <= 128, size <= 64 and size_v > size and not spec.kv_dtype
    if size != size_v and not (narrower_v or (wider_v and not grad)):
        pairs = "136 to 192 with 104 to 128, or up to 64 with a larger one and no gradients"
        yield declined("head_size_v", f"head size {size} with V size {size_v}: only {pairs}")
    elif spec.paged and size <= 64 < size_v <= 192:
        # Its host code sizes the pages for tiles of 128 keys, and the kernel has tiles of 96.
        yield declined("head_size_v", f"head size {size} with V size {size_v} on a cache, which it misreads")
    if grad and "deterministic" in spec.needs and (size > 192 or setup.platform.sm != 90):
        yield declined("deterministic", "deterministic gradients above head size 192, or before SM90")


def rank(setup: Setup) -> Rank:
    if setup.platform.sm == 90:
        return Rank(95, "written for Hopper, and SGLang's default there")
    return Rank(70, "on Ampere it is level with FlashAttention-2, and takes any page size")


def _install(platform: Platform) -> str:
    source = "git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper"
    return f"pip install ninja packaging wheel && pip install --no-build-isolation '{source}'"


def capabilities(hardware: Hardware, *more: str) -> Iterator[Capability]:
    """`more` is what this build has beyond the others: "grad" or "sinks"."""
    here, hopper = (hardware,), hardware is HOPPER
    features = (*SCORING, *more, *(["head_size_v"] if hopper else []))
    yield Capability(forms=PACKED, dtypes=DTYPES, features=features, head_sizes=_SIZES, hardware=here)
    yield Capability(
        forms=PAGED,
        dtypes=DTYPES,
        features={*features, *(["tensor_scales"] if hopper else [])} - {"grad"},
        head_sizes=_SIZES,
        hardware=here,
        kv_dtypes=("fp8_e4m3",) if hopper else (),
        rounds_query=hopper,
        needs_zeroed=True,
    )
    if hopper:
        yield Capability(
            forms=PAGED,
            dtypes=DTYPES,
            features={*features, "latent"} - {"grad", "window", "noncausal_window"},
            head_sizes=LATENT_SIZES,
            hardware=here,
            needs_zeroed=True,
        )


VARIANT = Variant(
    name="fa3",
    aliases=("flash_attention_3",),
    hardware=(_AMPERE, HOPPER),
    packages=(Package("flash_attn_3", "3.0.0", install=_install, also_named=("fa3-fwd",)),),
    facts=(Fact("fa3_left_out", _left_out, ""),),
    requires=_requires,
    capabilities=(*capabilities(HOPPER, "grad"), *capabilities(_AMPERE, "grad")),
    limits=_limits,
    rank=rank,
    build="attn_backends.fa.fa3:Upstream3",
)
