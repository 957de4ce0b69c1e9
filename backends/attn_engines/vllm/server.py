"""The rules of `vllm serve`, in the order in which it applies them."""

import re
from collections.abc import Sequence
from pathlib import Path

from attn_registry._data.text import did_you_mean, listed, shown
from attn_registry._deploy.engine import PHASES, Server
from attn_registry._deploy.kernels import choose
from attn_registry._deploy.registered import choose_registered, phase_of
from attn_registry._deploy.state import Launch
from attn_registry._deploy.user_flags import respelt
from attn_registry._models.layers import Layer

from .flags import BEARS_ON_ATTENTION, FLAGS, RETIRED, entries
from .kernels import ADAPTER, BLOCKS, KERNELS, UNMODELLED
from .model import apply_family, layers_on_one_rank, resolve_dtypes
from .needs import NEEDS, batch_invariant, mm_prefix, needs_of
from .priorities import priorities

_BACKEND, _CONFIG = "--attention-backend", "--attention-config"
#: The registered backends that wrap the same kernels.
_OURS = {"FLASH_ATTN": "fa", "FLASHINFER": "flashinfer", "TRITON_ATTN": "triton", "FLEX_ATTENTION": "flex_attention"}
#: The entries of --attention-config that have rules, or that only tune a kernel.
_KNOWN_ENTRIES = (
    r"backend|flash_attn_\w+|use_trtllm_attention|use_non_causal|mla_prefill_backend|use_prefill_query_quantization"
    r"|disable_flashinfer_q_quantization|(flex_attn|tokenspeed_mla|tq|sparse_mla|trtllm_ragged)_\w+"
)
_NON_CAUSAL_DRAFTS = ("dflash", "dspark", "dfly")
_LATENT_PREFILL = {"FLASHINFER": 10, "TRTLLM_RAGGED": 10, "TOKENSPEED_MLA": 10}


def _rules(launch: Launch) -> None:
    settings, on_gpu = launch.settings, launch.platform.kind in ("cuda", "rocm")
    _read_backend(launch)
    _read_version(launch)
    _unmodelled(launch)
    resolve_dtypes(launch)
    apply_family(launch)
    _check_sizes(launch)
    layers = layers_on_one_rank(launch)
    if settings["attention_backend"] == ADAPTER:
        _through_adapter(launch, layers)
    elif on_gpu and launch.known("attention_backend") and settings["attention_backend"] not in UNMODELLED:
        _choose(launch, layers)
    _other_kernels(launch, layers[0])
    sizes = {"tp_size": "tensor_parallel_size", "dcp_size": "decode_context_parallel_size"}
    launch.resolved |= {key: settings[own] for key, own in sizes.items()}
    launch.resolved["disable_radix_cache"] = not settings["enable_prefix_caching"]


def _read_backend(launch: Launch) -> None:
    settings, findings = launch.settings, launch.findings
    typed, nested = settings["attention_backend"], entries(launch, "attention_config").get("backend")
    if typed is not None and nested is not None:
        findings.error("conflict", _BACKEND, f"It excludes a backend in {_CONFIG}", "Drop one of them")
    if launch.env.get("VLLM_ATTENTION_BACKEND"):
        findings.doubt("no_effect", "VLLM_ATTENTION_BACKEND", "vLLM 0.35 ignores it", f"Use {_BACKEND}")
    given = typed if typed is not None else nested
    name = None if given is None or str(given).lower() == "auto" else str(given).upper()
    target = launch.catalog.find(name or "")
    same = next((own for own, ours in _OURS.items() if target and target.backend == ours and not target.variant), None)
    if name in UNMODELLED:
        findings.unknown("unmodelled", _BACKEND, f"There are no rules here for the backend {name}")
    elif name not in (None, ADAPTER, *KERNELS) and same and typed is not None:
        respelt(findings, _BACKEND, shown(typed), shown(same))
        name = launch.edits["attention_backend"] = same
    elif name not in (None, ADAPTER, *KERNELS):
        message = (
            f"Invalid attention backend {shown(given)} for vLLM's language models.{did_you_mean(str(given), KERNELS)}"
        )
        hint = f"Use {_BACKEND} {ADAPTER} with ATTN_REGISTRY_BACKEND={target}" if target else "Leave it out"
        findings.error("unknown_backend", _BACKEND, message, hint)
        launch.user_flags.unreadable = launch.user_flags.unreadable | {"attention_backend"}
    settings["attention_backend"] = name


