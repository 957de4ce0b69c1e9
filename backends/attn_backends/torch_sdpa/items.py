"""Multi-item scoring: every item sees the shared prefix and itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_registry.toolkit import Call, Result

from .dense import attend, joined
from .problem import Rules

# The mask is built for this many queries at a time, so that it grows with the length and not with its square.
_ROWS = 512


def attend_items(q: Tensor, k: Tensor, v: Tensor, rules: Rules, delimiters: Sequence[int], call: Call) -> Result:
    """One request, as a dense batch of one. Delimiters are positions among the keys, negative if before them."""
    q_len, kv_len = q.shape[1], k.shape[1]
    starts = torch.tensor(delimiters, device="cpu").to(q.device, non_blocking=q.is_cuda)
    parts = []
    for first in range(0, q_len, _ROWS):
        rows = q[:, first : first + _ROWS]
        end = max(0, kv_len - q_len + first + rows.shape[1])
        positions, keys = (torch.arange(start, end, device=q.device) for start in (end - rows.shape[1], 0))
        own_start = starts[(torch.searchsorted(starts, positions, right=True) - 1).clamp(min=0)]
        mask = (keys < delimiters[0]) | (keys > own_start[:, None])
        parts.append(attend(rows, k[:, :end], v[:, :end], rules, mask[None, None], call.sinks, call.alibi_slopes))
    return joined(parts, 1, rules.want_lse)
