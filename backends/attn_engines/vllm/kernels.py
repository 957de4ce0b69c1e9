"""vLLM's own attention backends: what their declarations and constructors take."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from attn_registry import Hardware, Rejection
from attn_registry._data.text import listed
from attn_registry._deploy.kernels import HALF, Kernel, sm
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer

from .flags import PER_TOKEN, entries
from .needs import NEEDS, batch_invariant, mm_prefix, needs_of

ADAPTER = "CUSTOM"
#: vLLM has them, mostly for single models or devices, and there are no rules for them here.
UNMODELLED = """
    AMX_MLA B12X CPU_ATTN CPU_MLA CUTLASS_MSA FLASHINFER_MLA_SPARSE_DSV4 FLASHINFER_MLA_SPARSE_DSV41 FLASHINFER_TS
    FLASHMLA_MEGA_ATTN_DSV41 FLASHMLA_SPARSE_DSV4 FLASHMLA_SPARSE_DSV41 FLASH_ATTN_DIFFKV HPC_ATTN
    KIMI_K3_KV_BALANCED_MLA MINIMAX_M3_SPARSE NEMOTRON_SHORTCUT_SDSA NO_ATTENTION ROCM_FLASHMLA_SPARSE_DSV4
    ROCM_FLASHMLA_SPARSE_DSV41 ROCM_OCTAVE ROCM_RDNA_ATTN ROCM_SEGMENTED_ATTN STEP5_DSA TRITON_ATTN_DIFFKV TRITON_MSA
    TURBOQUANT ULTRAQUANT XPU_MLA_SPARSE
""".split()  # noqa: SIM905
#: A block size must be a multiple of this.
BLOCKS: dict[str, int] = {}

_E4M3 = ("fp8", "fp8_e4m3")
_FP8 = (*_E4M3, "fp8_e5m2")
_FLOATS = (*HALF, "float32")
_GPUS = ("cuda", "rocm")
_FROM_SM80 = (sm(8, 9, 10, 11, 12),)
_CDNA3 = (Hardware("rocm", archs=("gfx942", "gfx950", "gfx1250")),)
_Limits = Callable[[Launch, Layer], Iterator[str]]


def _kernel(name: str, block: int, offers: str, more: _Limits | None = None, **fields: Any) -> Kernel:
    """`offers` are among `NEEDS`. `more` gives further reasons against it."""

    def limits(launch: Launch, layer: Layer) -> Iterator[Rejection]:
        if (size := launch.settings["block_size"]) and size % block:
            yield Rejection("block_size", f"takes a block size that is a multiple of {block}, not {size}")
        for need in needs_of(launch, layer):
            if need not in offers.split():
                yield Rejection(need, f"does not implement {NEEDS[need]}")
        yield from (Rejection("limit", each) for each in (more(launch, layer) if more else ()))

    BLOCKS[name] = block
    return Kernel(name, limits=limits, **fields)


def _cache(launch: Launch) -> str:
    return str(launch.settings["kv_cache_dtype"])


def flash_attention_version(launch: Launch, layer: Layer | None) -> int | None:
    """Without a layer, the one that vLLM asks about features. None if that version does not run here."""
    family, size = launch.family, layer.spec.head_size if layer else 0
    version = launch.settings["flash_attn_version"] or {9: 3, 10: 4}.get(family, 2)
    if version == 3 and (family >= 10 or (family == 9 and size > 256)):
        version = 4 if family < 12 else 2
    if version == 4 and (batch_invariant(launch) or (family >= 10 and size > 128 and size != 256)):
        version = 2
    return int(version) if family in {2: range(8, 13), 3: (9,), 4: (9, 10, 11)}.get(version, ()) else None


def _flash_attention(launch: Launch, layer: Layer, *, spans: bool = True) -> Iterator[str]:
    size, family, fp8 = layer.spec.head_size, launch.family, _cache(launch) in _E4M3
    general, own = flash_attention_version(launch, None), flash_attention_version(launch, layer)
    if size > 256 and family not in (9, 10, 11):
        yield f"does not implement head size {size} here"
    if "sinks" in layer.spec.needs and general not in (3, 4):
        yield "has attention sinks only as FlashAttention 3 or 4, on SM90 and SM10x"
    reads = (
        (general, own) == (4, 4) if family == 10 else family == 9 and general in (3, 4) and (own == 3 or size == 512)
    )
    if fp8 and not reads:
        yield "reads an fp8 cache only as FlashAttention 3 on SM90, or 4 on SM10x"
    if fp8 and (family, size) == (9, 512) and (launch.settings["block_size"] or 64) % 64:
        yield "takes a block size that is a multiple of 64 for this fp8 cache"
    if spans and mm_prefix(launch) and (own != 4 or (fp8 and family == 9)):
        yield f"implements {NEEDS['mm_prefix']} only as FlashAttention 4, and on SM90 without an fp8 cache"


def _triton_and_flash_attention(launch: Launch, layer: Layer) -> Iterator[str]:
    yield from _flash_attention(launch, layer, spans=False)
    if flash_attention_version(launch, layer) not in (3, 4):
        yield "needs FlashAttention 3 or 4"


def _flashinfer(launch: Launch, layer: Layer) -> Iterator[str]:
    cache, family, sinks = _cache(launch), launch.family, "sinks" in layer.spec.needs
    allowed = entries(launch, "attention_config").get("use_trtllm_attention") not in (False, 0)
    if sinks and not (allowed and family in (9, 10, 12) and not batch_invariant(launch)):
        yield "has attention sinks only in its TensorRT-LLM kernels, on SM90, SM10x and SM12x"
    generic = cache == "nvfp4" and family in (8, 9, 12) and layer.spec.head_size != 64 and not sinks
    if cache.startswith("nvfp4") and not (generic or family == 10):
        yield f"reads no {cache} cache for these layers here"
    named = family != 10 or launch.settings["attention_backend"] == "FLASHINFER"
    simple = not (sinks or layer.spec.softcap or cache == "fp8_e5m2" or "dcp" in needs_of(launch, layer))
    if mm_prefix(launch) and not (named and simple and (generic or not cache.startswith("nvfp4"))):
        yield f"does not implement {NEEDS['mm_prefix']} with these settings"


def _sizes(**wanted: Collection[int]) -> _Limits:
    """Each keyword is a key of the model's config, or "latent" for the values that a token takes in the cache."""

    def limits(launch: Launch, layer: Layer) -> Iterator[str]:
        found = {**launch.model.text_config, "latent": layer.latent and layer.latent.rank + layer.latent.rope}
        for key, sizes in wanted.items():
            if found.get(key) not in sizes:
                yield f"takes a {key} size of {listed(sizes)}, not {found.get(key)}"

    return limits


