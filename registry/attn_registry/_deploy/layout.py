"""Rules about how a server is laid out over its ranks. None of them depends on a backend."""

from .._data.text import listed
from .state import State


def attention_ranks(state: State) -> int:
    """The ranks that share one request's heads; 0 if the sizes do not divide."""
    settings = state.settings
    outer = settings["attn_cp_size"] * (settings["dp_size"] if settings["enable_dp_attention"] else 1)
    return 0 if settings["tp_size"] % outer else int(settings["tp_size"] // outer)


def divisors(number: int) -> str:
    return listed(each for each in range(1, min(number, 64) + 1) if number % each == 0)


def balancing(state: State) -> None:
    if state.settings["load_balance_method"] == "auto":
        prefilling = state.settings["disaggregation_mode"] == "prefill"
        state.settings["load_balance_method"] = "follow_bootstrap_room" if prefilling else "round_robin"


def decode_server_has_no_prefix_cache(state: State) -> None:
    if state.settings["disaggregation_mode"] == "decode":
        state.change("disable_radix_cache", True, "a decode server receives its prefixes")


def multi_item_scoring(state: State) -> None:
    if state.settings["enable_mis"]:
        state.change("disable_radix_cache", True, "--enable-mis scores each request whole")
        state.change("chunked_prefill_size", -1, "--enable-mis scores each request whole")


def context_parallel_divides(state: State) -> None:
    settings = state.settings
    if not attention_ranks(state) and state.known("tp_size", "dp_size", "attn_cp_size"):
        tp, cp, dp = settings["tp_size"], settings["attn_cp_size"], settings["dp_size"]
        if tp % cp:
            message = f"--tp-size {tp} must be divisible by attn_cp_size {cp}"
            state.findings.error("divisible", "--attn-cp-size", message, f"Use --attn-cp-size {divisors(tp)}")
        else:
            message = (
                f"With --enable-dp-attention, --tp-size {tp} must be divisible by dp_size {dp} x attn_cp_size {cp}"
            )
            state.findings.error("divisible", "--dp-size", message, f"Use --dp-size {divisors(tp // cp)}")


def decode_parallel_divides(state: State) -> None:
    size, ranks = state.settings["dcp_size"], attention_ranks(state)
    if ranks % size and state.known("tp_size", "dp_size", "attn_cp_size"):
        message = f"The {ranks} ranks that share a request's heads must be evenly divisible by dcp_size {size}"
        state.findings.error("divisible", "--dcp-size", message, f"Use --dcp-size {divisors(ranks)}")
    if size > 1 and state.settings["enable_prefill_cp"]:
        state.findings.error(
            "conflict", "--dcp-size", "It excludes --enable-prefill-cp", "Use --dcp-size 1, or drop that flag"
        )


def decode_parallel_exchange(state: State) -> None:
    settings, platform, error = state.settings, state.platform, state.findings.error
    if not state.known("dcp_size", "dcp_comm_backend"):
        return
    sharded, blackwell = settings["dcp_size"] > 1, (platform.sm or 0) // 10 == 10
    usual = "ag_rs" if not sharded or platform.kind not in ("cuda", "rocm") else "fi_a2a" if blackwell else "a2a"
    exchange = settings["dcp_comm_backend"] = settings["dcp_comm_backend"] or usual
    if exchange != "ag_rs" and not sharded:
        error("dcp", "--dcp-comm-backend", f"{exchange} requires --dcp-size > 1", "Use --dcp-comm-backend ag_rs")
    elif exchange == "fi_a2a" and not blackwell:
        message = f"fi_a2a takes SM10x cards in one MNNVL domain, not {platform.hardware}"
        error("hardware", "--dcp-comm-backend", message, f"Use --dcp-comm-backend {usual}")
    elif exchange == "fi_a2a":
        state.findings.assumed.append("the ranks of --dcp-size share one node or one MNNVL fabric")
    if settings["dcp_replicate_q_proj"] and not sharded:
        error("dcp", "--dcp-replicate-q-proj", "It requires --dcp-size > 1", "Use --no-dcp-replicate-q-proj")
    elif settings["dcp_replicate_q_proj"] and exchange == "ag_rs":
        error(
            "dcp", "--dcp-replicate-q-proj", "It only applies to the a2a/fi_a2a exchanges", "Use --dcp-comm-backend a2a"
        )


RULES = (
    balancing,
    decode_server_has_no_prefix_cache,
    multi_item_scoring,
    context_parallel_divides,
    decode_parallel_divides,
    decode_parallel_exchange,
)
