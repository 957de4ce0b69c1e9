"""FlashAttention-2, on NVIDIA cards from SM80 and on AMD Instinct."""

import os
from collections.abc import Collection, Iterator

from attn_registry import (
    CallLimit,
    Capability,
    Extent,
    Fact,
    Hardware,
    Package,
    Platform,
    Rank,
    Rejection,
    Setup,
    Spec,
    Variant,
)

from .._declining import declined, too_many_elements
from .common import DTYPES, PACKED, PAGED, ROCM_OFFSETS, SCORING, shared_limits

# Its default build has code for SM80, 90, 100 and 120, which also runs on later minor versions.
NVIDIA = Hardware("cuda", sm=(80, 86, 87, 89, 90, 100, 103, 120, 121))
_AMD = Hardware("rocm", archs=("gfx90a", "gfx942", "gfx950"))
_AMD_TRITON = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_WIDE_BACKWARD_BYTES = 144 * 1024


def paged(hardware: Hardware, step: int, features: Collection[str] = (*SCORING, "alibi")) -> Iterator[Capability]:
    for form in PAGED:
        yield Capability(
            forms=form,
            dtypes=DTYPES,
            features=features,
            # It would pad any other size, by copying the whole cache.
            head_sizes=range(8, 257, 8),
            hardware=(hardware,),
            page_sizes=range(step, 65_537, step),
            preferred_page_size=step,
            needs_zeroed=True,
            # To take out the rows without keys.
            needs_host_lengths=form == "prefill",
        )


def beyond_amd_triton(spec: Spec) -> list[str]:
    """What the Triton build for AMD cards would ignore, or get wrong."""
    return sorted(spec.features & {"window", "softcap", "lse"}) + (["paging"] if spec.paged else [])


def _limits(setup: Setup) -> Iterator[Rejection | CallLimit]:
    spec, platform = setup.spec, setup.platform
    if platform.facts["fa2_amd_triton"]:
        for what in beyond_amd_triton(spec):
            yield declined("build", f"{what} in its Triton build", f"Unset {_AMD_TRITON}, or choose another backend.")
    elif platform.kind == "rocm" and spec.softcap:
        yield declined("softcap", "a soft cap on ROCm, where its kernels ignore one")
    if platform.kind == "rocm" and spec.dropout and "cuda_graph" in spec.needs:
        yield declined("cuda_graph", "dropout in a graph on ROCm, where it draws its seed on the default stream")
    if platform.kind == "rocm" and not spec.paged:
        yield too_many_elements(spec, ROCM_OFFSETS)
    yield from limits_of_any_build(setup)


def limits_of_any_build(setup: Setup) -> Iterator[Rejection | CallLimit]:
    spec, platform, features = setup.spec, setup.platform, setup.spec.features
    yield from shared_limits(spec)
    if spec.dropout and spec.softcap:
        yield declined("dropout", "dropout together with a soft cap")
    if spec.dropout and "lse" in features:
        yield declined("lse", "the log-sum-exp together with dropout: it would also store every weight")
    if {"alibi", "lse"} <= features:
        yield declined("lse", "the log-sum-exp together with ALiBi, whose bias it shifts")
    room = platform.shared_memory_bytes or 0
    if spec.dropout and "grad" in features and spec.head_size > 192 and room < _WIDE_BACKWARD_BYTES:
        message = (
            f"needs {_WIDE_BACKWARD_BYTES:,} B of shared memory for gradients with dropout above head size 192, "
            f"found {room:,}"
        )
        yield Rejection("shared_memory", message, "Set dropout to 0, or choose another backend.")
    if "noncausal_window" in features and spec.form != "decode":
        right = spec.reach[1]

        def misplaced(extent: Extent) -> bool:
            # It rewrites a right side that covers all keys to their number, which is too little for such rows.
            rewritten = right is None or right >= max(extent.kv_lens, default=0)
            if extent.bounds_only:
                return rewritten and max(extent.q_lens, default=0) > 1
            return rewritten and any(
                q_len > kv_len > 0 for q_len, kv_len in zip(extent.q_lens, extent.kv_lens, strict=True)
            )

        yield CallLimit("window", "takes no more queries than keys under a window that is open to the right", misplaced)


def rank(setup: Setup) -> Rank:
    sm = setup.platform.sm
    if setup.spec.paged:
        return Rank(60, "a vendor's paged kernel, though an old one")
    if sm is not None and 90 <= sm < 120:
        return Rank(60, "written for Ampere, so about half as fast here as later generations")
    return Rank(80, "the generation that is tuned for this kind of card")


def _install(platform: Platform) -> str:
    target = f"GPU_ARCHS={platform.arch} " if platform.arch else ""
    return f"pip install ninja packaging psutil wheel && {target}pip install --no-build-isolation flash-attn"


VARIANT = Variant(
    name="fa2",
    aliases=("flash_attention_2",),
    hardware=(NVIDIA, _AMD),
    # With FA4 alone, `flash_attn` imports too, as an empty namespace.
    packages=(Package("flash-attn", "2.8.3.post2", ">=2.8,<3", "flash_attn.flash_attn_interface", _install),),
    facts=(Fact("fa2_amd_triton", lambda: "on" if os.environ.get(_AMD_TRITON) == "TRUE" else None),),
    capabilities=(
        Capability(
            forms=PACKED, dtypes=DTYPES, features=(*SCORING, "alibi", "dropout", "grad"), head_sizes=range(1, 257)
        ),
        *paged(NVIDIA, 256),
        *paged(_AMD, 128),
    ),
    limits=_limits,
    rank=rank,
    build="attn_backends.fa.fa2:Upstream2",
)