_LATENT_SIZES = (320, 512, 576)


def _tokenspeed(launch: Launch, layer: Layer) -> Iterator[str]:
    yield from _sizes(latent=_LATENT_SIZES, qk_nope_head_dim=(128,), qk_rope_head_dim=(64,), v_head_dim=(128,))(
        launch, layer
    )
    if _cache(launch) not in _E4M3:
        yield "reads only an fp8 cache"


def _flashmla_sparse(launch: Launch, layer: Layer) -> Iterator[str]:
    yield from _sizes(latent=(512, 576) if launch.family == 9 else (576,))(launch, layer)
    if _cache(launch) == "nvfp4_ds_mla" and launch.family != 10:
        yield "reads an nvfp4_ds_mla cache only on SM10x"


def _sparse_fa4(launch: Launch, layer: Layer) -> Iterator[str]:
    yield from _sizes(latent=(576,), qk_nope_head_dim=(128, 192))(launch, layer)
    ranks = launch.settings["decode_context_parallel_size"]
    if (heads := layer.spec.num_heads * ranks) not in (8, 16, 32, 64, 128 if ranks == 1 else 64):
        yield f"does not take {heads} query heads"
    if (layer.top_k or 0) % 128:
        yield "takes an index_topk that is a multiple of 128"


def _sparse_sm120(launch: Launch, layer: Layer) -> Iterator[str]:
    yield from _sizes(latent=(512, 576), index_topk=(2048,))(launch, layer)
    if _cache(launch) in HALF:
        yield f"reads no {_cache(launch)} cache"


def _plain(name: str, block: int, offers: str, more: _Limits | None = None, **fields: Any) -> Kernel:
    return _kernel(name, block, f"connector {offers}", more, **fields)


def _latent(name: str, block: int, offers: str, more: _Limits | None = None, **fields: Any) -> Kernel:
    fields = {"serves": ("latent",), "caches": _E4M3, "lacks": ("sinks", "window")} | fields
    return _plain(name, block, offers, more or _sizes(latent=_LATENT_SIZES), **fields)


def _sparse(name: str, block: int, offers: str, more: _Limits | None = None, **fields: Any) -> Kernel:
    return _plain(name, block, offers, more, **{"serves": ("sparse",), "lacks": ("sinks", "window")} | fields)


