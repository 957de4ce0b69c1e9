"""What vLLM derives from the model before it chooses: dtypes, the heads on a rank, and each family's changes."""

from collections.abc import Mapping

from attn_registry import AttentionError
from attn_registry._data.text import listed
from attn_registry._deploy.kernels import HALF
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import ASSUMED, Layer

from .flags import PACKED
from .needs import batch_invariant

_CACHE, _DCP = "--kv-cache-dtype", "--decode-context-parallel-size"
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
#: The beginnings of architectures whose models pick backends of their own.
_UNMODELLED = (
    *("DeepseekV4", "DiffusionGemma", "Glm5Next", "Inkling", "KimiK3", "MiMoV2", "MiniMaxM3", "MuseGlimmer"),
    *("NemotronLabsDiffusion", "NemotronShortcut", "Qwen4Exp", "Step5", "UnlimitedOCR", "HrmText", "MiniCPM3"),
)
#: Architectures that 0.35 no longer has.
REMOVED = frozenset(
    """
    AquilaForCausalLM AquilaModel ArcticForCausalLM AyaVisionForConditionalGeneration BaiChuanForCausalLM
    BaichuanForCausalLM BambaForCausalLM ChameleonForConditionalGeneration Cheers CheersForConditionalGeneration
    DbrxForCausalLM DonutForConditionalGeneration Dots1ForCausalLM ErnieForSequenceClassification
    ErnieForTokenClassification ErnieModel Fairseq2LlamaForCausalLM FalconMambaForCausalLM
    FireRedLIDForConditionalGeneration FuyuForCausalLM GritLM Grok1ForCausalLM Grok1ModelForCausalLM
    HCXVisionForCausalLM InternLM2VEForCausalLM InternLMForCausalLM JAISLMHeadModel JambaForCausalLM
    JambaForSequenceClassification KeyeForConditionalGeneration KeyeVL1_5ForConditionalGeneration MPTForCausalLM
    MambaForCausalLM MantisForConditionalGeneration MiniMaxForCausalLM MiniMaxM1ForCausalLM MiniMaxText01ForCausalLM
    MiniMaxVL01ForConditionalGeneration MllamaForConditionalGeneration MotifForCausalLM MptForCausalLM
    MusicFlamingoForConditionalGeneration OpenPanguVLForConditionalGeneration OuroForCausalLM PersimmonForCausalLM
    Phi3SmallForCausalLM Phi4FlashForCausalLM Phi4MultimodalForCausalLM Plamo2ForCausalLM PrithviGeoSpatialMAE
    QWenLMHeadModel QwenVLForConditionalGeneration RWForCausalLM StableLMEpochForCausalLM
    Tarsier2ForConditionalGeneration TarsierForConditionalGeneration TeleChat2ForCausalLM TeleChat3ForCausalLM
    TeleChatForCausalLM TeleFLMForCausalLM XverseForCausalLM
    """.split()  # noqa: SIM905
)


def resolve_dtypes(launch: Launch) -> None:
    settings, model, error = launch.settings, launch.model, launch.findings.error
    old = 0 < launch.family < 8
    able = [*["bfloat16"] * (not old), *["float16"] * (model.model_type not in _NO_FLOAT16), "float32"]
    if settings["dtype"] == "auto":
        settings["dtype"] = model.dtype if model.dtype in able[:-1] else able[0]
    elif settings["dtype"] == "bfloat16" and old:
        error(
            "hardware",
            "--dtype",
            f"bfloat16 needs SM80 or later, not {launch.platform.hardware}",
            f"Use --dtype {able[0]}",
        )
    elif settings["dtype"] not in able:
        error(
            "dtype",
            "--dtype",
            f"vLLM refuses float16 for {model.model_type}, which is unstable in it",
            f"Use --dtype {able[0]}",
        )
    _check_weights(launch)
    if settings["kv_cache_dtype"] == "auto" and (stored := _checkpoint_cache(launch)):
        launch.change("kv_cache_dtype", stored, "the checkpoint was quantised for that")
    if settings["kv_cache_dtype"] == "auto" and launch.architecture == "GlmMoeDsaForCausalLM" and launch.family == 10:
        launch.change("kv_cache_dtype", "fp8_e4m3", "that is this model's default on SM10x")
    if settings["kv_cache_dtype"] == "bfloat16" and launch.architecture == "DeepseekV32ForCausalLM":
        settings["kv_cache_dtype"] = "auto"
    if (cache := settings["kv_cache_dtype"]) in PACKED:
        launch.findings.unknown("unmodelled", _CACHE, f"There are no rules here for a {cache} cache")
    elif cache in ("float16", "bfloat16") and cache != settings["dtype"] and launch.known("dtype"):
        error(
            "kv_dtype",
            _CACHE,
            f"A 16-bit cache has the model's dtype, which is {settings['dtype']}",
            f"Use {_CACHE} auto",
        )


