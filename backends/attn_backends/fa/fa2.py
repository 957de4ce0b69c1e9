"""The calls of FlashAttention-2."""

from typing import Any

from flash_attn import flash_attn_interface as upstream
from torch import Tensor

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Result

from .declare_fa2 import beyond_amd_triton
from .flash import Flash, pair, sequences_of


class Flash2(Flash):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # Later versions fall back to that build by themselves, with only a warning.
        if getattr(upstream, "USE_TRITON_ROCM", False) and (lacking := beyond_amd_triton(setup.spec)):
            raise AttentionError(f"flash-attn has loaded its Triton build for AMD, which lacks {', '.join(lacking)}.")
        # After 2.8.3, the paged kvcache call reads a length back to the host, which no graph can capture.
        self._kvcache_syncs = not (setup.platform.version("flash-attn") or "").startswith(
            ("2.7.", "2.8.0", "2.8.1", "2.8.2", "2.8.3")
        )

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        batch, form = call.batch, self.spec.form
        if call.alibi_slopes is not None:
            options["alibi_slopes"] = call.alibi_slopes.float().contiguous()
        if batch is not None and self.spec.paged:
            options["block_table"] = batch.device.page_table
            if form == "decode" and not (self._kvcache_syncs and batch.fixed):
                options |= {"cache_seqlens": batch.device.kv_lens, "return_softmax_lse": call.return_lse}
                out, lse = pair(upstream.flash_attn_with_kvcache(q[:, None], k, v, **options))
                return out[:, 0], lse

        options |= {
            "dropout_p": call.dropout,
            "deterministic": self.deterministic,
            "return_attn_probs": call.return_lse,
        }
        if form == "dense":
            return pair(upstream.flash_attn_func(q, k, v, **options))
        sequences = sequences_of(call)
        if form != "decode":
            # At 1, it takes every sequence to have exactly one query.
            sequences["max_seqlen_q"] = max(2, sequences["max_seqlen_q"])
        return pair(upstream.flash_attn_varlen_func(q, k, v, **sequences, **options))
