"""Tensor helpers that more than one backend needs."""

import math

import torch
from torch import Tensor

from .._data.pattern import Pattern


def is_aligned(tensor: Tensor, elements: int = 8) -> bool:
    """Whether its last axis is contiguous, and every row starts on a multiple of `elements`."""
    *outer, last = tensor.stride()
    return last == 1 and math.gcd(elements, tensor.storage_offset(), *outer) == elements


def aligned(tensor: Tensor, elements: int = 8) -> Tensor:
    """Make a tensor fit for a kernel's wide loads.

    Args:
        tensor: Any strided view.
        elements: Every row must start on a multiple of this many elements.

    Returns:
        The tensor itself if its last axis is contiguous and its rows are so aligned, or else a contiguous copy.
    """
    return tensor if is_aligned(tensor, elements) else tensor.clone(memory_format=torch.contiguous_format)


def visible_keys(
    reach: Pattern | tuple[int | None, int | None],
    q_len: int,
    kv_len: int,
    device: torch.device,
    first_position: int | None = None,
) -> Tensor:
    """Build the boolean mask of a pattern.

    Args:
        reach: `spec.pattern`; or a pair (left, right), such as `spec.reach`.
        q_len: The number of queries.
        kv_len: The number of keys.
        device: Where to build it.
        first_position: Where the first query sits among the keys. By default the last one sits at the last key.

    Returns:
        A (q_len, kv_len) mask, in which True attends.
    """
    pattern, first = Pattern(*reach), kv_len - q_len if first_position is None else first_position
    positions, keys = torch.arange(first, first + q_len, device=device)[:, None], torch.arange(kv_len, device=device)
    return (keys >= pattern.first_key(positions)).logical_and_(keys < pattern.end_key(positions, kv_len))


def without_keys(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The result for queries that see no key. Gradients flow, and are zero.

    Args:
        q: (..., H, D) queries.
        k: Any keys; only their gradient matters.
        v: (..., Dv) values; only their gradient and last axis matter.
        sinks: (H,) sink logits, if any.

    Returns:
        `(out, lse)`: zeros of (..., H, Dv), and a float32 (..., H) LSE of -inf or of the sinks.
    """
    zero = q.new_zeros(())
    for tensor in (q, k, v, sinks):
        if tensor is not None and tensor.requires_grad:
            zero = zero + tensor[..., :0].sum().to(q.dtype)
    lse = q.new_full(q.shape[:-1], -torch.inf if sinks is None else 0, dtype=torch.float32) + zero.float()
    return q.new_zeros((*q.shape[:-1], v.shape[-1])) + zero, lse if sinks is None else lse + sinks.float()


def merge_stacked(outs: Tensor, lses: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Join results over disjoint sets of keys, without the checks of `merge_attention`.

    Args:
        outs: The parts' outputs, stacked along `dim`. They must be finite.
        lses: Their LSEs, with the same axes less the last.
        dim: The axis of the parts, counted from the front.

    Returns:
        `(out, lse)` over all keys, without that axis.
    """
    peak = lses.detach().amax(dim, keepdim=True)
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0)
    weights = (lses - peak).exp()
    # Rows without keys divide by 1, so that neither the result nor its gradient is NaN.
    total = weights.sum(dim, keepdim=True).masked_fill(empty, 1)
    out = (outs * (weights / total).unsqueeze(-1)).sum(dim)
    return out.to(outs.dtype), (total.log() + peak).masked_fill(empty, -torch.inf).squeeze(dim)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add sinks to a result that was computed without them. A sink is one more key, whose value is zero.

    Args:
        out: The (..., H, Dv) output.
        lse: Its (..., H) LSE, in natural log.
        sinks: (H,) sink logits.

    Returns:
        `(out, lse)` with the sinks in the softmax's denominator.
    """
    if not (torch.is_grad_enabled() and (out.requires_grad or lse.requires_grad or sinks.requires_grad)):
        # Far fewer launches. It is NaN only where there is neither a key nor a sink, and the output is 0 anyway.
        kept = (lse - sinks).sigmoid_().nan_to_num_(0)
        return (out * kept[..., None]).to(out.dtype), torch.logaddexp(lse, sinks.to(lse.dtype))
    both = torch.stack([lse, sinks.to(lse.dtype).expand_as(lse)])
    # Merging the values 1 and 0 gives the share of the weight that the real keys keep.
    share, lse = merge_stacked(torch.stack([torch.ones_like(lse), torch.zeros_like(lse)])[..., None], both)
    return (out * share).to(out.dtype), lse
