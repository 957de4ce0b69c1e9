"""FlashAttention-2 from the flash-attn package."""

from typing import Any

from flash_attn import flash_attn_interface as upstream
from torch import Tensor

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Result

from .declare_fa2 import beyond_amd_triton
from .flash import pair
from .flash2 import Flash2, slopes_of


class Upstream2(Flash2):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # Later versions fall back to that build by themselves, with only a warning.
        if getattr(upstream, "USE_TRITON_ROCM", False) and (lacking := beyond_amd_triton(setup.spec)):
            raise AttentionError(f"flash-attn has loaded its Triton build for AMD, which lacks {', '.join(lacking)}.")
        # After 2.8.3, the paged kvcache call reads a length back to the host, which no graph can capture.
        version = setup.platform.version("flash-attn") or ""
        self._kvcache_syncs = not version.startswith(("2.8.0", "2.8.1", "2.8.2", "2.8.3"))

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        batch, form = call.batch, self.spec.form
        if batch is None or form == "dense":
            return pair(upstream.flash_attn_func(q, k, v, **options, **slopes_of(call), **self._training(call)))
        if form != "decode" or (self._kvcache_syncs and (batch.fixed or batch.device_plan)):
            return super().attend(call, q, k, v, sinks, **options)
        options |= {"block_table": batch.device.page_table, "cache_seqlens": batch.device.kv_lens, **slopes_of(call)}
        out, lse = pair(
            upstream.flash_attn_with_kvcache(q[:, None], k, v, return_softmax_lse=call.return_lse, **options)
        )
        return out[:, 0], lse

    def varlen(self, call: Call, q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None, **options: Any) -> Result:
        return pair(upstream.flash_attn_varlen_func(q, k, v, **options, **self._training(call)))

    def _training(self, call: Call) -> dict[str, Any]:
        return {"dropout_p": call.dropout, "deterministic": self.deterministic, "return_attn_probs": call.return_lse}
