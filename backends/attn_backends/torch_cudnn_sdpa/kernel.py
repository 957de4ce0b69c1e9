"""The op skips torch's gates and its preparation of inputs, so both are done here."""

import torch
from torch import Tensor
from torch.backends import cuda

from attn_registry import AttentionError, Setup
from attn_registry.toolkit import Call, Kernel, Result, aligned, visible_keys


class Cudnn(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # With the switch off, as vLLM leaves it, the gate refuses everything and so says nothing.
        if self.device.type == "cuda" and cuda.cudnn_sdp_enabled() and not self.torch_accepts():
            raise AttentionError(f"torch {torch.__version__} does not accept this layer for cuDNN.")

    def torch_accepts(self) -> bool:
        spec = self.spec
        shapes = (
            (spec.num_heads, spec.head_size),
            (spec.num_kv_heads, spec.head_size),
            (spec.num_kv_heads, spec.head_size_v),
        )
        with torch.inference_mode(False), torch.enable_grad():
            q, k, v = (
                torch.empty(1, heads, 128, size, dtype=getattr(torch, spec.dtype), device=self.device)
                for heads, size in shapes
            )
            q.requires_grad_("grad" in spec.needs)
            return cuda.can_use_cudnn_attention(
                cuda.SDPAParams(q, k, v, None, spec.dropout, spec.causal, spec.group_size > 1)
            )

    def run(self, call: Call) -> Result:
        q, k, v = (aligned(each).transpose(1, 2) for each in (call.q, call.k, call.v))
        # The op's own causal rule is aligned top-left, which agrees with ours only on a square.
        flag = self.spec.causal and call.mask is None and q.shape[2] == k.shape[2]
        bias, empty = (None, None) if flag else self._bias(call)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias, call.return_lse or call.needs_grad, call.dropout, flag, False, scale=self.spec.softmax_scale
        )
        lse = lse.reshape(q.shape[:3]).detach() if call.return_lse else None
        if empty is not None:
            out, lse = out.masked_fill(empty, 0), None if lse is None else lse.masked_fill(empty[..., 0], -torch.inf)
        return out.transpose(1, 2), None if lse is None else lse.transpose(1, 2)

    def _bias(self, call: Call) -> tuple[Tensor | None, Tensor | None]:
        """Additive, in q's dtype, and with four axes: it misreads anything else. And the rows that it hides whole."""
        q, mask, q_len, kv_len = call.q, call.mask, call.q.shape[1], call.k.shape[1]
        if mask is None and not self.spec.causal:
            return None, None
        if mask is None or mask.dtype == torch.bool:
            bias = q.new_zeros((1, 1, 1, 1)) if mask is None else torch.where(mask, q.new_zeros(()), -torch.inf)
        else:
            # The lowest float32 is a finite bias, and must stay one in 16 bits.
            bias = torch.where(mask == -torch.inf, mask, mask.float().clamp(min=torch.finfo(q.dtype).min)).to(q.dtype)
        if self.spec.causal:
            bias = torch.where(visible_keys((None, 0), q_len, kv_len, q.device), bias, -torch.inf)
        empty = bias.amax(-1, keepdim=True) == -torch.inf
        # Rows start on 16-byte boundaries. Those without keys run unmasked, and are overwritten afterwards.
        padded = q.new_zeros((*bias.shape[:2], q_len, -(-kv_len // 8) * 8))
        return padded[..., :kv_len].copy_(bias).masked_fill_(empty, 0), empty
