"""What SGLang chooses, allows and changes for each family of models, by the config's first architecture."""

from collections.abc import Callable, Collection

from attn_registry._data.text import listed
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.state import Launch

from . import sparse
from .caches import has_mxfp4_weights
from .defaults import default_backend
from .names import BASE, backend_of, key_for, none_set

#: The server has rules for these that are not written down here.
UNMODELLED = frozenset(
    """
    BailingMoeV3ForCausalLM BailingMoeV3VLForConditionalGeneration BeamForCausalLM DeepseekV4ForCausalLM
    DiffusionGemmaForBlockDiffusion Dots3NoteForCausalLM EmbeddingGemma2Model EmbeddingNemotron3Model ErgoForCausalLM
    Ernie5_5_MoeForCausalLM FlintForCausalLM GigaChat35ForCausalLM GigaChat35ForCausalLMNextN GigaChat4ForCausalLM
    GigaChat4ForCausalLMNextN Glm5NextForConditionalGeneration HYV4FlashForConditionalGeneration HYV4ForCausalLM
    HYV4ForCausalLMNextN IQuestQ1ForCausalLM IQuestQ1MTP Inkling2ForConditionalGeneration
    Inkling2LoopForConditionalGeneration InklingForConditionalGeneration InklingForConditionalGenerationMTP
    InternS2MobiusForConditionalGeneration KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration
    Lfm3AudioForConditionalGeneration Lfm3ForCausalLM Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration
    LongcatFlashForCausalLMNextN MiniCPMSALAForCausalLM MiniMaxM3SparseForCausalLM
    MiniMaxM3SparseForConditionalGeneration Mistral3ForSequenceClassification MossVLForConditionalGeneration
    MuseGlimmerForCausalLM MuseGlimmerForConditionalGeneration MuseSparkForConditionalGeneration NemotronForDecision
    NemotronLabsDiffusionModel Qwen4ExpForConditionalGeneration Step5ForCausalLM Step5ForConditionalGeneration
    UnlimitedOCRV2ForCausalLM Xing4_0ForCausalLM ZayaForCausalLM
    """.split()  # noqa: SIM905
)
#: Its rules for these leave the choice of backend and the page size alone.
UNAFFECTED = frozenset(
    """
    Cohere2MoeForCausalLM Cohere2VisionForConditionalGeneration Ernie4_5_VLMoeForConditionalGeneration
    Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma3nForCausalLM
    Gemma3nForConditionalGeneration Glm4MoeForCausalLM MiniCPMForCausalLM MiniMaxM2ForCausalLM Qwen3MoeForCausalLM
    Qwen3_5ForCausalLM Qwen3_5MoeForCausalLM
    """.split()  # noqa: SIM905
)


def _set_default(launch: Launch, name: str) -> None:
    launch.settings[BASE] = launch.settings[BASE] or name


def _allow(launch: Launch, names: Collection[str], *, each_phase: bool) -> None:
    for key in dict.fromkeys(key_for(launch, phase) if each_phase else BASE for phase in PHASES):
        if (name := launch.settings[key]) not in names and launch.known(key):
            found = f"not {name}" if name else "and gets no default where only one phase's flag is given"
            message = f"{launch.architecture} takes only {listed(names)}, {found}"
            sinks = ": the model has attention sinks" if name and "sinks" in launch.layers[0].spec.needs else ""
            launch.refuse("model", flag_of(key), message + sinks)


def _forbid(launch: Launch, name: str) -> None:
    if launch.settings[BASE] == name:
        launch.refuse("model", flag_of(BASE), f"The server refuses {name} for {launch.architecture}")


def _with_sinks_or_chunks(launch: Launch) -> str:
    return "aiter" if launch.platform.kind == "rocm" else {9: "fa3", 10: "trtllm_mha"}.get(launch.family, "triton")


def _with_windows(launch: Launch) -> str:
    return {8: "fa3", 9: "fa3", 10: "trtllm_mha"}.get(launch.family, "triton")


def _deepseek(launch: Launch) -> None:
    if launch.model.layers[0].top_k:
        sparse.resolve(launch)
    elif launch.family == 10 and none_set(launch):
        _set_default(launch, "trtllm_mla")


def _gpt_oss(launch: Launch) -> None:
    if none_set(launch):
        _set_default(launch, _with_sinks_or_chunks(launch))
    _allow(launch, ("triton", "trtllm_mha", "fa3", "fa4", "aiter", "intel_amx"), each_phase=True)
    if has_mxfp4_weights(launch) and launch.platform.arch not in (None, "gfx950"):
        message = "Apart from attention: on ROCm, SGLang loads mxfp4 weights only on gfx950"
        launch.findings.warn("weights", "--model-path", message, "Use a bfloat16 checkpoint")


def _llama4(launch: Launch) -> None:
    if launch.platform.kind != "cpu":
        _set_default(launch, _with_sinks_or_chunks(launch))
        _allow(launch, ("fa3", "aiter", "triton", "trtllm_mha"), each_phase=False)


def _gemma4(launch: Launch) -> None:
    if not all(backend_of(launch, phase) for phase in PHASES):
        _set_default(launch, "trtllm_mha" if launch.family == 10 else "triton")
    _allow(launch, ("trtllm_mha", "triton", "fa4", "fa3", "aiter", "intel_amx"), each_phase=True)


