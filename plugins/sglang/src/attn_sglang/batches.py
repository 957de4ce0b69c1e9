"""From SGLang's `ForwardBatch` to the arguments of a device plan."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Spans = list[list[tuple[int, int]]]


def lengths(batch: Any, capacity: int) -> dict[str, Any]:
    """The lengths and their bounds. SGLang's copies on the host let every backend serve the step."""
    kv_lens, longest, max_q_len = batch.seq_lens_cpu, int(batch.seq_lens_cpu.max()), 1
    offsets: Tensor | list[int] | None = None
    if batch.forward_mode.is_target_verify():
        # Here the lengths leave out the new tokens, and under some algorithms the host's are only bounds.
        max_q_len = batch.spec_info.draft_token_num
        kv_lens, longest = batch.seq_lens + max_q_len, min(longest + max_q_len, capacity)
        offsets = torch.arange(0, len(kv_lens) * max_q_len + 1, max_q_len, dtype=torch.int32, device=kv_lens.device)
    elif batch.forward_mode.is_extend():
        offsets, max_q_len = [0, *accumulate(batch.extend_seq_lens_cpu)], max(batch.extend_seq_lens_cpu)
    return {"kv_lens": kv_lens, "cu_seqlens_q": offsets, "max_q_len": max_q_len, "max_kv_len": longest}


def page_table(runner_ids: Any, pool: str, requests: Tensor, max_kv_len: int) -> Tensor:
    """SGLang keeps a slot for every token. A page's number follows from its first one."""
    size = runner_ids.page_size
    slots: Tensor = runner_ids.ids_in(pool, runner_ids.req_to_token[:, :max_kv_len:size].index_select(0, requests))
    return slots if size == 1 else slots // size


def spans(batch: Any, images: bool) -> Spans | None:
    """The bidirectional spans that hold some of this step's tokens, if there are any."""
    if not batch.forward_mode.is_extend_without_speculative():
        return None
    inputs = batch.mm_inputs if images else None
    if not (batch.bidir_blocks or any(inputs or ())):
        return None
    found: Spans = [[block] for block in batch.bidir_blocks] if batch.bidir_blocks else [[] for _ in inputs or ()]
    for own, request in zip(found, inputs or (), strict=False):
        items = request.mm_items if request else ()
        own += [(first, last + 1) for item in items if item.is_image() for first, last in item.offsets]
    found = [
        [(start, min(stop, end)) for start, stop in own if start < end and stop > begin]
        for own, begin, end in zip(found, batch.extend_prefix_lens_cpu, batch.seq_lens_cpu.tolist(), strict=True)
    ]
    return found if any(found) else None


def tree(batch: Any) -> list[list[int] | None]:
    """Each draft token's parent. SGLang links a token to its first child and next sibling, on the device."""
    draft = batch.spec_info
    if draft.retrieve_next_token is None:  # While a graph is captured.
        return [None] * int(batch.batch_size)
    children, siblings = torch.stack([draft.retrieve_next_token, draft.retrieve_next_sibling]).tolist()
    found: list[list[int] | None] = []
    for first_child, next_sibling in zip(children, siblings, strict=True):
        parents = [-1] * len(first_child)
        for token, child in enumerate(first_child):
            while child >= 0:
                parents[child], child = token, next_sibling[child]
        found.append(parents)
    # A graph's batch is padded.
    return found + [None] * (batch.batch_size - len(found))
