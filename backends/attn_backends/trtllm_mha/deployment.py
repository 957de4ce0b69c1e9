"""What a server checks, and changes, when a phase uses this backend."""

from collections.abc import Iterator

from attn_registry import hookimpl
from attn_registry.rules import Claims, Pages, Phase, Refuse, Rule


def _family(phase: Phase) -> int:
    return (phase.platform.sm or 0) // 10


def _variable(phase: Phase) -> str:
    return f"SGLANG_SKIP_SOFTMAX_{phase.name.upper()}_THRESHOLD_SCALE_FACTOR"


def _hardware(phase: Phase) -> Iterator[Refuse]:
    if _family(phase) not in (9, 10, 12):
        verb = "requires" if phase.name == "prefill" else "is only supported on"
        yield Refuse(f"TRTLLM MHA backend for {phase.name} {verb} SM90, SM10x or SM12x, not {phase.platform.hardware}")


def _sm120_prefill(phase: Phase) -> Iterator[Refuse]:
    if phase.name != "prefill" or _family(phase) != 12:
        return
    message = "On SM120, trtllm_mha's prefill takes no fp8_e4m3 KV cache or skip-softmax"
    if phase.settings["kv_cache_dtype"] == "fp8_e4m3":
        yield Refuse(message, "--kv-cache-dtype", "Use --kv-cache-dtype auto")
    if phase.variables.get(_variable(phase)):
        yield Refuse(message, _variable(phase), "Unset that variable")


def _context_parallel(phase: Phase) -> Iterator[Refuse]:
    if phase.name == "prefill" and phase.settings["attn_cp_size"] > 1 and _family(phase) != 10:
        message = f"Prefill context parallelism with trtllm_mha takes SM10x, not {phase.platform.hardware}"
        yield Refuse(message, "--attn-cp-size", "Use --attn-cp-size 1")


def _skip_softmax(phase: Phase) -> Iterator[Claims]:
    # XQA has none, and nor has trtllm-gen's decode of a bfloat16 query on an fp8 cache.
    mixed = phase.settings["dtype"] == "bfloat16" and phase.settings["kv_cache_dtype"].startswith("fp8")
    if phase.variant != "xqa" and not (phase.name == "decode" and mixed):
        yield Claims(_variable(phase), option=f"skip_softmax_{phase.name}")


@hookimpl
def deployment_rules() -> Iterator[Rule]:
    yield Rule("trtllm_mha", "hardware", _hardware)
    yield Rule("trtllm_mha", "sm120_prefill", _sm120_prefill)
    yield Rule("trtllm_mha", "context_parallel", _context_parallel)
    yield Rule("trtllm_mha", "skip_softmax", _skip_softmax)
    yield Rule("trtllm_mha", "page_size", lambda phase: [Pages((16, 32, 64, 128), default=64)])