_ALL_ROLES, _FROM_32, _BF16 = "encoder cross", range(32, 1 << 16), ("bfloat16",)
KERNELS = {
    kernel.name: kernel
    for kernel in (
        _plain(
            "FLASH_ATTN",
            16,
            f"mm_prefix non_causal batch_invariant dcp {_ALL_ROLES}",
            _flash_attention,
            hardware=_FROM_SM80,
            head_sizes=range(8, 513, 8),
            caches=_E4M3,
        ),
        _plain(
            "FLASHINFER",
            16,
            "mm_prefix non_causal dcp",
            _flashinfer,
            hardware=_FROM_SM80,
            head_sizes=(64, 128, 256, 512),
            caches=(*_FP8, "nvfp4", "nvfp4_4over6"),
        ),
        _plain(
            "TRITON_ATTN",
            16,
            f"mm_prefix non_causal batch_invariant {_ALL_ROLES}",
            hardware=_GPUS,
            dtypes=_FLOATS,
            head_sizes=_FROM_32,
            caches=(*_FP8, *PER_TOKEN),
        ),
        _plain(
            "FLEX_ATTENTION",
            16,
            "mm_prefix non_causal batch_invariant encoder",
            hardware=_GPUS,
            dtypes=_FLOATS,
            lacks=("sinks",),
        ),
        _plain(
            "TRITON_FLASH_ATTN",
            16,
            "mm_prefix",
            _triton_and_flash_attention,
            hardware=(sm(9),),
            head_sizes=(256, 512),
            caches=_E4M3,
            lacks=("sinks",),
        ),
        _plain(
            "TRITON_FLASHINFER",
            64,
            "mm_prefix",
            hardware=(sm(10),),
            head_sizes=(256, 512),
            caches=_FP8,
            lacks=("sinks",),
        ),
        _kernel(
            "ROCM_ATTN",
            16,
            "non_causal encoder",
            hardware=("rocm",),
            dtypes=_FLOATS,
            head_sizes=(32, 64, 80, 96, 128, 160, 192, 224, 256),
            caches=_FP8,
            lacks=("sinks",),
        ),
        _plain("ROCM_AITER_FA", 16, "non_causal", hardware=_CDNA3, head_sizes=(64, 128, 256), caches=_FP8),
        _plain("ROCM_AITER_UNIFIED_ATTN", 16, _ALL_ROLES, hardware=("rocm",), head_sizes=_FROM_32, caches=_FP8),
        _latent("FLASH_ATTN_MLA", 16, "batch_invariant dcp", hardware=(sm(9),), caches=()),
        _latent("FLASHMLA", 64, "dcp", hardware=(sm(9),)),
        _latent(
            "FLASHINFER_MLA",
            32,
            "non_causal dcp",
            _sizes(latent=_LATENT_SIZES, qk_nope_head_dim=(64, 128, 192)),
            hardware=(sm(10),),
        ),
        _latent("TOKENSPEED_MLA", 32, "non_causal dcp", _tokenspeed, hardware=(sm(10),)),
        _latent("CUTLASS_MLA", 128, "dcp", hardware=(sm(10),)),
        _latent("TRITON_MLA", 16, "non_causal batch_invariant dcp", _sizes(), hardware=_GPUS, lacks=("sinks",)),
        _latent("ROCM_AITER_MLA", 1, "dcp", _sizes(), hardware=_CDNA3, caches=_FP8),
        _latent("ROCM_AITER_TRITON_MLA", 1, "dcp", _sizes(), hardware=_CDNA3, caches=_FP8),
        _sparse("FLASH_ATTN_MLA_SPARSE", 64, "", hardware=(sm(9),)),
        _sparse("FLASH_ATTN_MLA_SPARSE_FA4", 64, "dcp", _sparse_fa4, hardware=(sm(10),), dtypes=_BF16),
        _sparse(
            "FLASHMLA_SPARSE",
            64,
            "dcp",
            _flashmla_sparse,
            hardware=(sm(9, 10),),
            dtypes=_BF16,
            caches=("fp8", "fp8_ds_mla", "nvfp4_ds_mla"),
        ),
        _sparse(
            "FLASHINFER_MLA_SPARSE",
            32,
            "dcp",
            _sizes(latent=(512, 576), qk_nope_head_dim=(128, 192, 256)),
            hardware=(sm(10),),
            caches=(*_E4M3, "nvfp4_ds_mla"),
        ),
        _sparse(
            "FLASHINFER_MLA_SPARSE_SM90",
            64,
            "",
            _sizes(latent=(512, 576), kv_lora_rank=(512,)),
            hardware=(sm(9),),
            dtypes=_BF16,
            caches=_E4M3,
        ),
        _sparse(
            "FLASHINFER_MLA_SPARSE_SM120",
            64,
            "",
            _sparse_sm120,
            hardware=(sm(12),),
            dtypes=_BF16,
            caches=(*_E4M3, "fp8_ds_mla"),
        ),
        _sparse("ROCM_AITER_MLA_SPARSE", 1, "dcp", hardware=("rocm",), caches=(*_E4M3, "mxfp4_mla", "fp8_ds_mla")),
    )
}
