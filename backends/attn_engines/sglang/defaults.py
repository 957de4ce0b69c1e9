"""The backend that SGLang takes where neither a flag nor the model's family names one."""

from attn_registry._data.text import listed
from attn_registry._deploy.engine import flag_of
from attn_registry._deploy.state import Launch

from .kernels import flashinfer_has, has_flashinfer
from .names import BASE, KEYS

_DETERMINISTIC = ("fa3", "fa4", "flashinfer", "triton")
_KEEP_PREFIXES = ("fa3", "fa4", "triton")
_DEEPSEEK_LIKE = (
    *("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"),
    *("MistralLarge3ForCausalLM", "MistralLarge4ForCausalLM", "PixtralForConditionalGeneration"),
    "Glm4MoeLiteForCausalLM",
)


def default_backend(launch: Launch) -> str:
    settings, layers, kind = launch.settings, launch.layers, launch.platform.kind
    if launch.architecture == "WhisperForConditionalGeneration":
        return "flashinfer"
    if kind == "mps":
        return "torch_native"
    if layers[0].latent:
        heads = launch.model.text_config.get("num_key_value_heads") or layers[0].spec.num_heads
        fits = kind == "rocm" and isinstance(heads, int) and heads // settings["tp_size"] in (16, 128)
        return "aiter" if fits else {9: "fa3", 10: "flashinfer"}.get(launch.family, "triton")
    # The server decides this before it fills in a top-k that was left out.
    top_k, algorithm = settings["speculative_eagle_topk"], settings["speculative_algorithm"]
    chain = top_k is None or (top_k == 1 and settings["page_size"] in (None, 1))
    if launch.family == 9 and chain:
        return "fa3"
    if launch.family == 10 and chain and (top_k or algorithm in (None, "DFLASH")):
        return _on_sm10x({(layer.spec.head_size, layer.spec.head_size_v) for layer in layers})
    if kind == "rocm":
        return "aiter"
    able = all(flashinfer_has(layer) and "sinks" not in layer.spec.needs for layer in layers)
    return "flashinfer" if able and has_flashinfer(launch) else "triton"


def _on_sm10x(sizes: set[tuple[int, int]]) -> str:
    if all(k == v and k in (64, 128, 256, 512) for k, v in sizes):
        return "trtllm_mha"
    small = all(k == 256 or (k <= 128 and k % 8 == 0) for k, _ in sizes)
    return "fa4" if small or any(k != v for k, v in sizes) else "triton"


def deterministic(launch: Launch) -> None:
    settings = launch.settings
    if not (settings["enable_deterministic_inference"] or settings["rl_on_policy_target"]):
        return
    deepseek = launch.architecture in _DEEPSEEK_LIKE
    if settings[BASE] is None:
        fits = not deepseek and all(layer.latent or flashinfer_has(layer) for layer in launch.layers)
        blackwell = "flashinfer" if fits else "triton"
        settings[BASE] = (
            "triton" if launch.platform.kind == "rocm" else blackwell if launch.family in (10, 12) else "fa3"
        )
    for key in KEYS:
        allowed = _KEEP_PREFIXES if deepseek and key == BASE else _DETERMINISTIC
        if (name := settings[key]) not in (None, *allowed) and not (name == "aiter" and _aiter_serves(launch, key)):
            whose = "" if launch.typed(key) else ", which is this model's default here"
            message = f"Deterministic inference takes only {listed(allowed)}, not {name}{whose}"
            launch.refuse("deterministic", flag_of(key), message)
    if deepseek and settings[BASE] == "fa4" and launch.family not in (10, 11):
        launch.refuse("deterministic", flag_of(BASE), "On a latent model, fa4 is deterministic only on SM10x and SM110")
    if settings["kv_cache_dtype"] == "nvfp4":
        message = "An nvfp4 cache has no deterministic inference"
        launch.findings.error("conflict", "--kv-cache-dtype", message, "Use --kv-cache-dtype auto")
    if settings[BASE] == "flashinfer":
        launch.change("disable_radix_cache", True, "flashinfer is deterministic only without shared prefixes")
    if settings[f"prefill_{BASE}"] == "aiter" and (settings["page_size"] or 1) % 128:
        launch.change("page_size", 128, "aiter's prefill is deterministic only on such pages")


def _aiter_serves(launch: Launch, key: str) -> bool:
    """Only as one phase's own backend."""
    settings, latent = launch.settings, launch.layers[0].latent
    if key == BASE or launch.platform.arch != "gfx950" or settings["speculative_algorithm"]:
        return False
    plain_cache = settings["kv_cache_dtype"] in ("auto", "bfloat16")
    if key.startswith("prefill"):
        return plain_cache and not latent
    return not latent or (plain_cache and settings["dcp_size"] == 1)
