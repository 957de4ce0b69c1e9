"""What every build of FlashAttention-3 needs around its calls."""

import dataclasses
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from attn_registry.toolkit import Call, Result, with_sinks

from .flash import Flash, head_scales

#: The most memory that one call's partial results may take when it splits the keys.
SPLIT_BYTES = 128 << 20
_MOST_SPLITS, _SMS, _TILE = 128, 132, 128


class Flash3(Flash):
    can_split = True

    @abstractmethod
    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, **options: Any) -> Result:
        """This build's call. With `qv`, the scores are q K + qv V."""

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        options["num_splits"] = self._splits(call) if self.can_split and not call.needs_grad else 1
        if self.spec.kv_dtype:
            options["k_descale"], options["v_descale"] = head_scales(call)
        if not self.spec.latent:
            return self.forward(call, q, k, v, None, **options)
        shared = self.spec.head_size_v
        return self.forward(call, q[..., shared:], k[..., shared:], v, q[..., :shared], **options)

    def _splits(self, call: Call) -> int:
        """0 lets it choose. It then plans for one long sequence, yet allocates every split for all rows."""
        spec, batch = self.spec, call.batch
        room = SPLIT_BYTES // (call.q.numel() // spec.head_size * (spec.head_size_v + 1) * 4)
        if room >= _MOST_SPLITS:
            return 0
        if batch is None or spec.form == "dense":
            sequences, q_len, kv_len = len(call.q), call.q.shape[1], call.k.shape[1]
        else:
            # With packed sequences this is a bound, and the device splits each as far as it pays.
            sequences, q_len, kv_len = 1, batch.max_q_len, batch.max_kv_len
        tiles = sequences * spec.num_kv_heads * -(-q_len * spec.group_size // _TILE)
        return max(1, min(room, _SMS // max(1, tiles), spec.pattern.most_keys(kv_len) // (4 * _TILE)))

    def warmup(self) -> None:
        # A small call splits nothing, so a runner that measures its peak memory would miss this.
        if self.can_split:
            torch.empty(SPLIT_BYTES, dtype=torch.uint8, device=self.device)


class Fork3(Flash3):
    """vLLM's fork and SGLang's. Their kernel takes sinks, and where it cannot, they go in through the LSE."""

    def launch(self, call: Call) -> Result:
        spec, sinks = self.spec, call.sinks
        if sinks is None:
            return super().launch(call)
        fit = sinks.dtype == torch.bfloat16 and spec.num_heads <= 64 and spec.head_size == spec.head_size_v
        # It leaves the sink out of the LSE of a tile without keys.
        if fit and not call.return_lse:
            return super().launch(dataclasses.replace(call, sinks=sinks.contiguous()))
        out, lse = super().launch(dataclasses.replace(call, sinks=None, return_lse=True))
        assert lse is not None
        return with_sinks(out, lse, sinks)


def cache_of(call: Call) -> dict[str, Any]:
    """The keywords of a kvcache call."""
    assert call.batch is not None
    indices = call.batch.device
    return {
        "page_table": indices.page_table,
        "cache_seqlens": indices.kv_lens,
        "cu_seqlens_q": indices.cu_seqlens_q,
        "max_seqlen_q": call.batch.max_q_len,
    }
