"""FlashAttention-4 from the flash-attn-4 package."""

from typing import Any, ClassVar

from flash_attn import cute as upstream
from torch import Tensor

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Result

from .flash import Flash, head_scales, pair, sequences_of
from .ladder import climb


class Flash4(Flash):
    # Some versions take -1 for a real bound.
    unbounded = None
    _first_sm: ClassVar[int | None] = None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        sm = setup.platform.sm
        Flash4._first_sm = Flash4._first_sm or sm
        if sm != Flash4._first_sm:
            raise AttentionError(
                f"FA4 compiles for one architecture in a process, and has SM{Flash4._first_sm} already."
            )
        self._can_split = sm is not None and sm // 10 in (10, 11)

    def warmup(self) -> None:
        climb(self)

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        options |= {"deterministic": self.deterministic, "return_lse": call.return_lse}
        if sinks is not None:
            options["learnable_sink"] = sinks.float()
        if call.k_scales is not None or call.v_scales is not None:
            k_scales, v_scales = (None if each is None else each.contiguous() for each in head_scales(call))
            options["scales"] = upstream.TensorwiseScales(k=k_scales, v=v_scales)
        if call.batch is None or self.spec.form == "dense":
            return pair(upstream.flash_attn_func(q, k, v, **options))
        options |= sequences_of(call)
        if self.spec.paged:
            options |= {"page_table": call.batch.device.page_table, "seqused_k": call.batch.device.kv_lens}
            options |= {"cu_seqlens_k": None, "num_splits": 0 if self._can_split else 1}
        return pair(upstream.flash_attn_varlen_func(q, k, v, **options))
