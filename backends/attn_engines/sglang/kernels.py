"""SGLang's own attention backends: what their constructors and kernels take."""

from collections.abc import Iterator

from attn_registry import Hardware, Rejection
from attn_registry._data.values import FP8_DTYPES
from attn_registry._deploy.kernels import HALF, Kernel, sm
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer

from .flags import OTHER_CACHES

ADAPTER = "attn_registry"
#: The registered backend or variant that wraps the same kernels, which is how plugins' rules name them.
OURS = {"fa3": ("fa", "fa3"), "fa4": ("fa", "fa4"), "torch_native": ("torch_sdpa", None)}
RENAMED = {"nsa": "dsa", "compressed": "dsv4"}
#: They belong to models that have no rules here.
UNMODELLED = (
    *("qsa", "dsv4", "ernie55", "unlimited_ocr_v2", "llada2_cfg_flashinfer", "minicpm_flashattn"),
    *("minicpm_flashinfer", "hpc_ops", "wave", "ascend", "intel_xpu", "mlu"),
)

# A backend without sparse kernels attends to all of a sparse model's keys.
_ANY, _LATENT = ("plain", "latent", "sparse"), ("latent", "sparse")
_FLOATS = (*HALF, "float32")
# Which backends read the 4-bit and block-scaled caches is a rule of its own.
_E4M3, _FP8 = ("fp8_e4m3", *OTHER_CACHES), (*FP8_DTYPES, *OTHER_CACHES)


def flashinfer_has(layer: Layer) -> bool:
    size, size_v = layer.spec.head_size, layer.spec.head_size_v
    return size % 64 == size_v % 64 == 0 and (size_v <= 256 or size_v % 256 == 0)


def _triton(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    if launch.settings["kv_cache_dtype"] == "fp8_e4m3" and 0 < (launch.platform.sm or 0) < 89:
        yield Rejection("kv_dtype", "reads an fp8_e4m3 cache only from SM89 on")


def _fa3(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    if launch.family == 8 and (layer.latent or layer.spec.head_size > 256):
        yield Rejection("head_size", "needs SM90 for latent attention (MLA) and for heads above 256")
    if launch.family == 8 and launch.settings["kv_cache_dtype"] == "fp8_e4m3":
        yield Rejection("kv_dtype", "reads an fp8_e4m3 cache only on SM90")
    if layer.latent and launch.settings["dcp_size"] > 1 and launch.settings["speculative_algorithm"]:
        yield Rejection("speculation", "does not speculate under --dcp-size on a latent model")


def _fa4(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    fp8 = launch.settings["kv_cache_dtype"] == "fp8_e4m3"
    if fp8 and launch.family == 9 and not layer.latent and layer.spec.head_size not in (256, 512):
        yield Rejection("kv_dtype", "reads an fp8_e4m3 cache on SM90 only with heads of 256 or 512")


def _flashinfer(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    if not has_flashinfer(launch):
        yield Rejection("missing_package", "needs flashinfer-python, which the snapshot's machine lacks")


def has_flashinfer(launch: Launch) -> bool:
    """Only a snapshot speaks for the server's own environment."""
    platform = launch.platform
    return platform.source != "snapshot" or platform.packages.get("flashinfer-python", "unstated") is not None


def _trtllm_mha(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    spec = layer.spec
    yield from _flashinfer(launch, layer)
    large_pages = launch.family == 10 and launch.settings["page_size"] == 128
    if large_pages and (spec.group_size == 1 or spec.head_size != spec.head_size_v):
        yield Rejection("page_size", "takes pages of 128 only with grouped KV heads and equal K and V sizes")


def _trtllm_mla(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    if layer.spec.form == "prefill" and launch.family != 10:
        yield Rejection("hardware", f"has prefill kernels only for SM10x, not {launch.platform.hardware}")
    if layer.spec.form == "decode" and launch.settings["dcp_size"] > 1 and launch.settings["speculative_algorithm"]:
        yield Rejection("speculation", "does not speculate under --dcp-size")


def _aiter(launch: Launch, layer: Layer) -> Iterator[Rejection]:
    heads = layer.spec.num_heads
    decodes = layer.spec.form == "decode" and launch.settings["dcp_size"] == 1
    if layer.latent and decodes and heads > 16 and (heads % 16 or heads > 128):
        yield Rejection("heads", f"takes up to 16 latent heads on a rank or a multiple of 16, not {heads}")


_EVERYWHERE = ("cpu", "cuda", "rocm", "mps")
KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("fa3", (sm(8, 9),), _ANY, caches=_E4M3, limits=_fa3),
        Kernel("fa4", (sm(9, 10, 11, 12),), _ANY, caches=_E4M3, limits=_fa4),
        Kernel("flashinfer", (Hardware("cuda", sm=range(75, 130)),), _ANY, caches=_FP8, limits=_flashinfer),
        Kernel("triton", ("cuda", "rocm"), _ANY, _FLOATS, caches=_FP8, limits=_triton),
        Kernel("trtllm_mha", (sm(9, 10, 12),), caches=_E4M3, limits=_trtllm_mha),
        Kernel("trtllm_mla", (sm(10, 11, 12),), _LATENT, caches=_E4M3, limits=_trtllm_mla),
        Kernel("cutedsl_mla", (sm(10),), _LATENT, caches=("fp8_e4m3",)),
        Kernel("flashmla", (sm(9),), _LATENT, caches=_E4M3),
        Kernel("dsa", (sm(9, 10, 12), "rocm"), ("sparse",), caches=("fp8_e4m3",)),
        Kernel("aiter", ("rocm",), _ANY, caches=_FP8, limits=_aiter),
        Kernel("intel_amx", ("cpu",), _ANY, _FLOATS, caches=_FP8),
        Kernel("flex_attention", ("cuda", "rocm"), _ANY, _FLOATS, caches=_FP8),
        Kernel("torch_native", _EVERYWHERE, _ANY, _FLOATS, caches=_FP8),
    )
}
