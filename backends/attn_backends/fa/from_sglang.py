"""FlashAttention-3 from sgl-fa3, the build that SGLang brings."""

from typing import Any

import sgl_fa3
from torch import Tensor

from attn_registry.toolkit import Call, Result

from .flash import as_varlen, pair
from .flash3 import Fork3, cache_of


class Sglang3(Fork3):
    def forward(self, call: Call, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, **options: Any) -> Result:
        options |= {"sinks": call.sinks, "return_softmax_lse": call.return_lse}
        if self.spec.paged:
            return pair(sgl_fa3.flash_attn_with_kvcache(q, k, v, qv=qv, **cache_of(call), **options))
        return as_varlen(sgl_fa3.flash_attn_varlen_func, call, q, k, v, **options)
