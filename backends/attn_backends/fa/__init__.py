"""fa: FlashAttention. Its three generations are separate packages, each with limits of its own."""

from collections.abc import Iterator

from attn_registry import Backend, hookimpl
from attn_registry.rules import GiveWay, Pages, Phase, Rule, ServerName

from . import declare_fa2, declare_fa3, declare_fa4


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="fa",
        aliases=("flash_attn", "flash_attention"),
        contract=3,
        summary="FlashAttention 2, 3 and 4",
        variants=(declare_fa2.VARIANT, declare_fa3.VARIANT, declare_fa4.VARIANT),
    )


def _fa3_gives_way(phase: Phase) -> Iterator[GiveWay]:
    if phase.settings["kv_cache_dtype"] == "fp8_e5m2" and (phase.platform.sm or 0) // 10 in (8, 9):
        yield GiveWay("fa3 cannot read an fp8_e5m2 cache")


def _fa4_pages(phase: Phase) -> Iterator[Pages]:
    if (phase.platform.sm or 0) // 10 == 10:
        yield Pages((128,), default=128)


@hookimpl
def deployment_rules() -> Iterator[Rule]:
    yield Rule("fa", "server_name", lambda phase: [ServerName(None if phase.variant == "fa2" else phase.variant)])
    yield Rule("fa3", "fp8_fallback", _fa3_gives_way)
    yield Rule("fa4", "page_size", _fa4_pages)
