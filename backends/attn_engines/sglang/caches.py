"""The model's dtype and the cache's."""

from collections.abc import Mapping

from attn_registry._data.text import listed
from attn_registry._data.values import FP8_DTYPES
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import ASSUMED

from .flags import OTHER_CACHES
from .names import BASE, backend_of

_CACHE = "--kv-cache-dtype"
_HINT = f"Use {_CACHE} {listed(('auto', *FP8_DTYPES))}"


def has_mxfp4_weights(launch: Launch) -> bool:
    quantization = launch.model.config.get("quantization_config")
    return isinstance(quantization, Mapping) and quantization.get("quant_method") == "mxfp4"


def resolve_dtype(launch: Launch, *, runner: bool) -> None:
    settings, platform, model = launch.settings, launch.platform, launch.model
    if model.model_type == "gpt_oss" and has_mxfp4_weights(launch):
        settings["dtype"] = "bfloat16" if settings["dtype"] == "auto" else settings["dtype"]
        launch.change("dtype", "bfloat16", "its mxfp4 weights need that")
    elif settings["dtype"] == "auto":
        settings["dtype"] = model.dtype or ("bfloat16" if runner or model is ASSUMED else "float32")
        if settings["dtype"] in ("float32", "float64") and not (runner and platform.kind == "cpu"):
            half = "bfloat16" if runner or (model.model_type or "").startswith("gemma") else "float16"
            launch.change("dtype", half, "a server runs a model in 16 bits")
    if platform.sm is not None and platform.sm < 75:
        message = f"The server takes SM75 or later, not {platform.hardware}"
        launch.findings.error("hardware", "--platform", message, "Use another platform")
    elif platform.sm is not None and platform.sm < 80:
        launch.change("dtype", "float16", "the server runs every model in float16 below SM80")
    if settings["kv_cache_dtype"] == "bfloat16" != settings["dtype"] and launch.known("dtype"):
        message = f"A 16-bit cache has the model's dtype, which is {settings['dtype']}"
        launch.findings.error("kv_dtype", _CACHE, message, f"Use {_CACHE} auto")


def refuse_other_caches(launch: Launch) -> None:
    if (cache := launch.settings["kv_cache_dtype"]) in OTHER_CACHES:
        launch.findings.error("kv_dtype", _CACHE, f"No registered backend implements a {cache} cache", _HINT)


def choose_for_nvfp4(launch: Launch) -> None:
    settings = launch.settings
    if settings["kv_cache_dtype"] != "nvfp4" or launch.family not in (10, 12):
        return
    able = ("trtllm_mha", "flashinfer") if launch.family == 10 else ("flashinfer",)
    prefill, decode = backend_of(launch, "prefill") or able[0], settings[f"decode_{BASE}"] or "trtllm_mha"
    if prefill not in able or decode != "trtllm_mha":
        message = (
            f"An nvfp4 cache takes {listed(able)} for prefill and trtllm_mha for decode, not {prefill} and {decode}"
        )
        launch.refuse("kv_dtype", _CACHE, message, _HINT)
    settings |= {f"prefill_{BASE}": prefill, f"decode_{BASE}": decode}
    if launch.family == 10 and (settings["disaggregation_mode"] != "null" or settings["enable_hierarchical_cache"]):
        launch.findings.error("kv_dtype", _CACHE, "On SM10x an nvfp4 cache cannot leave its GPU", _HINT)
    tree = settings["speculative_algorithm"] == "NGRAM" and settings["speculative_ngram_max_bfs_breadth"] > 1
    if launch.family == 10 and (tree or settings["speculative_algorithm"] in ("STANDALONE", "DFLASH")):
        launch.findings.error("kv_dtype", _CACHE, "On SM10x an nvfp4 cache speculates only by EAGLE or chains", _HINT)


def check_cache(launch: Launch) -> None:
    cache, error = launch.settings["kv_cache_dtype"], launch.findings.error
    families = {"nvfp4": (10, 12), "mxfp8": (10, 11, 12), "fp4_mx_block16": range(7, 13)}
    if cache in OTHER_CACHES and launch.family not in families.get(cache, ()):
        error("kv_dtype", _CACHE, f"SGLang has no {cache} cache for this model on {launch.platform.hardware}", _HINT)
    elif cache == "mxfp8":
        launch.findings.unknown("unmodelled", _CACHE, "Which backends read an mxfp8 cache is not modelled here")
    elif cache == "fp4_mx_block16":
        prefill, decode = (backend_of(launch, phase) for phase in PHASES)
        plain = ("triton", "torch_native", "flex_attention", *(() if prefill == "fa4" else ("trtllm_mha",)))
        able = ("flashinfer", "trtllm_mla") if launch.layers[0].latent else plain
        name = decode if prefill == "fa4" else launch.settings[BASE]
        if prefill in (decode, "fa4") and name not in able:
            launch.refuse("kv_dtype", flag_of(BASE), f"An {cache} cache takes {listed(able)}, not {name}")
