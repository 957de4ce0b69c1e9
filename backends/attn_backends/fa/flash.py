"""The conversions that every generation needs, around the call that differs."""

from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_registry import Setup
from attn_registry.toolkit import Call, Kernel, Result, aligned, check_cache_strides, first_order_only, rounded_query


class Flash(Kernel):
    #: How this generation writes a side without a bound.
    unbounded: int | None = -1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        left, right = spec.reach
        # A single query sits at the last key, so nothing lies to its right.
        causal = spec.causal or spec.form == "decode"
        sides = (left, 0 if causal else right) if spec.window else (None, None)
        self._options: dict[str, Any] = {
            "causal": causal,
            "window_size": tuple(self.unbounded if side is None else side for side in sides),
            "softcap": spec.softcap or 0.0,
        }
        self.deterministic = "deterministic" in spec.needs

    @abstractmethod
    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        """Upstream's result, whose LSE has heads before tokens."""

    def run(self, call: Call) -> Result:
        spec, q, k, v = self.spec, call.q, call.k, call.v
        if spec.paged:
            check_cache_strides(self.setup.variant or "fa", k, v)
            q = rounded_query(q, k.dtype) if spec.kv_dtype else aligned(q)
        elif spec.head_size % 8 == 0:
            # Upstream's 16-byte loads check nothing. It pads, and so copies, the other sizes itself.
            q, k, v = aligned(q), aligned(k), aligned(v)
        attend = partial(self.attend, call, softmax_scale=spec.softmax_scale * call.k_scale, **self._options)
        out, lse = first_order_only(attend, q, k, v, call.sinks)

        if out.requires_grad and spec.head_size % 8 == 0:
            out.register_hook(aligned)
        if spec.kv_dtype:
            # An fp8 kernel writes bfloat16, whose range leaves room to scale afterwards.
            out = (out if call.v_scale == 1 else out * call.v_scale).to(call.q.dtype)
        if lse is None or not call.return_lse:
            return out, None
        # A row without keys has +inf there, which would spoil a merge.
        lse = lse.transpose(-1, -2).reshape(out.shape[:-1])
        return out, lse.masked_fill(lse == torch.inf, -torch.inf)


def sequences_of(call: Call) -> dict[str, Any]:
    """The keywords of a varlen call."""
    assert call.batch is not None
    return {
        "cu_seqlens_q": call.batch.device.cu_seqlens_q,
        "cu_seqlens_k": call.batch.device.cu_seqlens_k,
        "max_seqlen_q": call.batch.max_q_len,
        "max_seqlen_k": call.batch.max_kv_len,
    }


def pair(result: Tensor | tuple[Tensor, ...]) -> Result:
    """Upstream returns the output alone, or a tuple whose length depends on the call and the version."""
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1])
