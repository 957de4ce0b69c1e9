"""Which keys the tokens of a tree see."""

import torch
from torch import Tensor

from .._data.pattern import Pattern


def tree_visibility(
    pattern: Pattern, nodes: Tensor, kv_len: int, keys: Tensor, queries: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Compare the new tokens of a request that has a tree with some of its keys.

    Args:
        pattern: `spec.pattern`.
        nodes: The request's (q_len, 3) rows of `batch.tree_table`.
        kv_len: Its keys, with the new tokens counted.
        keys: Places in the request, from 0 to below `kv_len`: (n,) for all queries, or (queries, n).
        queries: The new tokens to compare; by default, all.

    Returns:
        `(visible, distance)`, both (queries, n): True where the query attends, and how far back along its path
        the key lies, which is what ALiBi multiplies.
    """
    prefix = kv_len - len(nodes)
    depth, order, _ = nodes[queries, :, None].unbind(1)
    key_depth, start, end = nodes[(keys - prefix).clamp(min=0)].unbind(-1)
    old = keys < prefix
    position, key_position = prefix + depth, torch.where(old, keys, prefix + key_depth)
    on_path = old | ((start <= order) & (order < end))
    return on_path & (key_position >= pattern.first_key(position)), position - key_position