def _exaone(launch: Launch) -> None:
    if launch.model.config.get("sliding_window_pattern", "by default") is not None:
        _set_default(launch, _with_windows(launch))
        _allow(launch, ("fa3", "triton", "trtllm_mha"), each_phase=False)


def _olmo2(launch: Launch) -> None:
    _set_default(launch, _with_windows(launch))
    _forbid(launch, "flashinfer")


def _lfm2(launch: Launch) -> None:
    _on_sm10x("flashinfer")(launch)
    _forbid(launch, "triton")


def _on_sm10x(name: str) -> Callable[[Launch], None]:
    return lambda launch: _set_default(launch, name) if launch.family == 10 else None


def _mimo(launch: Launch) -> None:
    if launch.family == 10 and none_set(launch):
        _set_default(launch, "fa4")


def _qwen_hybrid(launch: Launch) -> None:
    settings = launch.settings
    if launch.family != 10 or settings[BASE]:
        return
    buffered = settings["mamba_radix_cache_strategy"].startswith("extra_buffer")
    pages = buffered or settings["disable_radix_cache"] or settings["speculative_algorithm"]
    fast = pages and default_backend(launch) == "trtllm_mha"
    _set_default(launch, "trtllm_mha" if fast else "triton")
    launch.change("page_size", 64 if fast else 1, f"that goes with {settings[BASE]} for this model on SM10x")


def _qwen3_vl(launch: Launch) -> None:
    settings = launch.settings
    large_hopper = launch.family == 9 and (launch.platform.memory_bytes or 80 << 30) >= 60 << 30
    if large_hopper and not settings[BASE] and not settings[f"decode_{BASE}"]:
        settings[f"decode_{BASE}"] = "flashinfer"
    dense = launch.architecture == "Qwen3VLForConditionalGeneration" and settings["page_size"] is None
    if dense and launch.platform.kind == "rocm" and launch.enabled("SGLANG_USE_AITER_UNIFIED_ATTN"):
        launch.change("page_size", 16, "SGLANG_USE_AITER_UNIFIED_ATTN is set")


def _nemotron_h(launch: Launch) -> None:
    settings = launch.settings
    if launch.family < 10 or not none_set(launch):
        return
    if launch.family == 10 and (
        not settings["speculative_algorithm"] or settings["speculative_eagle_topk"] in (None, 1)
    ):
        _set_default(launch, "trtllm_mha")
        if settings["speculative_algorithm"] and settings["page_size"] is None:
            launch.change("page_size", 64, "that goes with trtllm_mha")
        if settings["speculative_algorithm"] and settings["mamba_radix_cache_strategy"] == "auto":
            settings["mamba_radix_cache_strategy"] = "extra_buffer"
    elif settings["speculative_algorithm"]:
        _set_default(launch, "triton")


def _granite_hybrid(launch: Launch) -> None:
    if launch.model.state_layers:
        _on_sm10x("flashinfer")(launch)


def _whole_prompts(launch: Launch) -> None:
    launch.change("chunked_prefill_size", -1, "this model's prompts cannot be cut")


def _whisper(launch: Launch) -> None:
    launch.change("disable_radix_cache", True, "Whisper's prefixes cannot be shared")


_FAMILIES: dict[str, Callable[[Launch], None]] = {
    """DeepseekV3ForCausalLM DeepseekV32ForCausalLM GlmMoeDsaForCausalLM KimiK25ForConditionalGeneration
    MistralLarge3ForCausalLM MistralLarge4ForCausalLM PixtralForConditionalGeneration
    LongcatFlashForCausalLM""": _deepseek,
    "GptOssForCausalLM": _gpt_oss,
    "Llama4ForConditionalGeneration Llama4ForCausalLM": _llama4,
    "Gemma4ForConditionalGeneration Gemma4ForCausalLM Gemma4UnifiedForConditionalGeneration": _gemma4,
    "Exaone4ForCausalLM ExaoneMoEForCausalLM ExaoneMoeForCausalLM": _exaone,
    "Olmo2ForCausalLM": _olmo2,
    "Lfm2ForCausalLM Lfm2MoeForCausalLM": _lfm2,
    """FalconH1ForCausalLM JetNemotronForCausalLM JetVLMForConditionalGeneration MiniCPMV4_6ForConditionalGeneration
    MiniCPMV4_7ForConditionalGeneration""": _on_sm10x("triton"),
    "GraniteMoeHybridForCausalLM": _granite_hybrid,
    "MiMoV2ForCausalLM MiMoV2FlashForCausalLM": _mimo,
    """Qwen3NextForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration
    InternS2PreviewForConditionalGeneration""": _qwen_hybrid,
    "Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration": _qwen3_vl,
    """NemotronHForCausalLM NemotronHPuzzleForCausalLM NemotronH_Nano_Omni_Reasoning_V3
    NemotronH_Omni_Reasoning_V3""": _nemotron_h,
    "MllamaForConditionalGeneration LlavaLlamaForCausalLM": _whole_prompts,
    "WhisperForConditionalGeneration": _whisper,
}
RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}


def apply_family(launch: Launch) -> None:
    if launch.architecture in UNMODELLED or (launch.model.layers[0].top_k and launch.architecture not in RULES):
        message = f"SGLang has rules of its own for {launch.architecture or 'this model'}, which are not modelled here"
        launch.findings.unknown("unmodelled", "--model-path", message, "Leave the model out to check the other flags")
    elif rule := RULES.get(launch.architecture):
        rule(launch)
