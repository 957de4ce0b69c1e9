"""Tensor helpers that more than one backend needs."""

import math

import torch
from torch import Tensor


def is_aligned(tensor: Tensor, elements: int = 8) -> bool:
    """Whether its last axis is contiguous, and every row starts on a multiple of `elements`."""
    *outer, last = tensor.stride()
    return last == 1 and math.gcd(elements, tensor.storage_offset(), *outer) == elements


def aligned(tensor: Tensor, elements: int = 8) -> Tensor:
    """The tensor, or a contiguous copy if a kernel's wide loads would misread it."""
    return tensor if is_aligned(tensor, elements) else tensor.clone(memory_format=torch.contiguous_format)


def visible_keys(
    reach: tuple[int | None, int | None],
    q_len: int,
    kv_len: int,
    device: torch.device,
    first_position: int | None = None,
) -> Tensor:
    """A (q_len, kv_len) mask for `spec.reach`; True attends.

    The first query sits at `first_position` among the keys. By default the last one sits at the last key.
    """
    left, right = reach
    position = kv_len - q_len if first_position is None else first_position
    visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=device)
    if right is not None and position + right < kv_len:
        visible.tril_(position + right)
    if left is not None and position - left > -q_len:
        visible.triu_(position - left)
    return visible


def without_keys(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and LSE of queries (..., H, D) that see no key. Gradients flow, and are zero."""
    zero = q.new_zeros(())
    for tensor in (q, k, v, sinks):
        if tensor is not None and tensor.requires_grad:
            zero = zero + tensor[..., :0].sum().to(q.dtype)
    lse = q.new_full(q.shape[:-1], -torch.inf if sinks is None else 0, dtype=torch.float32) + zero.float()
    return q.new_zeros((*q.shape[:-1], v.shape[-1])) + zero, lse if sinks is None else lse + sinks.float()


def merge_stacked(outs: Tensor, lses: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Joins results over disjoint sets of keys that are stacked along `dim`, which counts from the front."""
    peak = lses.detach().amax(dim, keepdim=True)
    blind = peak == -torch.inf
    peak = peak.masked_fill(blind, 0)
    weights = (lses - peak).exp()
    # Rows without keys divide by 1, so that neither the result nor its gradient is NaN.
    total = weights.sum(dim, keepdim=True).masked_fill(blind, 1)
    out = (outs * (weights / total).unsqueeze(-1)).sum(dim)
    return out.to(outs.dtype), (total.log() + peak).masked_fill(blind, -torch.inf).squeeze(dim)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds sinks to a result that was computed without them. A sink is one more key, whose value is zero."""
    if not (torch.is_grad_enabled() and (out.requires_grad or lse.requires_grad or sinks.requires_grad)):
        # Far fewer launches. It is NaN only where there is neither a key nor a sink, and the output is 0 anyway.
        kept = (lse - sinks).sigmoid_().nan_to_num_(0)
        return (out * kept[..., None]).to(out.dtype), torch.logaddexp(lse, sinks.to(lse.dtype))
    both = torch.stack([lse, sinks.to(lse.dtype).expand_as(lse)])
    # Merging the values 1 and 0 gives the share of the weight that the real keys keep.
    share, lse = merge_stacked(torch.stack([torch.ones_like(lse), torch.zeros_like(lse)])[..., None], both)
    return (out * share).to(out.dtype), lse
