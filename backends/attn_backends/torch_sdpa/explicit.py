"""One tile by the formula, for the options that no fused kernel has. Inputs are float32 or float64."""

import torch
from torch import Tensor

from attn_registry.toolkit import Result, visible_keys

from .problem import Inputs, Rules


def attend_explicitly(inputs: Inputs, rules: Rules, position: int, generator: torch.Generator | None) -> Result:
    """Works in place, unless autograd is recording."""
    recording = inputs.needs_grad
    scores = _scores(inputs, rules, position, recording)

    lse = total = None
    if inputs.mask is None and not rules.want_lse:
        weights = scores.softmax(-1) if recording else torch.softmax(scores, -1, out=scores)
    else:
        peak = scores.detach().amax(-1, keepdim=True)
        empty = peak == -torch.inf
        weights = scores.sub_(peak.masked_fill_(empty, 0)).exp_()
        total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
        lse = (total.log() + peak).masked_fill(empty, -torch.inf).squeeze(-1)
    if rules.dropout:
        kept = torch.empty_like(weights).bernoulli_(1 - rules.dropout, generator=generator)
        weights = weights * kept.div_(1 - rules.dropout)

    v = inputs.v
    out = (weights.reshape(*v.shape[:2], -1, v.shape[2]) @ v).view(*inputs.q.shape[:3], -1)
    return out if total is None else out / total, lse


def _scores(inputs: Inputs, rules: Rules, position: int, recording: bool) -> Tensor:
    q, k, _, mask, slopes = inputs
    q_len, kv_len = q.shape[2], k.shape[2]
    # A KV head's whole query group goes through one product, so K is never repeated.
    folded = (q * (rules.scale / (rules.softcap or 1))).reshape(*k.shape[:2], -1, q.shape[3])
    # With very few queries, BLAS streams through K about twice as fast as its left operand.
    scores = (k @ folded.mT).mT.contiguous() if q_len == 1 and q.is_cpu else folded @ k.mT
    scores = scores.view(*q.shape[:3], kv_len)

    if rules.softcap is not None:
        scores = scores.tanh() * rules.softcap if recording else scores.tanh_().mul_(rules.softcap)
    if slopes is not None:
        queries = torch.arange(position, position + q_len, device=q.device)
        distance = (queries[:, None] - torch.arange(kv_len, device=q.device)).abs_().to(q.dtype)
        scores.addcmul_(slopes[:, None, None], distance, value=-1)
    if mask is not None and mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -torch.inf)
    elif mask is not None:
        scores.add_(mask)

    # Only the keys at the tile's two edges are hidden from some of its queries.
    left_end, right_start = rules.pattern.first_key(position + q_len - 1), rules.pattern.end_key(position, kv_len)
    for start, end in ((0, min(left_end, kv_len)), (max(right_start, 0), kv_len)):
        if start < end:
            visible = visible_keys(rules.pattern.without_first(start), q_len, end - start, q.device, position - start)
            scores[..., start:end].masked_fill_(~visible, -torch.inf)
    return scores
