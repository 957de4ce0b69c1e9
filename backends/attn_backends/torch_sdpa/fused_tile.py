"""One tile through a fused kernel: masks become a bias, and head groups fold into the length axis."""

import torch
from torch import Tensor

from attn_registry.toolkit import Result, visible_keys

from .fused import Fused
from .problem import Inputs, Rules

# Up to here a call is bound by reading K and V, and folding reads them once for a group instead of once a head.
_FOLD_UP_TO_QUERIES = 16


def band(rules: Rules, q_len: int, kv_len: int, position: int) -> str:
    """What the pattern hides in a tile: "nothing", the "triangle" of torch's causal flag, or "other"."""
    left, end = rules.pattern.first_key(position + q_len - 1) > 0, rules.pattern.end_key(position, kv_len)
    if not left and end == kv_len:
        return "nothing"
    # torch's ops disagree on how the flag aligns, except on a square.
    return "triangle" if not left and q_len == kv_len and end == 1 else "other"


class FusedTiles:
    """Runs one problem's tiles. Inside a window they all have the same bias, so the last one is kept."""

    def __init__(self, fused: Fused, rules: Rules) -> None:
        self._fused, self._rules = fused, rules
        self._last_band: tuple[tuple[int, int, int], Tensor] | None = None

    def __call__(self, inputs: Inputs, position: int) -> Result:
        q, k, v, mask, _ = inputs
        rules, group = self._rules, inputs.group
        batch, heads, q_len, _ = q.shape
        hidden = band(rules, q_len, k.shape[2], position)
        causal = hidden == "triangle" and mask is None
        bias = None if hidden == "nothing" or causal else self._band(q, k.shape[2], position)

        empty = None
        if mask is not None:
            bias = _with_mask(bias, mask, q, self._fused.lenient)
            if rules.want_lse or not self._fused.lenient:
                empty = bias.amax(-1, keepdim=True) == -torch.inf
                bias = bias.masked_fill(empty, 0)

        folded = group > 1 and q_len <= _FOLD_UP_TO_QUERIES and not causal
        if folded:
            q, bias = q.reshape(batch, heads // group, group * q_len, -1), _folded(bias, group, q_len)
        elif group > 1 and not self._fused.groups:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        out, lse = self._fused.run(q, k, v, bias, causal, rules)

        if folded:
            out = out.reshape(batch, heads, q_len, -1)
        lse = lse.reshape(batch, heads, q_len) if rules.want_lse and lse is not None else None
        if empty is None:
            return out, lse
        return out.masked_fill(empty, 0), None if lse is None else lse.masked_fill(empty[..., 0], -torch.inf)

    def _band(self, q: Tensor, kv_len: int, position: int) -> Tensor:
        key = (q.shape[2], kv_len, position)
        if self._last_band is None or self._last_band[0] != key:
            self._last_band = None
            visible = visible_keys(self._rules.pattern, q.shape[2], kv_len, q.device, position)
            self._last_band = key, torch.where(visible, q.new_zeros(()), -torch.inf)[None, None]
        return self._last_band[1]


def _with_mask(bias: Tensor | None, mask: Tensor, q: Tensor, lenient: bool) -> Tensor:
    if mask.dtype == torch.bool:
        bias = torch.where(mask, q.new_zeros(()) if bias is None else bias, -torch.inf)
    else:
        wide = lenient and q.element_size() == 2 and mask.dtype != q.dtype
        mask = mask.to(torch.float32 if wide else q.dtype)
        bias = mask if bias is None else mask + bias
    return bias if bias.stride(3) == 1 else bias.clone(memory_format=torch.contiguous_format)


def _folded(bias: Tensor | None, group: int, q_len: int) -> Tensor | None:
    if bias is None or bias.shape[1] == bias.shape[2] == 1:
        return bias
    batch, heads, _, keys = bias.shape
    return bias.expand(batch, max(heads, group), q_len, keys).reshape(batch, -1, group * q_len, keys)
