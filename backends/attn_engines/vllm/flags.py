"""The flags of `vllm serve` that decide attention."""

from collections.abc import Mapping
from typing import Any

from attn_registry._deploy.engine import Flag
from attn_registry._deploy.state import Launch
from attn_registry._deploy.values import as_given, choice, integer, json_object, switch, text

_DTYPES = choice(
    ("auto", "float16", "bfloat16", "float32"),
    {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
)
PER_TOKEN = ("int4_per_token_head", "int8_per_token_head", "fp8_per_token_head")
#: The backends that read these mix with others layer by layer, which is not modelled.
PACKED = (
    *("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc", "ultraquant_4bit"),
    *("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"),
)
CACHES = (
    *("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla", "nvfp4_ds_mla"),
    *("nvfp4", "nvfp4_4over6", "mxfp4_mla", *PER_TOKEN, *PACKED),
)

FLAGS = (
    Flag("--model", text, "a folder, a config.json or a hub name"),
    Flag("--revision", text, "the model's revision on the hub", "main"),
    Flag("--config", text, "a YAML file of these flags; the command line wins"),
    Flag("--hf-overrides", json_object, "changes to the model's config", dotted=True),
    Flag("--dtype", _DTYPES, "auto, float16, bfloat16 or float32", "auto"),
    Flag("--kv-cache-dtype", choice(CACHES), "auto, fp8, fp8_e5m2 or another of vLLM's", "auto"),
    Flag("--block-size", integer(1), "tokens in a block of the cache (default: what the backend takes)"),
    Flag("--attention-backend", as_given, "the backend (default: automatic)"),
    Flag("--attention-config", json_object, 'as in \'{"backend": "FLASH_ATTN"}\'', aliases=("-ac",), dotted=True),
    Flag("--mm-encoder-attn-backend", text, "the backend of a vision tower"),
    Flag("--tensor-parallel-size", integer(1), "ranks of tensor parallelism", 1, ("-tp",)),
    Flag("--decode-context-parallel-size", integer(1), "ranks of context parallelism in decode", 1, ("-dcp",)),
    Flag("--prefill-context-parallel-size", integer(1), "ranks of context parallelism in prefill", 1, ("-pcp",)),
    Flag("--speculative-config", json_object, 'as in \'{"method": "mtp"}\'', aliases=("-sc",), dotted=True),
    Flag("--spec-method", text, "the method of speculative decoding"),
    Flag("--kv-transfer-config", json_object, "a connector that moves the cache", dotted=True),
    Flag("--kv-offloading-size", text, "the GiB of cache on the host", decisive=False),
    Flag("--enable-prefix-caching", switch, "share prefixes", True, negatable=True),
    Flag("--disable-sliding-window", switch, "attend to all keys", False, negatable=True),
    Flag("--language-model-only", switch, "take no images or audio", False, negatable=True),
    Flag("--limit-mm-per-prompt", json_object, "as in '{\"image\": 0}'", dotted=True, decisive=False),
)

RETIRED: dict[str, tuple[str, ...]] = {"--disable-log-requests": ()}

BEARS_ON_ATTENTION = (
    r"attention-back|attn-back|attn-dtype|skip-layers|interleave-size|kv-sharing|model-impl|hf-config-path"
    r"|model-class|monokernel|diffusion-config"
)


def entries(launch: Launch, key: str) -> dict[str, Any]:
    """A JSON flag's entries, with those of its dotted form."""
    whole = launch.settings[key]
    return {**(whole if isinstance(whole, Mapping) else {}), **launch.user_flags.parts.get(key, {})}
