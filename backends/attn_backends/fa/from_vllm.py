"""FlashAttention from vLLM's wheel, where one varlen function serves every generation."""

from typing import Any

from torch import Tensor
from vllm import vllm_flash_attn as upstream

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Result

from .flash import Flash, as_varlen, pair, sequences_of
from .flash2 import Flash2
from .flash3 import Fork3
from .ladder import climb


def _require(generation: int) -> None:
    """Its import swallows an extension that fails to load."""
    if reason := getattr(upstream.flash_attn_interface, f"FA{generation}_UNAVAILABLE_REASON"):
        raise AttentionError(f"vLLM's FlashAttention-{generation} did not load: {reason}")


def _attend(kernel: Flash, call: Call, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Result:
    options |= {"s_aux": options.get("s_aux", call.sinks), "return_softmax_lse": call.return_lse}
    if call.batch is None or not kernel.spec.paged:
        return as_varlen(upstream.flash_attn_varlen_func, call, q, k, v, **options)
    options |= sequences_of(call) | {"cu_seqlens_k": None}
    options |= {"block_table": call.batch.device.page_table, "seqused_k": call.batch.device.kv_lens}
    return pair(upstream.flash_attn_varlen_func(q, k, v, **options))


class Vllm2(Flash2):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _require(2)

    def varlen(self, call: Call, q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None, **options: Any) -> Result:
        options |= {} if kv_lens is None else {"seqused_k": kv_lens, "cu_seqlens_k": None}
        return pair(
            upstream.flash_attn_varlen_func(q, k, v, fa_version=2, return_softmax_lse=call.return_lse, **options)
        )


class Vllm3(Fork3):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _require(3)

    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, **options: Any) -> Result:
        return _attend(self, call, q, k, v, fa_version=3, q_v=qv, **options)


class Vllm4(Flash):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _require(4)

    def warmup(self) -> None:
        climb(self)

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        options |= {"s_aux": None if sinks is None else sinks.float(), "num_splits": 0 if self.spec.paged else 1}
        return _attend(self, call, q, k, v, fa_version=4, **options)
