"""Attention over a paged cache: requests with one query in blocks side by side, longer ones one at a time.

Only slots that hold a request's tokens are ever read, because a masked NaN would still spoil the sum.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_registry import Pattern
from attn_registry.toolkit import Batch, Call, Result, merge_stacked, with_sinks

from . import in_place, selected
from .dense import KEY_BLOCK, attend, joined, solve
from .fused import pick_fused
from .gather import blocks_at_once, check_page_range, checked_pages, gather_caches, gather_pages, is_latent, page_range
from .irregular import Visibility, attend_irregular
from .items import attend_items
from .problem import Inputs, Rules


class Group(NamedTuple):
    """Requests with one query and similar lengths. Their keys are aligned right, and cut into equal blocks."""

    requests: Tensor
    #: Each request's row of q.
    rows: Tensor
    #: (requests * blocks, block size). Padding repeats a real key, which `bias` hides.
    slots: Tensor
    bias: Tensor
    #: The blocks that are all padding, where there can be any. They run unmasked, and are then discarded.
    empty: Tensor | None
    #: The lowest and highest page id, where they have yet to be checked.
    page_range: tuple[int, int] | None
    #: For reading the cache in place. The first layer that does so makes it.
    sparse_indices: list[tuple[Tensor, Tensor]]

    @property
    def shape(self) -> tuple[int, int]:
        """Blocks for each request, and their size."""
        return len(self.slots) // len(self.requests), self.slots.shape[1]


class PagedPlan:
    """A step's requests with one query, in groups. The first call that needs them locates their keys."""

    def __init__(self, batch: Batch, pattern: Pattern, dtype: torch.dtype, by_bound: bool) -> None:
        """With `by_bound`, all requests have one query, and nothing but `max_kv_len` is used of their lengths."""
        self.by_bound = by_bound
        self._batch, self._pattern, self._dtype = batch, pattern, dtype
        self._groups: list[Group] | None = None
        self._single_queries: Tensor | None = None

    def single_queries(self) -> Tensor:
        """The requests of all groups, for a call that selects its keys and so needs none located."""
        if self._single_queries is None:
            self._single_queries = torch.cat([self._batch.device.kv_lens[:0].long(), *self._by_shape().values()])
        return self._single_queries

    def groups(self) -> list[Group]:
        if self._groups is None:
            self._groups = [self._locate(requests, shape) for shape, requests in self._by_shape().items()]
        return self._groups

    def update(self, batch: Batch) -> None:
        self._batch = batch
        if not self.by_bound:
            self._groups = self._single_queries = None
        for group in self._groups or ():
            for old, new in zip(group, self._locate(group.requests, group.shape), strict=True):
                if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
                    old.copy_(new)

    def _by_shape(self) -> dict[tuple[int, int], Tensor]:
        batch, device = self._batch, self._batch.device.kv_lens.device
        on_cpu = device.type == "cpu"
        if self.by_bound:
            shape = _block_shape(self._pattern.most_keys(batch.max_kv_len), on_cpu)
            return {shape: torch.arange(batch.size, device=device)} if batch.size and batch.max_kv_len else {}
        by_shape: dict[tuple[int, int], list[int]] = {}
        for request, kv_len in enumerate(batch.kv_lens):
            if kv_len and in_group(batch, request):
                keys = kv_len - self._pattern.first_key(kv_len - 1)
                by_shape.setdefault(_block_shape(keys, on_cpu), []).append(request)
        return {shape: _on(device, requests) for shape, requests in by_shape.items()}

    def _locate(self, requests: Tensor, shape: tuple[int, int]) -> Group:
        (blocks, size), page_size, indices = shape, self._batch.page_size or 1, self._batch.device
        lengths = indices.kv_lens[requests].long()[:, None]
        first = self._pattern.first_key(lengths - 1)
        tokens = lengths - blocks * size + torch.arange(blocks * size, device=lengths.device)
        padding, tokens = (tokens < first).view(-1, 1, 1, size), torch.maximum(tokens, first)
        pages = indices.page_table[requests[:, None], tokens // page_size].long()
        if self.by_bound:
            # An empty request's row of the table may hold anything.
            pages.masked_fill_(lengths == 0, 0)
        empty = padding[..., -1:]
        return Group(
            requests=requests,
            rows=indices.cu_seqlens_q[requests].long(),
            slots=(pages * page_size + tokens % page_size).view(-1, size),
            bias=torch.zeros_like(padding, dtype=self._dtype).masked_fill_(padding & ~empty, -torch.inf),
            empty=empty.reshape(-1, blocks, 1).clone() if self.by_bound or not requests.is_cpu else None,
            page_range=page_range(pages) if self._batch.device_plan and not self.by_bound else None,
            sparse_indices=[],
        )


def in_group(batch: Batch, request: int) -> bool:
    return batch.q_lens[request] == 1 and not any(each and each[request] for each in (batch.delimiters, batch.spans))


def _on(device: torch.device, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu").to(device, non_blocking=device.type == "cuda")


def _block_shape(keys: int, on_cpu: bool) -> tuple[int, int]:
    """Padding costs a CPU time. On a GPU, more groups would cost more, so counts go in powers of two."""
    padded = max(16, 1 << (keys - 1).bit_length())
    if padded <= KEY_BLOCK:
        return 1, padded
    return -(-keys // KEY_BLOCK) if on_cpu else padded // KEY_BLOCK, KEY_BLOCK


def attend_group(call: Call, group: Group, rules: Rules) -> Result:
    """The result for `group.rows` of q."""
    check_page_range(group.page_range, call.k)
    if group.empty is None and in_place.suits(call, group.slots):
        if not group.sparse_indices:
            group.sparse_indices.append(in_place.sparse_indices(group.slots, call.q.shape[1], call.k.shape[2]))
        out, lse = in_place.attend_in_place(call, call.q[group.rows], group.sparse_indices[0], group.bias, rules)
        return (out, lse) if call.sinks is None or lse is None else with_sinks(out, lse, call.sinks)
    blocks, size = group.shape
    want_lse = rules.want_lse or blocks > 1 or call.sinks is not None
    out, lse = joined(
        list(_gathered_blocks(call, group, rules._replace(pattern=Pattern(), want_lse=want_lse))), 0, want_lse
    )
    out = out.reshape(len(group.rows), blocks, call.q.shape[1], -1)
    if group.empty is not None:
        out = out.masked_fill(group.empty[..., None], 0)
    if lse is None or not want_lse:
        return out[:, 0], None

    lse = lse.reshape(out.shape[:3])
    if group.empty is not None:
        lse = lse.masked_fill(group.empty, -torch.inf)
    if call.alibi_slopes is not None:
        # Each block measured its distances from its own last key.
        behind = torch.arange((blocks - 1) * size, -1, -size, device=lse.device)
        lse = lse - behind[:, None] * call.alibi_slopes.to(lse.dtype)
    out, lse = merge_stacked(out, lse, 1) if blocks > 1 else (out[:, 0], lse[:, 0])
    return (out, lse) if call.sinks is None else with_sinks(out, lse, call.sinks)


def _gathered_blocks(call: Call, group: Group, rules: Rules) -> Iterator[Result]:
    """The loop is kept bare: each gather evicts the interpreter's own data from the CPU's cache."""
    (blocks, size), (_, _, kv_heads, head_size) = group.shape, call.k.shape
    at_once = blocks_at_once(call, size)
    # A KV head's group of query heads goes along the length axis.
    queries = call.q[group.rows].contiguous().view(-1, 1, kv_heads, call.q.shape[1] // kv_heads, head_size)
    queries = queries.expand(-1, blocks, -1, -1, -1).contiguous().flatten(0, 1)
    gathered, fused = gather_caches(call, group.slots, at_once), None
    for q, (k, v), bias in zip(queries.split(at_once), gathered, group.bias.split(at_once), strict=True):
        fused = fused or pick_fused(Inputs(q, k, v, bias, call.alibi_slopes), rules, biased=True)
        if fused is not None:
            yield fused.run(q, k, v, bias, False, rules)
        else:
            yield solve(Inputs(q.view(len(q), -1, 1, head_size), k, v, bias, call.alibi_slopes), rules)


def attend_request(call: Call, batch: Batch, request: int, rows: slice, rules: Rules) -> Result:
    """One request with several queries, or with items or spans."""
    size, q_len, kv_len = call.k.shape[1], batch.q_lens[request], batch.kv_lens[request]
    pattern = rules.pattern._replace(spans=batch.spans[request] if batch.spans else ())
    visibility = Visibility(pattern, q_len, kv_len, _tree_of(batch, request))
    if call.key_indices is not None and selected.is_sparse(call.key_indices, visibility):
        return selected.attend_request(call, batch, request, rows, visibility, rules)

    first = pattern.first_key(kv_len - q_len)
    rules = rules._replace(pattern=pattern.without_first(first))
    pages = batch.device.page_table[request, first // size : -(-kv_len // size)]
    pages = checked_pages(pages, call.k) if batch.device_plan else pages
    tokens = slice(first % size, first % size + kv_len - first)
    q, k = call.q[None, rows], gather_pages(call.k, pages, tokens, call.q.dtype)[None]
    v = k[..., : call.v.shape[3]] if is_latent(call) else gather_pages(call.v, pages, tokens, call.q.dtype)[None]
    if delimiters := batch.delimiters[request] if batch.delimiters else ():
        out, lse = attend_items(q, k, v, rules, [at - first for at in delimiters], call)
    elif rules.pattern.spans or visibility.tree is not None or call.key_indices is not None:
        indices = None if call.key_indices is None else call.key_indices[None, rows].long() - first
        dense = dataclasses.replace(call, q=q, k=k, v=v, key_indices=indices)
        out, lse = attend_irregular(dense, visibility._replace(pattern=rules.pattern, kv_len=kv_len - first), rules)
    else:
        out, lse = attend(q, k, v, rules, None, call.sinks, call.alibi_slopes)
    return out[0], None if lse is None else lse[0]


def _tree_of(batch: Batch, request: int) -> Tensor | None:
    if not (batch.tree and batch.tree_table and batch.tree[request]):
        return None
    start = sum(map(len, batch.tree[:request]))
    return batch.tree_table.rows[start : start + len(batch.tree[request])]
