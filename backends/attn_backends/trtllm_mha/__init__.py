"""trtllm_mha: TensorRT-LLM's kernels, as FlashInfer ships them.

Where it has no kernel, one of them launches nothing and raises nothing. So these are strict allow-lists.
"""

import math
from collections.abc import Iterator

from attn_registry import (
    Backend,
    CallLimit,
    Capability,
    Extent,
    Fact,
    Hardware,
    Note,
    Option,
    Platform,
    Rank,
    Rejection,
    Setup,
    Variant,
    hookimpl,
)

from .. import _flashinfer_package as package
from .._declining import LATENT_SIZES, declined, other_than_deepseek

_HOPPER = Hardware("cuda", sm=(90,))
_GEFORCE = (Hardware("cuda", sm=(120,), cuda=">=12.8"), Hardware("cuda", sm=(121,), cuda=">=12.9"))
_DTYPES = ("float16", "bfloat16")
_PAGES = (16, 32, 64, 128)
# No ALiBi: fmha_v2 has it, but with fixed slopes.
_SCORING = ("causal", "gqa", "window", "sinks")


def skip_softmax(setup: Setup) -> float | None:
    """The factor for this layer's phase, if that is on."""
    factor: float = setup.options["skip_softmax_decode" if setup.spec.form == "decode" else "skip_softmax_prefill"]
    return factor or None


def _factor(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"it must be a number of at least 0, not {value!r}")
    return float(value)


def _no_skipping(where: str) -> Rejection:
    return declined("skip_softmax", f"skip-softmax {where}", "Set that option to 0.")


def _limits(setup: Setup) -> Iterator[Note]:
    if factor := skip_softmax(setup):
        yield Note("approximate", f"skip-softmax leaves out blocks whose weights are below {factor:g} over the length")
    yield package.first_use(setup.platform)


def _paged(form: str, features: tuple[str, ...], sizes: range | tuple[int, ...], **fields: object) -> Capability:
    defaults = {"dtypes": _DTYPES, "page_sizes": _PAGES, "preferred_page_size": 64, "needs_zeroed": True}
    defaults |= {"needs_host_lengths": True}
    return Capability(forms=form, features=(*features, "cuda_graph"), head_sizes=sizes, **defaults | fields)  # type: ignore[arg-type]


# trtllm-gen, on SM10x. Its kernels are downloads, so only the shapes that upstream tests are listed.


def _gen_requires(platform: Platform) -> Iterator[Rejection]:
    if platform.facts["flashinfer_cubins"] is None:
        message = "has none of its kernels, and FLASHINFER_NO_DOWNLOAD forbids fetching them"
        yield Rejection("missing_kernels", message, package.DOWNLOAD)