def _read_version(launch: Launch) -> None:
    version = entries(launch, "attention_config").get("flash_attn_version")
    launch.settings["flash_attn_version"] = version if version in (2, 3, 4) else None
    if version not in (None, 2, 3, 4) and launch.known("attention_config"):
        launch.findings.error("value", _CONFIG, f"Its flash_attn_version cannot be {shown(version)}", "Use 2, 3 or 4")


def _unmodelled(launch: Launch) -> None:
    unknown, draft = launch.findings.unknown, entries(launch, "speculative_config")
    for key in entries(launch, "attention_config"):
        if not re.fullmatch(_KNOWN_ENTRIES, str(key)):
            unknown("unmodelled", _CONFIG, f"There are no rules here for its {shown(key)}")
    method = draft.get("method") or launch.settings["spec_method"]
    if method in _NON_CAUSAL_DRAFTS or draft.get("attention_backend") or draft.get("enable_adaptive_verification"):
        unknown("unmodelled", "--speculative-config", "Its draft model asks more of attention, which has no rules here")
    elif draft or method:
        launch.findings.assumed.append("a draft model, if any, finds a backend as the target model does")
    if launch.settings["prefill_context_parallel_size"] > 1:
        unknown("unmodelled", "--prefill-context-parallel-size", "There are no rules here for a size above 1")
    if launch.family == 10 and mm_prefix(launch) and launch.settings["kv_cache_dtype"].startswith("nvfp4"):
        unknown("unmodelled", "--kv-cache-dtype", "For a model with images, it depends on FlashInfer's version")
    if launch.platform.kind not in ("cuda", "rocm"):
        unknown("unmodelled", "--platform", f"vLLM's build for {launch.platform.kind} has no rules here", "Name a GPU")
    elif launch.platform.kind == "rocm":
        launch.findings.assumed.append("AITER is installed, as in vLLM's own image")
    elif (launch.platform.sm or 0) < 75:
        launch.findings.assumed.append("vLLM is built for this card, which CUDA 13 no longer supports")


def _check_sizes(launch: Launch) -> None:
    keys = ("tensor_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")
    tp, dcp, pcp = (launch.settings[key] for key in keys)
    if tp % dcp and pcp == 1 and launch.known(*keys):
        message = f"--tensor-parallel-size {tp} must be divisible by the DCP size {dcp}"
        hint = f"Use {listed(each for each in range(1, min(tp, 64) + 1) if tp % each == 0)}"
        launch.findings.error("divisible", "--decode-context-parallel-size", message, hint)
    if launch.model.state_layers and batch_invariant(launch):
        message = "Batch invariance for layers with a recurrent state has no rules here"
        launch.findings.unknown("unmodelled", "VLLM_BATCH_INVARIANT", message)


def _choose(launch: Launch, layers: Sequence[Layer]) -> None:
    settings, chosen = launch.settings, []
    for layer in layers:
        names = [settings["attention_backend"]] if settings["attention_backend"] else priorities(launch, layer)
        choice = choose(launch, [KERNELS[name] for name in names], layer)
        if choice.name is None:
            code, causes = choice.why_not()
            if settings["attention_backend"]:
                launch.refuse(code, _BACKEND, causes)
            else:
                subject = "this model's sparse attention" if layer.top_k else "this model"
                blamed = {"block_size": "--block-size", "kv_dtype": "--kv-cache-dtype"}
                common = [
                    flag
                    for key, flag in blamed.items()
                    if all(any(one.code == key for one in each) for each in choice.rejected.values())
                ]
                hint = f"Drop {common[0]}" if common else ""
                launch.refuse(
                    "no_backend", (common or [_BACKEND])[0], f"No backend can serve {subject}: {causes}", hint
                )
            return
        chosen.append(choice.name)
        _check_start(launch, choice.name, layer)
    # Where kinds of layer differ, the one that sees all keys speaks for them.
    name = next((name for name, layer in zip(chosen, layers, strict=True) if not layer.spec.window), chosen[0])
    launch.backends |= dict.fromkeys(PHASES, name)
    launch.resolved |= {f"{phase}_backend": _OURS.get(name, name) for phase in PHASES}
    # A hybrid model's blocks grow until they hold a recurrent state.
    preferred = 64 if name == "ROCM_AITER_UNIFIED_ATTN" else max(16, BLOCKS[name])
    launch.resolved["page_size"] = None if launch.model.state_layers else settings["block_size"] or preferred


