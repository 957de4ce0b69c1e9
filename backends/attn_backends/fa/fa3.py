"""FlashAttention-3 from upstream's own build."""

import importlib
import importlib.util
from typing import Any

from torch import Tensor

from attn_registry import Setup
from attn_registry.toolkit import Call, Result

from .declare_fa3 import MODULES
from .flash import pair, sequences_of
from .flash3 import Flash3, cache_of

upstream = importlib.import_module(next(filter(importlib.util.find_spec, MODULES), "flash_attn_interface"))


class Upstream3(Flash3):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.can_split = "SPLIT" not in (setup.platform.facts["fa3_left_out"] or "").split()

    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, **options: Any) -> Result:
        if self.spec.paged:
            options |= {"qv": qv, "return_softmax_lse": call.return_lse, **cache_of(call)}
            return pair(upstream.flash_attn_with_kvcache(q, k, v, **options))

        # Old builds lack the keyword, and are declined where it is needed.
        options |= {"return_attn_probs": True} if call.return_lse else {}
        options["deterministic"] = self.deterministic
        if self.spec.form == "dense":
            return pair(upstream.flash_attn_func(q, k, v, **options))
        return pair(upstream.flash_attn_varlen_func(q, k, v, **sequences_of(call), **options))
