"""Where a step's new tokens go in the cache."""

import torch
from torch import Tensor

from ..toolkit import Indices


def new_token_slots(indices: Indices, page_size: int, tokens: int) -> Tensor:
    """(tokens,) int64, computed where the indices lie. A row of no request, or before its first key, gets -1."""
    table, ends = indices.page_table, indices.cu_seqlens_q[1:]
    rows = torch.arange(tokens, device=ends.device)
    if not table.numel():
        return torch.full_like(rows, -1)
    requests = torch.searchsorted(ends, rows, right=True).clamp_(max=len(table) - 1)
    from_end = ends[requests] - rows
    positions = indices.kv_lens[requests] - from_end
    columns = positions // page_size
    pages = table[requests, columns.clamp(0, table.shape[1] - 1)].long()
    real = (from_end > 0) & (positions >= 0) & (columns < table.shape[1]) & (pages >= 0)
    return torch.where(real, pages * page_size + positions % page_size, -1)
