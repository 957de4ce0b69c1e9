"""Paged decode on a CPU without a gather: scores and sums are sparse products with the cache where it lies."""

import functools
import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from attn_registry.toolkit import Call, Result

from .problem import Rules

# The heads of a group each read a run of this many keys, and all but the first find it in the CPU's cache.
_RUN = 64
# These products use no matrix kernel, so for a larger group, or few keys, gathering is the faster way.
_LARGEST_GROUP, _LEAST_BYTES = 6, 1 << 20


def suits(call: Call, slots: Tensor) -> bool:
    q, k, v = call.q, call.k, call.v
    plain = q.is_cpu and q.dtype == k.dtype == torch.float32 and k.is_contiguous() and v.is_contiguous()
    large = slots.shape[1] >= _RUN and slots.numel() * k.stride(1) * 4 >= _LEAST_BYTES
    fits = max(k.shape[:3].numel(), slots.numel() * q.shape[1]) < 2**31
    return plain and large and fits and q.shape[1] <= _LARGEST_GROUP * k.shape[2] and not call.needs_grad


def sparse_indices(slots: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, Tensor]:
    """For each run and query head, where its entries start, and its rows of a cache seen as (rows, head size)."""
    kv_head = torch.arange(heads, dtype=torch.int32, device="cpu") // (heads // kv_heads)
    rows = (slots.view(-1, 1, _RUN).int() * kv_heads + kv_head[:, None]).view(-1)
    return torch.arange(0, len(rows) + 1, _RUN, dtype=torch.int32, device="cpu"), rows


def attend_in_place(call: Call, q: Tensor, indices: tuple[Tensor, Tensor], bias: Tensor, rules: Rules) -> Result:
    """`q` is (requests, heads, size). Each request has the same number of keys, of which `bias` hides some."""
    _first_sparse_tensor()
    (starts, rows), (requests, heads, size) = indices, q.shape
    keys, values = call.k.view(-1, size), call.v.view(-1, call.v.shape[3])
    bias = bias.view(requests, -1, 1, _RUN)
    queries = (q * (rules.scale / (rules.softcap or 1)))[:, None].expand(-1, bias.shape[1], -1, -1).reshape(-1, size)
    # Its columns are not sorted, which this product does not mind.
    shape = (len(queries), len(keys))
    sampled = torch.sparse_csr_tensor(starts, rows, q.new_zeros(len(rows)), shape, check_invariants=False, device="cpu")
    scores = torch.sparse.sampled_addmm(sampled, queries, keys.T).values().view(requests, -1, heads, _RUN)

    if rules.softcap is not None:
        scores.tanh_().mul_(rules.softcap)
    if call.alibi_slopes is not None:
        distance = torch.arange(bias[0].numel() - 1, -1, -1, device="cpu").view(-1, 1, _RUN)
        scores -= call.alibi_slopes.float()[:, None] * distance
    peak = scores.add_(bias).amax((1, 3), keepdim=True)
    weights = scores.sub_(peak).exp_()
    total = weights.sum((1, 3))
    sums = embedding_bag(rows, values, starts[:-1], mode="sum", per_sample_weights=weights.view(-1))
    return sums.view(requests, -1, heads, sums.shape[1]).sum(1) / total[..., None], total.log() + peak.view(total.shape)


@functools.cache
def _first_sparse_tensor() -> None:
    """torch warns once in a process that these are in beta, which is nothing that our users could act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.eye(1, device="cpu").to_sparse_csr()
