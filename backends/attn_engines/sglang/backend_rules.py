"""SGLang's rules about single backends. They hold for its own, and for the registered ones of the same kernels."""

from collections.abc import Iterator

from attn_registry.rules import Claims, GiveWay, GraphOff, Phase, Refuse, Rule, ServerName, Serves

from .flags import SKIP_SOFTMAX


def _family(phase: Phase) -> int:
    return (phase.platform.sm or 0) // 10


def _fa3_gives_way(phase: Phase) -> Iterator[GiveWay]:
    if phase.settings["kv_cache_dtype"] == "fp8_e5m2" and _family(phase) in (8, 9):
        yield GiveWay("fa3 cannot read an fp8_e5m2 cache")


def _decoders_only(phase: Phase) -> Iterator[Refuse]:
    if phase.encoder_decoder:
        yield Refuse("The server's triton backend does not take encoder-decoder models, which have cross-attention")


def _hardware(phase: Phase) -> Iterator[Refuse]:
    if _family(phase) not in (9, 10, 12):
        verb = "requires" if phase.name == "prefill" else "is only supported on"
        found = phase.platform.hardware
        yield Refuse(
            f"TRTLLM MHA backend for {phase.name} {verb} SM90, SM10x or SM12x, so trtllm_mha cannot run on {found}"
        )


def _sm120_prefill(phase: Phase) -> Iterator[Refuse]:
    if phase.name != "prefill" or _family(phase) != 12:
        return
    message = "On SM120, trtllm_mha's prefill takes no fp8_e4m3 KV cache or skip-softmax"
    if phase.settings["kv_cache_dtype"] == "fp8_e4m3":
        yield Refuse(message, "--kv-cache-dtype", "Use --kv-cache-dtype auto")
    if phase.variables.get(SKIP_SOFTMAX[phase.name]):
        yield Refuse(message, SKIP_SOFTMAX[phase.name], "Unset that variable")


def _context_parallel(phase: Phase) -> Iterator[Refuse]:
    if phase.name == "prefill" and phase.settings["attn_cp_size"] > 1 and _family(phase) != 10:
        message = f"Prefill context parallelism with trtllm_mha takes SM10x, not {phase.platform.hardware}"
        yield Refuse(message, "--attn-cp-size", "Use --attn-cp-size 1")


def _skip_softmax(phase: Phase) -> Iterator[Claims]:
    # XQA has none, and nor has trtllm-gen's decode of a bfloat16 query on an fp8 cache.
    mixed = phase.settings["dtype"] == "bfloat16" and phase.settings["kv_cache_dtype"].startswith("fp8")
    if phase.variant != "xqa" and not (phase.name == "decode" and mixed):
        yield Claims(SKIP_SOFTMAX[phase.name], option=f"skip_softmax_{phase.name}")


_NEVER_CAPTURED = GraphOff("the server never captures it", forced=True)

RULES = (
    Rule("fa", "server_name", lambda phase: [ServerName(None if phase.variant == "fa2" else phase.variant)]),
    Rule("fa3", "fp8_fallback", _fa3_gives_way),
    Rule("flashinfer", "multi_item", lambda phase: [Serves("--enable-mis")]),
    Rule("flex_attention", "no_graphs", lambda phase: [_NEVER_CAPTURED]),
    Rule("torch_sdpa", "server_name", lambda phase: [ServerName("torch_native")]),
    Rule("torch_sdpa", "no_graphs", lambda phase: [_NEVER_CAPTURED]),
    Rule("triton", "encoder_decoder", _decoders_only),
    Rule("trtllm_mha", "hardware", _hardware),
    Rule("trtllm_mha", "sm120_prefill", _sm120_prefill),
    Rule("trtllm_mha", "context_parallel", _context_parallel),
    Rule("trtllm_mha", "skip_softmax", _skip_softmax),
)
