"""fa: FlashAttention. Its three generations are separate packages, and torch, vLLM and SGLang bring builds of them."""

from collections.abc import Iterator

from attn_registry import Backend, hookimpl

from . import declare_fa2, declare_fa3, declare_fa4, providers


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="fa",
        aliases=("flash_attn", "flash_attention"),
        contract=3,
        summary="FlashAttention 2, 3 and 4",
        variants=(declare_fa2.VARIANT, declare_fa3.VARIANT, declare_fa4.VARIANT, *providers.VARIANTS),
    )
