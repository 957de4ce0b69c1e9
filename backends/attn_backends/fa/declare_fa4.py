"""FlashAttention-4, which is Python and compiles each kernel on its first use."""

from collections.abc import Iterator

from attn_registry import Capability, Hardware, Note, Package, Platform, Rank, Rejection, Setup, Variant

from .._declining import declined
from .common import DTYPES, PACKED, PAGED, SCORING, shared_limits

_AMPERE, _HOPPER = Hardware("cuda", sm=(80, 86, 87, 89)), Hardware("cuda", sm=(90,))
_BLACKWELL, _THOR = Hardware("cuda", sm=(100, 103)), Hardware("cuda", sm=(110,))
_GEFORCE = Hardware("cuda", sm=(120, 121))
_FEATURES = (*SCORING, "sinks", "head_size_v")


def limits(setup: Setup) -> Iterator[Rejection | Note]:
    spec, major = setup.spec, (setup.platform.sm or 0) // 10
    sizes, grad = (spec.head_size, spec.head_size_v), "grad" in spec.needs
    yield from shared_limits(spec)
    if major in (10, 11) and max(sizes) > 128 and sizes not in ((192, 128), (256, 256)):
        yield declined("head_size", f"head sizes {sizes} on this card: above 128, only (192, 128) and (256, 256)")
    if grad and major == 9 and sizes[0] != sizes[1] and (spec.group_size > 1 or sizes != (192, 128)):
        yield declined(
            "head_size_v", f"gradients for head sizes {sizes} on SM90: only (192, 128) without grouped heads"
        )
    if grad and major == 12:
        for feature in sorted(spec.features & {"deterministic", "sinks"}):
            yield declined(feature, f"gradients together with '{feature}' on SM12x")
    yield Note("compiles", "compiles for seconds at each new range of sizes; warmup() does the usual ones ahead")


def rank(setup: Setup) -> Rank:
    major = (setup.platform.sm or 0) // 10
    if major in (10, 11):
        return Rank(80 if setup.spec.paged else 95, "written for Blackwell")
    if major == 9:
        return Rank(65 if setup.spec.paged else 85, "close to FlashAttention-3 on Hopper, but compiled on first use")
    return Rank(45 if setup.spec.paged else 55, "its kernels for this card are young, and do not split keys")


def _install(platform: Platform) -> str:
    extra = "[cu13]" if (platform.cuda or "").startswith("13") else ""
    # flash-attn 2 ships an obsolete copy of FA4's folder, and the later install overwrites the earlier.
    again = "--force-reinstall " if platform.version("flash-attn-4") else ""
    return f"pip install --pre {again}'flash-attn-4{extra}>=4.0.0b43', after any install of flash-attn"


def _paged(*hardware: Hardware, fp8: tuple[str, ...] = ()) -> Capability:
    return Capability(
        forms=PAGED,
        dtypes=DTYPES,
        features=(*_FEATURES, "tensor_scales") if fp8 else _FEATURES,
        head_sizes=range(16, 257, 16),
        hardware=hardware,
        # A page that is one tile is loaded by TMA.
        preferred_page_size=128,
        kv_dtypes=fp8,
        rounds_query=bool(fp8),
        needs_zeroed=True,
    )


VARIANT = Variant(
    name="fa4",
    aliases=("flash_attention_4",),
    hardware=(_AMPERE, _HOPPER, _BLACKWELL, _THOR, _GEFORCE),
    packages=(Package("flash-attn-4", "4.0.0b43", ">=4.0.0b43", "flash_attn.cute", _install),),
    capabilities=(
        Capability(
            forms=PACKED,
            dtypes=DTYPES,
            features=(*_FEATURES, "grad", "lse_grad"),
            head_sizes=range(8, 257, 8),
            hardware=(_HOPPER, _BLACKWELL, _THOR, _GEFORCE),
        ),
        Capability(forms=PACKED, dtypes=DTYPES, features=_FEATURES, head_sizes=range(8, 257, 8), hardware=(_AMPERE,)),
        _paged(_BLACKWELL, fp8=("fp8_e4m3", "fp8_e5m2")),
        _paged(_AMPERE, _HOPPER, _THOR, _GEFORCE),
    ),
    limits=limits,
    rank=rank,
    build="attn_backends.fa.fa4:Flash4",
)
