"""DeepSeek's sparse attention (DSA): its cache, its pages, and the kernel for each phase."""

from attn_registry import Hardware
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.kernels import Kernel, choose, sm
from attn_registry._deploy.state import Launch

from .names import BASE, in_use, none_set

_KEYS = tuple(f"dsa_{phase}_backend" for phase in PHASES)
_HARDWARE: dict[str, tuple[Hardware | str, ...]] = {
    **dict.fromkeys(("flashmla_sparse", "flashmla_kv", "flashmla_auto"), (sm(9, 10),)),
    **dict.fromkeys(("flashmla_sparse_q8", "fa3"), (sm(9),)),
    **dict.fromkeys(("trtllm", "prims_ts"), (sm(10),)),
    **dict.fromkeys(("triton", "aiter"), ("rocm",)),
    "flashinfer_sparse_mla": (sm(12),),
    "tilelang": ("cuda", "rocm"),
}


def resolve(launch: Launch) -> None:
    settings = launch.settings
    if none_set(launch):
        settings[BASE] = "dsa"
    if launch.model.text_config.get("learnable_sink") or launch.model.text_config.get("index_kpool", 1) != 1:
        launch.findings.unknown(
            "unmodelled", "--model-path", "Sparse attention with sinks or pooled keys has no rules here"
        )
    aiter = launch.enabled("SGLANG_USE_AITER") and not launch.enabled("SGLANG_DSA_HIP_DISABLE_PRESHUFFLE")
    settings["page_size"] = settings["page_size"] or 1
    launch.change(
        "page_size", 64 if aiter or launch.platform.kind != "rocm" else 1, "sparse attention's indexer reads such pages"
    )
    _cache(launch)
    for key, name in zip(_KEYS, _defaults(launch), strict=True):
        launch.resolved[key] = settings[key] = settings[key] or name
    _check_flags(launch)


def _cache(launch: Launch) -> None:
    settings = launch.settings
    if settings["kv_cache_dtype"] == "auto":
        triton = all(settings[key] in (None, "triton", "tilelang") for key in _KEYS)
        fp8 = launch.family >= 10 or (
            launch.platform.arch == "gfx950" and triton and launch.enabled("SGLANG_USE_AITER")
        )
        launch.change("kv_cache_dtype", "fp8_e4m3" if fp8 else "bfloat16", "that is sparse attention's default here")
    elif settings["kv_cache_dtype"] not in ("bfloat16", "fp8_e4m3"):
        message = f"Sparse attention takes a bfloat16 or fp8_e4m3 cache, not {settings['kv_cache_dtype']}"
        launch.findings.error("kv_dtype", "--kv-cache-dtype", message, "Use --kv-cache-dtype auto")


def _defaults(launch: Launch) -> tuple[str, str]:
    fp8, blackwell = launch.settings["kv_cache_dtype"] == "fp8_e4m3", launch.family >= 10
    if launch.platform.kind == "rocm":
        return "triton", "triton"
    if launch.settings["dcp_size"] > 1:
        return "trtllm", "trtllm"
    if fp8 and launch.family == 12 and launch.architecture == "GlmMoeDsaForCausalLM":
        return "flashinfer_sparse_mla", "flashinfer_sparse_mla"
    if fp8:
        return ("trtllm", "trtllm") if blackwell else ("flashmla_kv", "flashmla_kv")
    return "flashmla_sparse", "trtllm" if blackwell else "fa3"


def _check_flags(launch: Launch) -> None:
    settings, error, rocm = launch.settings, launch.findings.error, launch.platform.kind == "rocm"
    names, fp8, sharded = (
        {settings[key] for key in _KEYS},
        settings["kv_cache_dtype"] == "fp8_e4m3",
        settings["dcp_size"] > 1,
    )
    if sharded and (settings["disaggregation_mode"] != "null" or settings["speculative_eagle_topk"] not in (None, 1)):
        error("sparse", "--dcp-size", "With sparse attention it excludes disaggregation, and a topk above 1", "Drop it")
    if sharded and rocm and names != {"triton"}:
        error(
            "sparse", "--dcp-size", "On ROCm, only the sparse kernel triton takes it", "Drop the --dsa-*-backend flags"
        )
    if "prims_ts" in names and not fp8:
        error("kv_dtype", "--kv-cache-dtype", "prims_ts reads only an fp8 cache", "Use --kv-cache-dtype fp8_e4m3")
    if "tilelang" in names and fp8 and not rocm and (len(names) > 1 or sharded or (launch.platform.sm or 0) < 89):
        message = "On CUDA, tilelang reads an fp8 cache only from SM89 on, in both phases, and without --dcp-size"
        error("kv_dtype", "--kv-cache-dtype", message, "Use --kv-cache-dtype bfloat16")
    if "triton" in names and not rocm:
        key = next(key for key in _KEYS if settings[key] == "triton")
        error("hardware", flag_of(key), "The sparse kernel triton is for ROCm alone", "Drop that flag")


def check_kernels(launch: Launch) -> None:
    """Once the backends are known."""
    if not launch.model.layers[0].top_k or launch.settings[_KEYS[0]] is None:
        return
    if others := in_use(launch) - {"dsa", None}:
        message = f"{min(map(str, others))} has no sparse kernels, so the model attends to all keys, unlike in training"
        launch.findings.warn("dense", flag_of(BASE), message, "Use --attention-backend dsa")
    for phase, key in zip(PHASES, _KEYS, strict=True):
        if launch.backends.get(phase) != "dsa":
            continue
        if (name := launch.settings[key]) not in _HARDWARE:
            launch.findings.unknown("unmodelled", flag_of(key), f"There are no rules here for the kernel {name}")
            continue
        kernel = Kernel(name, _HARDWARE[name], ("sparse",), caches=("fp8_e4m3",))
        if (choice := choose(launch, [kernel], launch.layers[0])).name is None:
            hint = "Drop that flag" if launch.typed(key) else "Use another platform"
            launch.findings.error("sparse", flag_of(key), f"For sparse {phase}, {choice.why_not()[1]}", hint)
