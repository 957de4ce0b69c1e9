"""A batch in FlashInfer's own terms. Lengths come from the host, so that planning never waits for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_registry import Pattern
from attn_registry.toolkit import Batch, visible_keys


def compressed_table(batch: Batch, on_host: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of each request's pages, the pages in use, and how full each last page is. No request is empty."""
    lengths, table, size = (
        batch.host.kv_lens,
        (batch.host if on_host else batch.device).page_table,
        batch.page_size or 1,
    )
    counts = (lengths + size - 1) // size
    offsets = pad(counts.cumsum(0), (1, 0)).int()
    # The pages are gathered where the table lies. With their number given, that needs no answer from the device.
    total, starts = int(offsets[-1]), offsets.to(table.device, non_blocking=True)
    request = torch.repeat_interleave(starts.diff(), output_size=total)
    column = torch.arange(total, device=table.device) - starts[request]
    return offsets, table[request, column], (lengths - 1) % size + 1


def tree_mask(pattern: Pattern, batch: Batch) -> Tensor:
    """Each request's (queries, keys) in a row, on the host. It replaces the causal rule and the window."""
    requests = list(zip(batch.q_lens, batch.kv_lens, batch.tree or ((),) * batch.size, strict=True))
    mask = torch.ones(sum(q_len * kv_len for q_len, kv_len, _ in requests), dtype=torch.bool, device="cpu")
    parts = mask.split([q_len * kv_len for q_len, kv_len, _ in requests])
    for part, (q_len, kv_len, parents) in zip(parts, requests, strict=True):
        visible, prefix = part.view(q_len, kv_len), kv_len - q_len
        if not parents:
            visible.copy_(visible_keys(pattern, q_len, kv_len, mask.device))
            continue
        paths = np.eye(q_len, dtype=bool)
        for token, parent in enumerate(parents):
            paths[token] |= paths[parent] if parent >= 0 else False
        visible[:, prefix:] = torch.from_numpy(paths)
        if pattern.left is not None:
            positions = torch.from_numpy(np.concatenate([np.arange(prefix), prefix + paths.sum(1) - 1]))
            visible &= positions >= pattern.first_key(positions[prefix:, None])
    return mask


def item_positions(batch: Batch, device: torch.device) -> dict[str, Any]:
    """The keywords of multi-item scoring. `plan` neither casts nor moves them."""
    if batch.delimiters is None:
        return {}
    prefixes = [starts[0] if starts else length for starts, length in zip(batch.delimiters, batch.kv_lens, strict=True)]
    width = max(1, *(length - prefix for length, prefix in zip(batch.kv_lens, prefixes, strict=True)))
    positions = torch.zeros(len(prefixes), width, dtype=torch.int64, device="cpu")
    for row, starts, length in zip(positions, batch.delimiters, batch.kv_lens, strict=True):
        if starts:
            tokens, bounds = torch.arange(starts[0], length, device="cpu"), torch.tensor(starts, device="cpu")
            row[: len(tokens)] = tokens - bounds[torch.searchsorted(bounds, tokens, right=True) - 1]
    return {
        "prefix_len_ptr": torch.tensor(prefixes, device="cpu").to(torch.uint32).to(device, non_blocking=True),
        "token_pos_in_items_ptr": positions.flatten().to(torch.uint16).to(device, non_blocking=True),
        "token_pos_in_items_len": width,
        "max_item_len_ptr": positions.amax(1).to(torch.uint16).to(device, non_blocking=True),
    }