def _check_weights(launch: Launch) -> None:
    """What the checkpoint's quantisation rules out, whatever the backend."""
    config, platform = launch.model.config.get("quantization_config"), launch.platform
    method = str(config.get("quant_method")) if isinstance(config, Mapping) else ""
    if 0 < (platform.sm or 0) < (least := {"mxfp4": 80, "fp8": 75}.get(method, 0)):
        message = f"The model's {method} weights need SM{least} or later, not {platform.hardware}"
        launch.findings.error("weights", "--model", message, "Use another checkpoint, or another platform")
    elif launch.settings["dtype"] not in {"mxfp4": ("bfloat16",), "fp8": HALF}.get(method, (*HALF, "float32")):
        message = f"The model's {method} weights do not run in {launch.settings['dtype']}"
        launch.findings.error("weights", "--dtype", message, "Use --dtype bfloat16")
    if method == "fp8" and launch.settings["kv_cache_dtype"] == "fp8_e5m2":
        message = "vLLM takes no fp8_e5m2 cache with an fp8 checkpoint"
        launch.findings.error("kv_dtype", _CACHE, message, f"Use {_CACHE} fp8")


def _checkpoint_cache(launch: Launch) -> str | None:
    config = launch.model.config.get("quantization_config")
    if not (isinstance(config, Mapping) and str(config.get("quant_method")).startswith("modelopt")):
        return None
    parts = [each for each in (config.get("quantization"), config) if isinstance(each, Mapping)]
    scheme = next(
        filter(None, (each.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo") for each in parts)), None
    )
    if isinstance(scheme, Mapping) and scheme.get("type") == "float":
        scheme = "nvfp4" if scheme.get("num_bits") == 4 else "fp8" if scheme.get("dynamic") is False else None
    return {"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}.get(str(scheme).lower())


def apply_family(launch: Launch) -> None:
    settings, architecture = launch.settings, launch.architecture
    if architecture in REMOVED:
        message = f"vLLM 0.35 no longer has {architecture}, and only an older release can serve it"
        launch.findings.unknown("removed_model", "--model", message)
    elif architecture.startswith(_UNMODELLED) or (launch.layers[0].latent and launch.enabled("VLLM_MLA_DISABLE")):
        message = f"With these settings vLLM has rules of its own for {architecture}, which are not modelled here"
        launch.findings.unknown("unmodelled", "--model", message, "Leave the model out to check the other flags")
    if architecture.startswith("Gemma4") and len({layer.spec.head_size for layer in launch.layers}) > 1:
        if launch.family in (9, 10, 11) and not batch_invariant(launch):
            by_layer = launch.family == 9 and settings["kv_cache_dtype"].startswith("fp8")
            if settings["attention_backend"] in (None, "FLASH_ATTN") and not by_layer:
                settings["flash_attn_version"] = settings["flash_attn_version"] or 4
        elif settings["attention_backend"] is None:
            settings["attention_backend"] = "FLASHINFER" if settings["kv_cache_dtype"] == "nvfp4" else "TRITON_ATTN"


def layers_on_one_rank(launch: Launch) -> list[Layer]:
    ranks, layers = launch.settings["tensor_parallel_size"], launch.layers
    # An encoder-decoder's encoder and cross-attention go through the same backends.
    others = [each for each in launch.model.layers if not each.served and each.component in ("encoder", "decoder")]
    layers += [each.with_spec(dtype=launch.settings["dtype"]) for each in others]
    if launch.settings["disable_sliding_window"]:
        layers = [each.with_spec(window=None) for each in layers]
    if launch.model is not ASSUMED and launch.known("tensor_parallel_size"):
        _check_heads(launch, layers[0])
    return [_shard(each, ranks) for each in layers]


def _shard(layer: Layer, ranks: int) -> Layer:
    try:
        return layer.sharded(ranks)
    except AttentionError:
        return layer


def _check_heads(launch: Launch, layer: Layer) -> None:
    tp, dcp = launch.settings["tensor_parallel_size"], launch.settings["decode_context_parallel_size"]
    heads, kv_heads = layer.spec.num_heads, layer.spec.num_kv_heads

    def divides(ranks: int) -> bool:
        return heads % ranks == 0 and max(kv_heads, ranks) % min(kv_heads, ranks) == 0

    if not divides(tp):
        message = f"The model's {heads} attention heads over {kv_heads} KV heads are not divisible among {tp} ranks"
        hint = f"Use --tensor-parallel-size {listed(each for each in range(1, 17) if divides(each))}"
        launch.findings.error("divisible", "--tensor-parallel-size", message, hint)
    elif dcp > 1 and not layer.latent and (dcp > tp // kv_heads or heads // kv_heads % dcp):
        message = (
            f"Only ranks that repeat a KV head can share its tokens, and they must divide its {heads // kv_heads} "
            f"query heads. With {kv_heads} KV heads on {tp} ranks, at most {max(1, tp // kv_heads)} can, not {dcp}"
        )
        launch.findings.error("divisible", _DCP, message, f"Use {_DCP} 1")
