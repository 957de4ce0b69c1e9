"""The calls of FlashAttention-3."""

import importlib
import importlib.util
from typing import Any

from torch import Tensor

from attn_registry import Setup
from attn_registry.toolkit import Call, Result

from .declare_fa3 import MODULES
from .flash import Flash, pair, sequences_of

upstream = importlib.import_module(next(filter(importlib.util.find_spec, MODULES), "flash_attn_interface"))


class Flash3(Flash):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # 0 lets it choose how far to split the keys.
        self._splits = int("SPLIT" in (setup.platform.facts["fa3_left_out"] or "").split())

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        if call.batch is not None and self.spec.paged:
            indices = call.batch.device
            options |= {"page_table": indices.page_table, "cache_seqlens": indices.kv_lens}
            options |= {"cu_seqlens_q": indices.cu_seqlens_q, "max_seqlen_q": call.batch.max_q_len}
            options |= {"num_splits": self._splits, "return_softmax_lse": call.return_lse}
            return pair(upstream.flash_attn_with_kvcache(q, k, v, **options))

        # Old builds lack the keyword, and are declined where it is needed.
        options |= {"return_attn_probs": True} if call.return_lse else {}
        options |= {"deterministic": self.deterministic, "num_splits": 1 if call.needs_grad else self._splits}
        if self.spec.form == "dense":
            return pair(upstream.flash_attn_func(q, k, v, **options))
        return pair(upstream.flash_attn_varlen_func(q, k, v, **sequences_of(call), **options))
