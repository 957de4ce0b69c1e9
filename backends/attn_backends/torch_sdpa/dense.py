"""Chooses how one dense problem is computed. The choice follows from its options and sizes alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_registry import Pattern
from attn_registry.toolkit import Result, merge_stacked, with_sinks, without_keys

from .chunks import split_chunks
from .fused import Fused, pick_fused, usable_view
from .fused_tile import FusedTiles, band
from .problem import Inputs, Rules, tiles
from .sliding import Regular, attend_regular, find_regular
from .tiled import Schedule, run_tiles

# Scores in one explicit tile: a CPU's stay in its cache, and a GPU's are enough to hide the launches.
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 25
_GPU_ROWS = 1024

# One query is bound by reading K and V. Past this size they come from main memory, and the order matters.
_STREAMING_BYTES = 2 << 20
KEY_BLOCK = 256


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Rules,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Result:
    """Takes and returns (batch, length, heads, size). The LSE of float64 inputs stays float64."""
    q_len, kv_len = q.shape[1], k.shape[1]
    empty = rules.pattern.rows_without_keys(q_len, kv_len)
    if empty == q_len:
        return without_keys(q, k, v, sinks)
    if empty:
        mask = mask[:, :, empty:] if mask is not None and mask.shape[2] > 1 else mask
        parts = (
            without_keys(q[:, :empty], k, v, sinks),
            attend(q[:, empty:], k, v, rules, mask, sinks, slopes),
        )
        return joined(parts, 1, rules.want_lse)
    if rules.pattern.chunk is not None:
        return _chunk_by_chunk(q, k, v, rules, mask, sinks, slopes)

    inputs = Inputs(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), _compact(mask), slopes)
    out, lse = solve(inputs, rules if sinks is None else rules._replace(want_lse=True))
    out, lse = out.transpose(1, 2), None if lse is None else lse.transpose(1, 2)
    return (out, lse) if sinks is None or lse is None else with_sinks(out, lse, sinks)


def _chunk_by_chunk(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, mask: Tensor | None, sinks: Tensor | None, slopes: Tensor | None
) -> Result:
    within = rules._replace(pattern=rules.pattern._replace(chunk=None, offset=0))
    parts: list[Result] = []
    for piece in split_chunks(q, k, v, _compact(mask), rules.pattern):
        out, lse = attend(piece.q, piece.k, piece.v, within, piece.mask, sinks, slopes)
        parts.append(
            (out.reshape(len(q), -1, *out.shape[2:]), None if lse is None else lse.reshape(len(q), -1, q.shape[2]))
        )
    return joined(parts, 1, rules.want_lse)


def joined(parts: Sequence[Result], dim: int, want_lse: bool) -> Result:
    if len(parts) == 1:
        return parts[0]
    lses = [lse for _, lse in parts if lse is not None]
    return torch.cat([out for out, _ in parts], dim), torch.cat(lses, dim) if want_lse else None


def solve(inputs: Inputs, rules: Rules) -> Result:
    """For a pattern without chunks, under which every query sees a key."""
    q_len, kv_len = inputs.q.shape[2], inputs.k.shape[2]
    if skipped := rules.pattern.first_key(kv_len - q_len):
        q, k, v, mask, slopes = inputs
        mask = mask[..., skipped:] if mask is not None and mask.shape[3] > 1 else mask
        inputs, kv_len = Inputs(q, k[:, :, skipped:], v[:, :, skipped:], mask, slopes), kv_len - skipped

    hidden = band(rules, q_len, kv_len, kv_len - q_len)
    banded = hidden == "other" or (hidden == "triangle" and inputs.mask is not None)
    views = Inputs(usable_view(inputs.q), usable_view(inputs.k), usable_view(inputs.v), inputs.mask, inputs.slopes)
    fused = pick_fused(views, rules, biased=banded or inputs.mask is not None)
    if fused is not None and q_len == 1 and _streams(views):
        # Contiguous heads suit plain matrix products; interleaved ones are read best in blocks of keys.
        if views.k.is_contiguous() and views.v.is_contiguous() and views.k.shape[1] > 1:
            fused = None
        elif views.mask is None:
            return _in_key_blocks(views, rules, fused)

    if fused is not None and (regular := find_regular(views, rules)):
        return _around(views, rules, regular, attend_regular(views, rules, fused, regular))
    rows = _tile_rows(inputs, rules, fused)
    if fused is not None and not fused.quadratic and (q_len <= rows or not banded):
        return FusedTiles(fused, rules)(views, kv_len - q_len)
    if rules.dropout:
        fused = None
    max_scores = (_CPU_SCORES if inputs.q.is_cpu else _GPU_SCORES) if fused is None or fused.quadratic else None
    seed = int(torch.randint(2**62, (), device="cpu")) if rules.dropout else None
    return run_tiles(views, Schedule(list(tiles(views, rules, rows, max_scores)), rules, fused, seed))


def _around(inputs: Inputs, rules: Rules, regular: Regular, middle: Result) -> Result:
    """Adds the queries before and after the regular ones, each with the keys in its reach."""
    q, k, v = (each.transpose(1, 2) for each in inputs[:3])
    right, shift = regular.right, k.shape[1] - q.shape[1]
    parts = [middle]
    if regular.start:
        # These queries sit `right` places before the last of their keys, and the window moves to match.
        end, moved = regular.start + shift + right, rules._replace(pattern=Pattern(regular.left + right, 0))
        parts.insert(0, attend(q[:, : regular.start], k[:, :end], v[:, :end], moved))
    if regular.stop < q.shape[1]:
        parts.append(attend(q[:, regular.stop :], k, v, rules))
    out, lse = joined(parts, 1, rules.want_lse)
    return out.transpose(1, 2), None if lse is None else lse.transpose(1, 2)


def _tile_rows(inputs: Inputs, rules: Rules, fused: Fused | None) -> int:
    if not inputs.q.is_cpu:
        return _GPU_ROWS
    # A tile computes about its own height in hidden keys, so a narrow window wants short tiles.
    left, right = rules.pattern.left, rules.pattern.right
    narrow = left is not None and right is not None and left + right < 1024
    return 64 if narrow else 128 if fused is None else 256


def _streams(inputs: Inputs) -> bool:
    k = inputs.k
    return k.is_cpu and streams(k.shape[2], k.shape[1] * k.shape[3], k.dtype) and not inputs.needs_grad


def streams(kv_len: int, token_size: int, dtype: torch.dtype) -> bool:
    return kv_len >= 2 * KEY_BLOCK and dtype == torch.float32 and kv_len * token_size * 4 >= _STREAMING_BYTES


def _in_key_blocks(inputs: Inputs, rules: Rules, fused: Fused) -> Result:
    """One query over blocks of keys side by side: all heads of a block are read together, on every core."""
    q, k, v, _, _ = inputs
    batch, kv_heads, kv_len, size = k.shape
    count, whole = kv_len // KEY_BLOCK, kv_len // KEY_BLOCK * KEY_BLOCK
    folded = q.reshape(batch, 1, kv_heads, -1, size)
    blocked = (torch.unflatten(each[:, :, :whole], 2, (count, KEY_BLOCK)).transpose(1, 2) for each in (k, v))
    parts = []
    for row in zip(folded.expand(-1, count, -1, -1, -1), *blocked, strict=True):
        parts.append(fused.run(row[0], row[1], row[2], None, False, rules))
    out, lse = (torch.unflatten(each, 0, (batch, count)) for each in joined(parts, 0, True) if each is not None)
    if whole < kv_len:
        rest = fused.run(folded[:, 0], k[:, :, whole:], v[:, :, whole:], None, False, rules)
        out, lse = (torch.cat([a, b[:, None]], 1) for a, b in zip((out, lse), rest, strict=True) if b is not None)
    out, lse = merge_stacked(out, lse, 1)
    return out.reshape(q.shape), lse.reshape(q.shape[:3])


def _compact(mask: Tensor | None) -> Tensor | None:
    """An expanded mask, without the axes along which it only repeats."""
    if mask is None or mask.requires_grad or 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