def _gen_limits(setup: Setup) -> Iterator[Rejection | Note | CallLimit]:
    spec, sizes, skipping = setup.spec, (setup.spec.head_size, setup.spec.head_size_v), skip_softmax(setup)
    if not spec.paged and sizes not in ((128, 128), (256, 256), (192, 128)):
        yield declined("head_size", f"head sizes {sizes} without a cache, only (128, 128), (256, 256) and (192, 128)")
    yield from other_than_deepseek(spec)
    if "tensor_scales" in spec.needs and not spec.latent:
        yield declined("tensor_scales", "a scale for each KV head, so it takes tensors only on a latent cache")
    if spec.latent and spec.num_heads > 64 and spec.num_heads != 128:
        yield declined("gqa", f"{spec.num_heads} heads on a latent cache, only up to 64, or 128")
    elif spec.latent and skipping:
        yield _no_skipping("on a latent cache")
    # In decode a group shares one tile, and every query type has tiles of 8 and 16.
    elif spec.form == "decode" and not spec.latent and spec.group_size > 16:
        yield declined("gqa", f"groups of {spec.group_size} heads in decode, only up to 16")
    if spec.group_size == 1 and (spec.page_size or 0) >= 128:
        yield declined("page_size", f"pages of {spec.page_size} without grouped heads", "Use pages of 16, 32 or 64.")
    elif spec.group_size == 1 and spec.paged and spec.page_size is None:
        yield CallLimit(
            "page_size", "takes pages below 128 without grouped heads", lambda each: (each.page_size or 0) >= 128
        )
    if spec.form == "prefill" and "noncausal_window" in spec.features and None in spec.reach:
        yield declined("noncausal_window", "a window with one open side and no causal rule")
    if skipping and spec.form == "decode" and spec.kv_dtype and spec.dtype == "bfloat16":
        yield _no_skipping("with a bfloat16 query on an fp8 cache")
    if "lse" in spec.needs:
        if skipping or "sinks" in spec.needs:
            yield declined("lse", "the log-sum-exp together with sinks or skip-softmax")
        room: int = (setup.options["workspace_mib"] - 1) << 20

        def too_large(extent: Extent) -> bool:
            return 8 * spec.num_heads * len(extent.q_lens) * -(-max(extent.q_lens, default=0) // 256) * 256 > room

        yield CallLimit("workspace", "gives the log-sum-exp only for batches that fit its workspace_mib", too_large)
    if setup.platform.facts["flashinfer_cubins"] != "installed":
        yield Note("downloads", f"fetches kernels from the network at its first call. {package.DOWNLOAD}")


def _gen_rank(setup: Setup) -> Rank:
    if not setup.spec.paged:
        return Rank(6 if setup.spec.form == "dense" else 42, "made for caches")
    if setup.platform.facts["flashinfer_cubins"] != "installed":
        return Rank(35, "its kernels have yet to be downloaded")
    return Rank(95, "NVIDIA's kernels for this card, and SGLang's default there")


_GEN_PAGED = {"page_sizes": (*_PAGES, 256, 512, 1024), "kv_dtypes": ("fp8_e4m3",)}
_GEN_FEATURES, _GEN_SIZES = (*_SCORING, "lse", "noncausal_window"), (64, 128, 256, 512)
_GEN = Variant(
    name="trtllm_gen",
    hardware=(Hardware("cuda", sm=(100, 103), cuda=">=12.8"),),
    requires=_gen_requires,
    capabilities=(
        Capability(
            forms=("dense", "varlen"),
            dtypes=_DTYPES,
            features=(*_SCORING, "lse", "head_size_v"),
            head_sizes=(128, 192, 256),
            needs_host_lengths=True,
        ),
        _paged("prefill", _GEN_FEATURES, _GEN_SIZES, rounds_query=True, **_GEN_PAGED),
        _paged("decode", _GEN_FEATURES, _GEN_SIZES, dtypes=("bfloat16",), **_GEN_PAGED),
        _paged("decode", _GEN_FEATURES, _GEN_SIZES, dtypes=("float16",), rounds_query=True, **_GEN_PAGED),
        _paged(
            "decode",
            ("latent", "causal", "gqa", "head_size_v", "lse", "tensor_scales"),
            LATENT_SIZES,
            dtypes=("bfloat16",),
            page_sizes=(32, 64),
            kv_dtypes=("fp8_e4m3",),
            rounds_query=True,
        ),
    ),
    limits=_gen_limits,
    rank=_gen_rank,
    build="attn_backends.trtllm_mha.kernels:Gen",
)


# XQA: decode on SM90 and SM12x.


def _xqa_limits(setup: Setup) -> Iterator[Rejection]:
    spec = setup.spec
    if spec.group_size > (most := 32 if spec.head_size <= 256 else 16):
        yield declined("gqa", f"groups of {spec.group_size} heads, only up to {most}")
    if spec.kv_dtype and spec.head_size not in (64, 128, 256):
        yield declined("head_size", f"head size {spec.head_size} with an fp8 cache, only 64, 128 or 256")
    if skip_softmax(setup):
        yield _no_skipping("in decode on this card")


_XQA_FEATURES, _XQA_SIZES = (*_SCORING, "noncausal_window"), (*range(16, 257, 16), 512)
# It counts strides in whole heads, and takes K's for V.
_XQA_CACHE = {"kv_dtypes": ("fp8_e4m3",), "cache_orders": ("nhd", "hnd", "stacked_nhd", "stacked_hnd")}
_XQA = Variant(
    name="xqa",
    hardware=(_HOPPER, *_GEFORCE),
    capabilities=(
        # Hopper's kernel for an fp8 cache converts the query itself.
        _paged("decode", _XQA_FEATURES, _XQA_SIZES, hardware=(_HOPPER,), rounds_query=True, **_XQA_CACHE),
        _paged("decode", _XQA_FEATURES, _XQA_SIZES, hardware=_GEFORCE, **_XQA_CACHE),
    ),
    limits=_xqa_limits,
    rank=Rank(42, "no runner's default on this card"),
    build="attn_backends.trtllm_mha.kernels:Xqa",
)


# fmha_v2: everything else on SM90 and SM12x.


def _fmha_requires(platform: Platform) -> Iterator[Rejection]:
    """FlashInfer's prebuilt kernels leave these out."""
    if platform.facts["flashinfer_fmha_v2_built"]:
        return
    if obstacle := package.compile_obstacle(platform):
        hint = "Install the CUDA toolkit and ninja."
        yield Rejection("missing_compiler", f"is never prebuilt, and cannot be compiled: {obstacle}", hint)
    elif not platform.facts["flashinfer_cublas_headers"]:
        hint = "Install cuBLAS's development files into the CUDA toolkit."
        yield Rejection("missing_headers", "needs cublasLt.h to compile, and the CUDA toolkit has none", hint)


def _fmha_limits(setup: Setup) -> Iterator[Rejection | Note]:
    spec = setup.spec
    if skip_softmax(setup) and setup.platform.sm != 90:
        yield _no_skipping("on SM12x")
    if spec.kv_dtype and spec.window:
        yield declined("window", "a window on an fp8 cache, which has hung")
    if spec.dtype == "float16" and not spec.kv_dtype:
        yield Note("half_sums", "sums float16 products in float16; bfloat16 is summed in float32")


def _fmha(hardware: tuple[Hardware, ...], sizes: tuple[int, ...], fp8: tuple[str, ...]) -> tuple[Capability, ...]:
    features = (*_SCORING, "softcap")
    # It ignores strides, and finds V from the address of K.
    cache = {"cache_orders": ("stacked_nhd", "stacked_hnd"), "kv_dtypes": fp8, "rounds_query": bool(fp8)}
    return (
        Capability(
            forms=("dense", "varlen"),
            dtypes=_DTYPES,
            features=features,
            head_sizes=sizes,
            hardware=hardware,
            needs_host_lengths=True,
        ),
        _paged("prefill", features, sizes, hardware=hardware, **cache),
    )


_FMHA = Variant(
    name="fmha_v2",
    hardware=(_HOPPER, *_GEFORCE),
    facts=(Fact("flashinfer_fmha_v2_built", lambda: "yes" if package.was_built("trtllm_fmha_v2*") else None),),
    requires=_fmha_requires,
    capabilities=(
        *_fmha((_HOPPER,), (32, 40, 48, 64, 80, 96, 104, 128, 160, 192, 256), ("fp8_e4m3",)),
        *_fmha(_GEFORCE, (64, 128, 256, 512), ()),
    ),
    limits=_fmha_limits,
    # By name only: it takes a cache of its own kind, and compiles up to 134 files.
    rank=lambda setup: None,
    build="attn_backends.trtllm_mha.kernels:FmhaV2",
)


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="trtllm_mha",
        aliases=("trtllm",),
        contract=3,
        summary="TensorRT-LLM's kernels, from the FlashInfer package",
        packages=package.PACKAGES,
        facts=package.FACTS,
        requires=package.requires,
        options=(
            Option("skip_softmax_prefill", _factor, default=0.0),
            Option("skip_softmax_decode", _factor, default=0.0),
            Option("workspace_mib", package.workspace_mib, default=512),
        ),
        limits=_limits,
        variants=(_GEN, _XQA, _FMHA),
    )
