"""Rules about how a server is laid out over its ranks. None of them depends on a backend."""

from attn_registry._data.errors import AttentionError
from attn_registry._data.text import listed
from attn_registry._deploy.model import cache_kind
from attn_registry._deploy.state import Launch
from attn_registry._models.layers import ASSUMED, Layer

_SIZES = ("tp_size", "dp_size", "attn_dp_size", "attn_cp_size")


def attention_ranks(launch: Launch) -> int:
    """The ranks that share one request's heads; 0 if the sizes do not divide."""
    settings = launch.settings
    outer = settings["attn_cp_size"] * settings["attn_dp_size"]
    return 0 if settings["tp_size"] % outer else int(settings["tp_size"] // outer)


def _divisors(number: int) -> str:
    return listed(each for each in range(1, min(number, 64) + 1) if number % each == 0)


def layers_on_one_rank(launch: Launch) -> list[Layer]:
    layers = []
    for layer in launch.layers:
        try:
            layers.append(layer.sharded(attention_ranks(launch) or 1))
        except AttentionError as error:
            layers.append(layer)
            # A shape that we only assumed is no evidence. On a CPU the server pads the heads.
            if launch.model is not ASSUMED and launch.known(*_SIZES) and launch.platform.kind != "cpu":
                hint = f"Let {_divisors(layer.spec.num_kv_heads)} ranks share the heads"
                launch.findings.error("divisible", "--tp-size", f"The model's {error}", hint)
    return layers


def _data_parallel_attention(launch: Launch) -> None:
    settings = launch.settings
    settings.setdefault("attn_dp_size", 1)
    if settings["enable_dp_attention"]:
        size = max(settings["dp_size"], settings["attn_dp_size"])
        settings |= {"attn_dp_size": size, "dp_size": 1}
        launch.edits |= {"enable_dp_attention": None, "dp_size": None, "attn_dp_size": size if size > 1 else None}
        message = "SGLang 1.0 no longer has it, so launch_args has --attn-dp-size in place of it and --dp-size"
        launch.findings.warn("spelling", "--enable-dp-attention", message)
    elif settings["attn_dp_size"] > 1 and settings["dp_size"] > 1:
        launch.findings.error("conflict", "--dp-size", "It excludes --attn-dp-size", "Drop one of them")


def _prefix_cache(launch: Launch) -> None:
    settings = launch.settings
    if settings.get("enable_hierarchical_cache") and settings["disable_radix_cache"]:
        message = "It excludes --disable-radix-cache"
        launch.findings.error("conflict", "--enable-hierarchical-cache", message, "Drop one of them")
    if settings["load_balance_method"] == "auto":
        prefilling = settings["disaggregation_mode"] == "prefill"
        settings["load_balance_method"] = "follow_bootstrap_room" if prefilling else "round_robin"
    if settings["disaggregation_mode"] == "decode":
        launch.change("disable_radix_cache", True, "a decode server receives its prefixes")


def _prefill_parallel(launch: Launch) -> None:
    settings, error, flag = launch.settings, launch.findings.error, "--enable-prefill-cp"
    if launch.model.model_type in ("nemotron_h", "nemotron_h_puzzle") and settings["attn_cp_size"] > 1:
        error("model", "--attn-cp-size", "Nemotron-H has no context parallelism in prefill", "Use --attn-cp-size 1")
    # A runner has no strategy to name.
    if not settings["enable_prefill_cp"] or "cp_strategy" not in settings:
        return
    if launch.model.state_layers and settings["attn_cp_size"] > 1:
        error("model", flag, "This model's recurrent layers have no context parallelism in prefill", "Drop that flag")
    sparse = cache_kind(launch.model.layers[0]) == "sparse"
    if launch.platform.kind == "rocm":
        error("model", flag, "On ROCm, only DeepSeek V4 has context parallelism in prefill", "Drop that flag")
    elif settings["cp_strategy"] is None and launch.known("cp_strategy"):
        error("conflict", flag, "It needs --cp-strategy", f"Add --cp-strategy {'interleave' if sparse else 'zigzag'}")
    elif launch.architecture == "DeepseekV32ForCausalLM" and settings["cp_strategy"] == "zigzag":
        error("model", "--cp-strategy", "DeepSeek V3.2 does not take zigzag", "Use --cp-strategy interleave")
    if launch.model.layers[0].latent and not (sparse and settings["attn_cp_size"] > 1):
        size = max(1, settings["tp_size"] // settings["attn_dp_size"])
        launch.change("attn_cp_size", size, "a latent model spreads its prefill over all attention ranks")


def _sizes_divide(launch: Launch) -> None:
    settings, error, ranks = launch.settings, launch.findings.error, attention_ranks(launch)
    tp, cp, dp, dcp = (settings[key] for key in ("tp_size", "attn_cp_size", "attn_dp_size", "dcp_size"))
    if dcp > 1 and settings["enable_prefill_cp"]:
        error("conflict", "--dcp-size", "It excludes --enable-prefill-cp", "Use --dcp-size 1, or drop that flag")
    if not launch.known(*_SIZES):
        return
    if tp % cp:
        message = f"--tp-size {tp} must be divisible by attn_cp_size {cp}"
        error("divisible", "--attn-cp-size", message, f"Use --attn-cp-size {_divisors(tp)}")
    elif not ranks:
        flag = "--dp-size" if settings["enable_dp_attention"] else "--attn-dp-size"
        message = f"With data-parallel attention, --tp-size {tp} must be divisible by dp_size {dp} x attn_cp_size {cp}"
        error("divisible", flag, message, f"Use {flag} {_divisors(tp // cp)}")
    elif ranks % dcp:
        message = f"The {ranks} ranks that share a request's heads must be evenly divisible by dcp_size {dcp}"
        error("divisible", "--dcp-size", message, f"Use --dcp-size {_divisors(ranks)}")


def _decode_parallel_exchange(launch: Launch) -> None:
    settings, platform, error = launch.settings, launch.platform, launch.findings.error
    if not launch.known("dcp_size", "dcp_comm_backend"):
        return
    sharded, blackwell = settings["dcp_size"] > 1, launch.family == 10
    usual = "ag_rs" if not sharded or platform.kind not in ("cuda", "rocm") else "fi_a2a" if blackwell else "a2a"
    exchange = settings["dcp_comm_backend"] = settings["dcp_comm_backend"] or usual
    if exchange != "ag_rs" and not sharded:
        error("dcp", "--dcp-comm-backend", f"{exchange} requires --dcp-size > 1", "Use --dcp-comm-backend ag_rs")
    elif exchange == "fi_a2a" and not blackwell:
        message = f"fi_a2a takes SM10x cards in one MNNVL domain, not {platform.hardware}"
        error("hardware", "--dcp-comm-backend", message, f"Use --dcp-comm-backend {usual}")
    elif exchange == "fi_a2a":
        launch.findings.assumed.append("the ranks of --dcp-size share one node or one MNNVL fabric")
    if settings["dcp_replicate_q_proj"] and not sharded:
        error("dcp", "--dcp-replicate-q-proj", "It requires --dcp-size > 1", "Use --no-dcp-replicate-q-proj")
    elif settings["dcp_replicate_q_proj"] and exchange == "ag_rs":
        message = "It only applies to the a2a/fi_a2a exchanges"
        error("dcp", "--dcp-replicate-q-proj", message, "Use --dcp-comm-backend a2a")


def check_layout(launch: Launch) -> None:
    for rule in (_data_parallel_attention, _prefix_cache, _prefill_parallel, _sizes_divide, _decode_parallel_exchange):
        rule(launch)