def _check_start(launch: Launch, name: str, layer: Layer) -> None:
    """What a backend refuses only once it has been chosen, so that vLLM does not try the next."""
    cache, platform = launch.settings["kv_cache_dtype"], launch.platform
    if name.startswith("TRITON") and cache.startswith("fp8") and 0 < (platform.sm or 0) < 89:
        message = f"{name} reads an fp8 cache only from SM89 on, not on {platform.hardware}"
        launch.refuse("kv_dtype", "--kv-cache-dtype", message, "Use --kv-cache-dtype auto")
    if name == "FLEX_ATTENTION" and (layer.spec.softcap or "alibi" in layer.spec.needs or layer.shares_cache):
        launch.refuse("limit", _BACKEND, f"{name} has no soft cap, ALiBi or shared cache, and the model needs one")


def _through_adapter(launch: Launch, layers: Sequence[Layer]) -> None:
    settings, findings = launch.settings, launch.findings
    findings.assumed.append("the server has the package attn-registry-vllm, and the backends that are here")
    cache = {"fp8": "fp8_e4m3"}.get(settings["kv_cache_dtype"], settings["kv_cache_dtype"])
    lacking = [NEEDS[each] for each in needs_of(launch, layers[0]) if each in ("dcp", "batch_invariant")]
    lacking += ["sparse attention"] * bool(layers[0].top_k)
    lacking += [f"a {cache} cache"] * (cache not in ("auto", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"))
    if lacking:
        launch.refuse("adapter", _BACKEND, f"The adapter behind {ADAPTER} does not implement {listed(lacking)}")
        return
    fields = {"kv_dtype": cache if cache.startswith("fp8") else None, "page_size": settings["block_size"]}
    for name in PHASES:
        specs = [layer.in_form(name, causal=layer.spec.causal, **fields).spec for layer in layers if layer.served]
        request = launch.variable("ATTN_REGISTRY_BACKEND")
        if served := choose_registered(launch, phase_of(launch, name, specs, {}), request, _BACKEND, {}):
            launch.backends[name] = ADAPTER
            launch.resolved |= {f"{name}_backend": served.target.backend, f"{name}_variant": served.target.variant}
    launch.resolved["page_size"] = settings["block_size"]


def _other_kernels(launch: Launch, layer: Layer) -> None:
    """Those for a latent model's prefill, and for a vision tower."""
    error, prefill = launch.findings.error, str(entries(launch, "attention_config").get("mla_prefill_backend")).upper()
    if layer.latent and _LATENT_PREFILL.get(prefill, launch.family) != launch.family:
        message = f"The mla_prefill_backend {prefill} needs SM10x, not {launch.platform.hardware}"
        error("hardware", _CONFIG, message, "Leave that entry out")
    allowed = ("FLASH_ATTN", "TRITON_ATTN", "TORCH_SDPA", "FLASHINFER" if launch.family else "ROCM_AITER_FA")
    if launch.model.multimodal and (name := launch.settings["mm_encoder_attn_backend"]) and name.upper() not in allowed:
        message = f"A vision tower takes {listed(allowed)} here, not {shown(name)}"
        error("unknown_backend", "--mm-encoder-attn-backend", message, "Leave it out")


SERVER = Server(
    title="vLLM 0.35",
    flags=FLAGS,
    rules=_rules,
    model_key="model",
    model_anywhere=True,
    overrides_key="hf_overrides",
    remedies=("FLASH_ATTN", "FLASHINFER", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN", "TRITON_MLA"),
    flag_list=Path(__file__).with_name("all_flags.txt"),
    unlisted=("-O=", "-O0", "-O1", "-O2", "-O3"),
    bears_on_attention=BEARS_ON_ATTENTION,
    retired=RETIRED,
    underscores=True,
)
