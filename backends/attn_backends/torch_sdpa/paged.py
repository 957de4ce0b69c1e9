"""Reading a paged cache: requests with one query in blocks side by side, and longer ones one at a time.

Only slots that hold a request's tokens are ever read, because a masked NaN would still spoil the sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_registry.toolkit import Batch, Call, Result, merge_stacked

from .dense import KEY_BLOCK, attend, joined, with_sinks
from .problem import Rules

# Keys gathered at a time. A CPU's are still in its cache when the kernel reads them.
_CPU_BYTES, _GPU_BYTES = 8 << 20, 256 << 20


@dataclass(frozen=True)
class Group:
    """Requests with one query and similar lengths. Their keys are aligned right, and cut into equal blocks."""

    requests: Tensor
    #: Each request's row of q.
    rows: Tensor
    blocks: int
    #: For each key, (requests * blocks, block size). Padding repeats a real key, and is masked.
    slots: Tensor
    real: Tensor

    @classmethod
    def of(cls, batch: Batch, requests: Sequence[int], blocks: int, size: int, left: int | None) -> "Group":
        indices = batch.device
        ids = torch.tensor(requests, device="cpu").to(indices.kv_lens.device, non_blocking=indices.kv_lens.is_cuda)
        return cls(ids, indices.cu_seqlens_q[ids].long(), blocks, *_locate(batch, ids, blocks, size, left))

    def refresh(self, batch: Batch, left: int | None) -> None:
        slots, real = _locate(batch, self.requests, self.blocks, self.slots.shape[1], left)
        self.slots.copy_(slots)
        self.real.copy_(real)


def _locate(batch: Batch, requests: Tensor, blocks: int, size: int, left: int | None) -> tuple[Tensor, Tensor]:
    page_size = batch.page_size or 1
    lengths = batch.device.kv_lens[requests].long()[:, None]
    first = torch.zeros_like(lengths) if left is None else (lengths - 1 - left).clamp(min=0)
    tokens = lengths - blocks * size + torch.arange(blocks * size, device=lengths.device)
    real, tokens = tokens >= first, torch.maximum(tokens, first)
    pages = batch.device.page_table[requests].gather(1, tokens // page_size).long()
    return (pages * page_size + tokens % page_size).view(-1, size), real.view(-1, size)


def group_single_queries(batch: Batch, left: int | None) -> list[Group]:
    by_shape: dict[tuple[int, int], list[int]] = {}
    for request, (q_len, kv_len) in enumerate(zip(batch.q_lens, batch.kv_lens, strict=True)):
        keys = batch.max_kv_len if batch.fixed else kv_len
        if q_len == 1 and keys:
            keys = keys if left is None else min(keys, left + 1)
            by_shape.setdefault(_block_shape(keys, batch.device.kv_lens.is_cpu), []).append(request)
    return [Group.of(batch, requests, blocks, size, left) for (blocks, size), requests in by_shape.items()]


def _block_shape(keys: int, on_cpu: bool) -> tuple[int, int]:
    """How many blocks of which size. Padding costs a CPU time; on a GPU, more groups would cost more."""
    if keys <= KEY_BLOCK:
        return 1, max(16, 1 << (keys - 1).bit_length())
    if on_cpu:
        size = KEY_BLOCK if keys > 16 * KEY_BLOCK else KEY_BLOCK // 2
        return -(-keys // size), size
    return (1 << (keys - 1).bit_length()) // KEY_BLOCK, KEY_BLOCK


class CacheReader:
    """Gathers keys for one call, into buffers that every chunk reuses."""

    def __init__(self, call: Call, most_tokens: int) -> None:
        self._caches, self._dtype = (call.k, call.v), call.q.dtype
        self._buffers = [_bytes(cache).new_empty((most_tokens, *cache.shape[2:])) for cache in self._caches]

    def read(self, slots: Tensor) -> Iterator[Tensor]:
        """K and V as (*slots.shape, heads, size). Every fp8 value is exact in the query's dtype."""
        for cache, buffer in zip(self._caches, self._buffers, strict=True):
            if cache.is_contiguous():
                keys = torch.index_select(_bytes(cache).flatten(0, 1), 0, slots.flatten(), out=buffer[: slots.numel()])
            else:
                keys = _bytes(cache)[slots // cache.shape[1], slots % cache.shape[1]]
            yield keys.view(cache.dtype).to(self._dtype).reshape(*slots.shape, *cache.shape[2:])


def _bytes(cache: Tensor) -> Tensor:
    """fp8 has no indexing kernels on some devices."""
    return cache.view(torch.uint8) if cache.element_size() == 1 else cache


def attend_groups(call: Call, groups: Sequence[Group], rules: Rules) -> Iterator[tuple[Tensor, Result]]:
    """Each group's rows of q, and its result."""
    budget = (_CPU_BYTES if call.q.is_cpu else _GPU_BYTES) // (call.k.shape[2:].numel() * call.q.element_size())
    tokens = min(max(budget, KEY_BLOCK), max((group.slots.numel() for group in groups), default=0))
    reader = CacheReader(call, tokens)
    for group in groups:
        yield group.rows, _attend_group(call, group, rules, reader, tokens // group.slots.shape[1])


def _attend_group(call: Call, group: Group, rules: Rules, reader: CacheReader, chunk: int) -> Result:
    blocks, size = group.blocks, group.slots.shape[1]
    want_lse = rules.want_lse or blocks > 1 or call.sinks is not None
    rules = rules._replace(left=None, right=None, want_lse=want_lse)
    queries = call.q[group.rows].repeat_interleave(blocks, 0)[:, None]
    parts = []
    for q, slots, real in zip(queries.split(chunk), group.slots.split(chunk), group.real.split(chunk), strict=True):
        k, v = reader.read(slots)
        parts.append(attend(q, k, v, rules, real[:, None, None], None, call.alibi_slopes))
    out, lse = joined(parts, 0, want_lse)

    if call.batch is not None and call.batch.fixed:
        # A graph plan's empty requests have no real key to repeat, so what they read may be NaN.
        empty = ~group.real[:, -1, None, None]
        out, lse = (
            out.masked_fill(empty[..., None], 0),
            None if lse is None else lse.masked_fill(empty, -torch.inf),
        )
    if lse is None:
        return out[:, 0], None
    out, lse = out.reshape(-1, blocks, *out.shape[2:]), lse.reshape(-1, blocks, lse.shape[2])
    if call.alibi_slopes is not None:
        # Each block measured distances from its own last key.
        behind = torch.arange((blocks - 1) * size, -1, -size, device=lse.device)
        lse = lse - behind[:, None] * call.alibi_slopes.to(lse.dtype)
    out, lse = merge_stacked(out, lse, 1) if blocks > 1 else (out[:, 0], lse[:, 0])
    return (out, lse) if call.sinks is None else with_sinks(out, lse, call.sinks)


def attend_request(call: Call, batch: Batch, request: int, rows: slice, rules: Rules) -> Result:
    """One request with several queries."""
    size, kv_len = call.k.shape[1], batch.kv_lens[request]
    first = 0 if rules.left is None else max(0, kv_len - batch.q_lens[request] - rules.left)
    pages = batch.device.page_table[request, first // size : -(-kv_len // size)]
    tokens = slice(first % size, first % size + kv_len - first)
    k, v = (_bytes(cache)[pages].flatten(0, 1)[tokens].view(cache.dtype).to(call.q.dtype) for cache in (call.k, call.v))
    out, lse = attend(call.q[None, rows], k[None], v[None], rules, None, call.sinks, call.alibi_slopes)
    return out[0], None if lse is None else lse[0]
