"""Models whose layers with a recurrent state restrict the attention backend and the page size."""

from attn_registry._data.text import listed
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.state import Launch

from .names import BASE, backend_of, key_for

_STRATEGY = "mamba_radix_cache_strategy"
_GATED_DELTA = ("Qwen3Next", "Qwen3_5", "InternS2", "JetNemotron", "JetVLM", "MiniCPMV4_")
_WITHOUT_EXTRA_BUFFER = ("Lfm2", "JetNemotron", "JetVLM")


def resolve_state_cache(launch: Launch) -> None:
    """The server checks this before it fills in its general defaults."""
    settings, flag = launch.settings, flag_of(_STRATEGY)
    strategy, page = settings[_STRATEGY], settings["page_size"]
    if settings["disable_radix_cache"] or (strategy in ("auto", "no_buffer") and not launch.model.state_layers):
        return
    able = settings["linear_attn_backend"] == "triton" and not launch.architecture.startswith(_WITHOUT_EXTRA_BUFFER)
    if strategy == "auto":
        wanted = not settings["disable_overlap_schedule"] or (page or 1) > 1
        strategy = "extra_buffer" if wanted and able else "no_buffer"
    elif strategy == "no_buffer" and not settings["disable_overlap_schedule"]:
        launch.findings.error("state", flag, "no_buffer needs --disable-overlap-schedule", "Add that flag")
    if strategy == "no_buffer":
        if (page or 1) > 1:
            message = f"With no_buffer for its recurrent states, the model takes a page size of 1, not {page}"
            launch.findings.error("page_size", "--page-size", message, "Add --disable-radix-cache")
        if settings[BASE] == "trtllm_mha":
            launch.refuse("state", flag_of(BASE), "trtllm_mha does not go with no_buffer for the recurrent states")
    elif not (able and launch.model.state_layers and launch.platform.kind in ("cuda", "rocm")):
        message = f"{strategy} needs a GPU, a model with recurrent states that has it, and --linear-attn-backend triton"
        launch.findings.error("state", flag, message, f"Use {flag} no_buffer with --disable-overlap-schedule")
    elif page and settings["mamba_track_interval"] % page:
        message = f"--mamba-track-interval {settings['mamba_track_interval']} must be divisible by the page size {page}"
        launch.findings.error("page_size", "--page-size", message, "Use --page-size 64")


def check_linear_attention(launch: Launch) -> None:
    settings = launch.settings
    key = "linear_attn_decode_backend" if settings["linear_attn_decode_backend"] else "linear_attn_backend"
    if settings[key] == "flydsl" or settings["linear_attn_decode_backend"] == "flashkda":
        hint = "Name it in --linear-attn-prefill-backend instead"
        launch.findings.error("conflict", flag_of(key), f"{settings[key]} has no decode kernel", hint)
    state = settings["mamba_ssm_dtype"] or launch.model.text_config.get("mamba_ssm_dtype")
    if settings[key] == "flashinfer" and launch.family >= 10 and state != "bfloat16":
        message = "From SM100 on, flashinfer's linear attention needs its states in bfloat16"
        launch.findings.error("state", flag_of(key), message, "Add --mamba-ssm-dtype bfloat16")
    if launch.family >= 10 and launch.architecture.startswith(_GATED_DELTA):
        allowed = ("triton", "trtllm_mha", "flashinfer", *(() if launch.family == 12 else ("fa4",)))
        for phase in PHASES:
            if (name := backend_of(launch, phase)) not in allowed:
                message = (
                    f"On Blackwell, a hybrid model with gated delta layers takes only {listed(allowed)}, not {name}"
                )
                launch.refuse("model", flag_of(key_for(launch, phase)), message)
