"""FlashAttention-2 from torch's own CUDA build, called as the op below its SDPA."""

from typing import Any

import torch
from torch import Tensor

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Result

from .flash2 import Flash2


class Torch2(Flash2):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
            raise AttentionError(f"torch {torch.__version__} was built without FlashAttention.")

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        if self.spec.form != "dense":
            return super().attend(call, q, k, v, sinks, **options)
        return self.varlen(call, q, k, v, None, max_seqlen_q=q.shape[1], max_seqlen_k=k.shape[1], **options)

    def varlen(self, call: Call, q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None, **options: Any) -> Result:
        # Unlike SDPA's, this op's causal rule is aligned bottom-right. Its schema has a table from torch 2.13.
        paging = {} if kv_lens is None else {"seqused_k": kv_lens, "block_table": options["block_table"]}
        left, right = options["window_size"]
        out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            q,
            k,
            v,
            options.get("cu_seqlens_q"),
            options.get("cu_seqlens_k"),
            options["max_seqlen_q"],
            options["max_seqlen_k"],
            call.dropout,
            options["causal"],
            False,
            scale=options["softmax_scale"],
            window_size_left=left,
            window_size_right=right,
            **paging,
        )
        return out, lse
