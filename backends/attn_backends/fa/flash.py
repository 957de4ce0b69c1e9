"""The conversions that every generation needs, around the call that differs."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_registry import Setup
from attn_registry.toolkit import (
    Call,
    Kernel,
    Result,
    addressable,
    aligned,
    check_cache_strides,
    first_order_only,
    rounded_query,
    run_in_slices,
)

from .common import ROCM_OFFSETS


class Flash(Kernel):
    #: How this generation writes a side without a bound.
    unbounded: int | None = -1
    #: It loads whole tiles of V, past the last sequence too, and a weight of 0 does not hide a NaN.
    reads_padding = True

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
        self._name, self._rocm = setup.variant or "fa", setup.platform.kind == "rocm"

    @abstractmethod
    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Result:
        """Upstream's result, whose LSE has heads before tokens."""

    def run(self, call: Call) -> Result:
        return run_in_slices(self.launch, call, self.spec.form)

    def launch(self, call: Call) -> Result:
        spec = self.spec
        attend = partial(self.attend, call, softmax_scale=spec.softmax_scale * call.k_scale, **self._options)
        out, lse = first_order_only(attend, *self._inputs(call), call.sinks)

        if out.requires_grad:
            # It is None where only the LSE has a gradient.
            out.register_hook(lambda grad: None if grad is None else self._readable(grad))
        if spec.kv_dtype:
            # An fp8 kernel writes bfloat16, whose range leaves room to scale afterwards.
            out = (out if call.v_scale == 1 else out * call.v_scale).to(call.q.dtype)
        if lse is None or not call.return_lse:
            return out, None
        # A row without keys has +inf there, which would spoil a merge.
        lse = lse.transpose(-1, -2).reshape(out.shape[:-1])
        return out, lse.masked_fill(lse == torch.inf, -torch.inf)

    def _inputs(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, batch = call.q, call.k, call.v, call.batch
        if self.spec.paged:
            check_cache_strides(self._name, k, v)
            return rounded_query(q, k.dtype) if self.spec.kv_dtype else self._readable(q), k, v
        if self.reads_padding and self.spec.form == "varlen" and batch and (batch.fixed or batch.device_plan):
            padding = torch.arange(len(v), device=v.device) >= batch.device.cu_seqlens_k[-1]
            v = v.masked_fill(padding[:, None, None], 0)
        return self._readable(q), self._readable(k), self._readable(v)

    def _readable(self, tensor: Tensor) -> Tensor:
        tensor = addressable(self._name, tensor, ROCM_OFFSETS) if self._rocm else tensor
        # Upstream's 16-byte loads check nothing. It pads, and so copies, the other sizes itself.
        return tensor if self.spec.head_size % 8 else aligned(tensor)


def sequences_of(call: Call) -> dict[str, Any]:
    """The keywords of a varlen call."""
    assert call.batch is not None
    return {
        "cu_seqlens_q": call.batch.device.cu_seqlens_q,
        "cu_seqlens_k": call.batch.device.cu_seqlens_k,
        "max_seqlen_q": call.batch.max_q_len,
        "max_seqlen_k": call.batch.max_kv_len,
    }


def as_varlen(function: Callable[..., Any], call: Call, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Result:
    """Calls a build that has no dense function. The LSE stays (heads, tokens)."""
    if q.ndim == 3:
        return pair(function(q=q, k=k, v=v, **sequences_of(call), **options))
    size = len(q)
    for side, length in (("q", q.shape[1]), ("k", k.shape[1])):
        offsets = torch.arange(0, (size + 1) * length, length, dtype=torch.int32, device=q.device)
        options |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": length}
    out, lse = pair(function(q=q.flatten(0, 1), k=k.flatten(0, 1), v=v.flatten(0, 1), **options))
    return torch.unflatten(out, 0, (size, -1)), lse


def head_scales(call: Call) -> tuple[Tensor | None, Tensor | None]:
    """The scales of K and V that are tensors, as (requests, KV heads)."""
    size = call.batch.size if call.batch else 0
    k, v = (None if each is None else each.expand(size, -1) for each in (call.k_scales, call.v_scales))
    return k, v


def pair(result: Tensor | tuple[Tensor, ...]) -> Result:
    """Upstream returns the output alone, or a tuple whose length depends on the call and the version."""
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1])
