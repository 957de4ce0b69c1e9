"""What the flags, the variables and the model ask of a backend, beyond a layer's spec."""

from attn_registry._deploy.state import Launch
from attn_registry._models.layers import Layer

from .flags import entries

#: Each with its words in a rejection.
NEEDS = {
    "mm_prefix": "image tokens that see each other both ways",
    "non_causal": "non-causal attention",
    "batch_invariant": "batch invariance (VLLM_BATCH_INVARIANT)",
    "connector": "a KV connector",
    "dcp": "decode context parallelism (DCP)",
    "encoder": "an encoder's attention",
    "cross": "cross-attention",
}
_PREFIX_MODELS = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")


def batch_invariant(launch: Launch) -> bool:
    return launch.enabled("VLLM_BATCH_INVARIANT")


def mm_prefix(launch: Launch) -> bool:
    model = launch.model
    text_only = launch.settings["language_model_only"] or entries(launch, "limit_mm_per_prompt").get("image") == 0
    usual = model.model_type in _PREFIX_MODELS or model.text_config.get("use_bidirectional_attention") == "vision"
    return bool(model.config.get("is_mm_prefix_lm", usual)) and not text_only


def needs_of(launch: Launch, layer: Layer) -> list[str]:
    settings = launch.settings
    holds = {
        "mm_prefix": mm_prefix(launch),
        "non_causal": entries(launch, "attention_config").get("use_non_causal"),
        "batch_invariant": batch_invariant(launch),
        "connector": entries(launch, "kv_transfer_config").get("kv_connector") or settings["kv_offloading_size"],
        "dcp": settings["decode_context_parallel_size"] > 1,
        "encoder": layer.role == "self" and not layer.spec.causal,
        "cross": layer.role == "cross",
    }
    return [need for need, wanted in holds.items() if wanted]
