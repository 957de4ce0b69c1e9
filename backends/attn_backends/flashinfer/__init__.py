"""flashinfer: FlashInfer's own kernels, which plan each step once for all layers."""

from collections.abc import Iterator

from packaging.version import Version

from attn_registry import (
    Backend,
    CallLimit,
    Capability,
    Extent,
    Hardware,
    Note,
    Option,
    Platform,
    Rank,
    Rejection,
    Setup,
    hookimpl,
)

from .. import _flashinfer_package as package
from .._declining import LATENT_SIZES, declined, other_than_deepseek, too_many_elements

_DTYPES = ("float16", "bfloat16")
_SIZES = (64, 128, 256, 512)
# No ALiBi: its slopes are fixed. And a window needs the causal rule, without which it has given wrong results.
_SCORING = ("causal", "gqa", "window", "softcap", "sinks", "lse", "deterministic")
_LONGEST_ITEM = 65_535
#: Its offsets into q, the output and packed keys are unsigned 32-bit numbers.
OFFSETS = 2**32 - 1


def _paged(form: str, *features: str) -> Capability:
    return Capability(
        forms=form,
        dtypes=_DTYPES,
        features=(*_SCORING, "cuda_graph", *features),
        head_sizes=_SIZES,
        kv_dtypes=("fp8_e4m3", "fp8_e5m2"),
        needs_zeroed=True,
        needs_host_lengths=True,
    )


def _latent(*hardware: Hardware, fp8: tuple[str, ...] = ()) -> Capability:
    return Capability(
        forms="decode",
        dtypes=_DTYPES,
        features=("latent", "causal", "gqa", "head_size_v", "sinks", "lse", "deterministic", "cuda_graph"),
        head_sizes=LATENT_SIZES,
        hardware=hardware,
        kv_dtypes=fp8,
        needs_zeroed=True,
        needs_host_lengths=True,
    )


def is_hopper(platform: Platform) -> bool:
    return platform.sm == 90 and Version(platform.cuda or "0").release >= (12, 3)


def has_fa3_kernels(setup: Setup) -> bool:
    spec = setup.spec
    return is_hopper(setup.platform) and spec.form != "decode" and not spec.kv_dtype and spec.head_size <= 256


def _limits(setup: Setup) -> Iterator[Rejection | Note | CallLimit]:
    spec, sizes = setup.spec, (setup.spec.head_size, setup.spec.head_size_v)
    if setup.platform.sm == 75:
        if spec.dtype == "bfloat16":
            yield declined("dtype", "bfloat16 on SM75, which has no such type", "Use float16.")
        if spec.head_size > 256:
            yield declined("head_size", f"head size {spec.head_size} on SM75, only up to 256")
        yield Note("sm75", "vLLM turns FlashInfer off on SM75 after a report of faults; verify=True checks it here")
    if spec.latent or LATENT_SIZES[0] in sizes:
        yield from other_than_deepseek(spec)
        if spec.kv_dtype and spec.dtype != "bfloat16":
            yield declined("kv_dtype", f"a latent fp8 cache under a {spec.dtype} query", "Use bfloat16.")
    elif sizes != (192, 128) and (sizes[0] != sizes[1] or sizes[0] == 192):
        yield declined("head_size_v", f"head sizes {sizes}: the only unequal pair is (192, 128), and 192 needs it")
    if not spec.paged:
        yield too_many_elements(spec, OFFSETS)
    if "tree" in spec.needs:
        yield CallLimit("tree", "builds a mask for a step with a tree, of under 2^28 scores", _large_tree)
    if "mask" in spec.needs:
        yield CallLimit("mask", "takes only boolean masks that all heads share, of under 2^31 scores", _unfit_mask)
    if "multi_item" in spec.needs:
        for feature in sorted(spec.features & {"window", "cuda_graph"}):
            yield declined(feature, f"multi-item scoring together with '{feature}'")
        yield CallLimit("item_length", f"takes items of up to {_LONGEST_ITEM:,} tokens", _long_item)
    yield package.first_use(setup.platform)


def _unfit_mask(extent: Extent) -> bool:
    if extent.mask_shape is None:
        return False
    return (
        extent.additive_mask or extent.mask_shape[1] > 1 or sum(extent.q_lens) * max(extent.kv_lens, default=0) >= 2**31
    )


def _large_tree(extent: Extent) -> bool:
    scores = sum(q_len * kv_len for q_len, kv_len in zip(extent.q_lens, extent.kv_lens, strict=True))
    # In a graph plan a step of chains has a mask too, and upstream counts its bits in 32 of them.
    return scores >= (2**28 if extent.tree else 2**31)


def _long_item(extent: Extent) -> bool:
    requests = zip(extent.delimiters or (), extent.kv_lens, strict=False)
    spans = (zip(starts, (*starts[1:], length), strict=False) for starts, length in requests)
    return any(end - start - 1 > _LONGEST_ITEM for each in spans for start, end in each)


def _rank(setup: Setup) -> Rank:
    spec, sm = setup.spec, setup.platform.sm or 0
    if spec.form == "dense":
        return Rank(7, "it plans anew for each dense shape")
    if spec.form == "varlen":
        return Rank(40, "made for caches; others need no plan for packed sequences")
    if "sinks" in spec.needs:
        return Rank(45, "sinks cost it a second pass, and SGLang prefers triton for them")
    if 90 <= sm < 120:
        return Rank(75, "the second choice where kernels exist for this very card")
    return Rank(90, "SGLang's default for this card")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="flashinfer",
        aliases=("flashinfer_fa2",),
        summary="FlashInfer; fp8 caches, any page size, multi-item scoring",
        contract=3,
        hardware=(
            Hardware("cuda", sm=(75, 80, 86, 87, 89, 90, 100, 103, 110)),
            Hardware("cuda", sm=(120,), cuda=">=12.8"),
            Hardware("cuda", sm=(121,), cuda=">=12.9"),
        ),
        packages=package.PACKAGES,
        facts=package.FACTS,
        requires=package.requires,
        capabilities=(
            Capability(
                forms="dense", dtypes=_DTYPES, head_sizes=(*_SIZES, 192), features=(*_SCORING, "head_size_v", "mask")
            ),
            Capability(
                forms="varlen",
                dtypes=_DTYPES,
                head_sizes=(*_SIZES, 192),
                features=(*_SCORING, "head_size_v"),
                needs_host_lengths=True,
            ),
            _paged("prefill", "multi_item", "tree"),
            _paged("decode", "noncausal_window"),
            _latent(Hardware("cuda", sm=(90,)), fp8=("fp8_e4m3",)),
            _latent(Hardware("cuda", sm=(80, 86, 87, 89, 100, 103, 110, 120, 121))),
        ),
        options=(Option("workspace_mib", package.workspace_mib, default=384),),
        limits=_limits,
        rank=_rank,
        build="attn_backends.flashinfer.kernels:build",
    )
