"""The options that have an entry for each request: their checks, their tables for kernels, and the kit's samples."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .errors import AttentionError
from .option_kinds import Lengths, Sampler
from .pattern import Spans
from .text import shown
from .values import INT32_MAX


def _entries(name: str, values: Any, lengths: Lengths, what: str) -> Iterator[tuple[str, int, Sequence[Any]]]:
    """Each request's entry in words, its index, and its values. None stands for no values."""
    values = _as_list(values)
    if not isinstance(values, Sequence) or lengths.size not in (None, len(values)):
        requests = "request" if lengths.size is None else f"of the {lengths.size} requests"
        raise AttentionError(f"{name} must hold {what} for each {requests}.")
    for at, row in enumerate(map(_as_list, values)):
        if row is not None and (isinstance(row, str) or not isinstance(row, Sequence)):
            raise AttentionError(f"{name}[{at}] must be {what}, not {shown(row)}. There is one for each request.")
        yield f"{name}[{at}]", at, row or ()


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _whole_numbers(entry: str, row: Sequence[Any]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, row))
    except TypeError:
        raise AttentionError(f"{entry} must be 1-D, and hold whole numbers.") from None


def check_delimiters(values: Any, lengths: Lengths) -> tuple[tuple[int, ...], ...]:
    assert lengths.kv_lens is not None
    rows = []
    for entry, at, row in _entries("delimiters", values, lengths, "a list of positions"):
        rows.append(_whole_numbers(entry, row))
        length = lengths.kv_lens[at]
        for before, after in itertools.pairwise((-1, *rows[-1], length)):
            if before >= after:
                raise AttentionError(
                    f"{entry} must rise, from 0 to below its request's {length} tokens, "
                    f"but has {before if after == length else after}. For a request without items, pass []."
                )
    return tuple(rows)


def check_spans(values: Any, lengths: Lengths) -> tuple[Spans, ...]:
    """Sorts each request's spans, and drops the empty ones."""
    rows = []
    for entry, at, row in _entries("spans", values, lengths, "a list of (start, end) pairs"):
        spans = sorted(
            _span(entry, each, INT32_MAX if lengths.kv_lens is None else lengths.kv_lens[at]) for each in row
        )
        rows.append(tuple((start, end) for start, end in spans if start < end))
        for before, after in itertools.pairwise(rows[-1]):
            if after[0] < before[1]:
                raise AttentionError(
                    f"{entry} has {before} and {after}, which overlap. A span leaves out its end. Join them, or "
                    "shorten one."
                )
    return tuple(rows)


def _span(entry: str, span: Any, kv_len: int) -> tuple[int, int]:
    try:
        start, end = map(operator.index, _as_list(span))
    except (TypeError, ValueError):
        raise AttentionError(
            f"{entry} must hold (start, end) pairs of whole numbers, but has {shown(span)}. "
            "For one request with one span, pass [[(4, 260)]]."
        ) from None
    if not 0 <= start <= end:
        raise AttentionError(f"{entry} has {(start, end)}, but a span needs 0 <= start <= end.")
    if end > kv_len:
        raise AttentionError(
            f"{entry} has {(start, end)}, which is past its request's {kv_len} keys. Its tokens see each other, "
            "so bring them all in one step."
        )
    return start, end


def check_tree(values: Any, lengths: Lengths) -> tuple[tuple[int, ...], ...]:
    rows = []
    for entry, at, row in _entries("tree", values, lengths, "a list of parents, or None,"):
        rows.append(parents := _whole_numbers(entry, row))
        for token, parent in enumerate(parents):
            if not -1 <= parent < token:
                raise AttentionError(
                    f"{entry} gives token {token} the parent {parent}. A parent is an earlier one of the new tokens, "
                    "or -1 for a root. Put each token after its parent."
                )
        if not parents or lengths.q_lens is None or lengths.kv_lens is None:
            continue
        if len(parents) != lengths.q_lens[at]:
            raise AttentionError(
                f"{entry} has {len(parents)} parents, but its request has {lengths.q_lens[at]} new tokens. "
                "Give each a parent, or pass None for a plain chain."
            )
        if len(parents) > lengths.kv_lens[at]:
            raise AttentionError(
                f"{entry} has {len(parents)} tokens, but kv_lens[{at}] is {lengths.kv_lens[at]}. "
                "Count the new tokens in kv_lens."
            )
    return tuple(rows)


def check_together(options: Mapping[str, Any], lengths: Lengths) -> None:
    """A token of a tree has no one place among the keys, so it cannot be in a span."""
    both = zip(options.get("spans", ()), options.get("tree", ()), lengths.kv_lens or (), strict=False)
    for at, (spans, parents, kv_len) in enumerate(both):
        if spans and parents and spans[-1][1] > kv_len - len(parents):
            raise AttentionError(
                f"spans[{at}] has {spans[-1]}, which reaches the new tokens of tree[{at}]. "
                "Run the span's tokens in an earlier step."
            )


def tree_rows(parents: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each token's depth, and the half-open range that its subtree takes in a depth-first order."""
    sizes = [1] * len(parents)
    for token in reversed(range(len(parents))):
        if parents[token] >= 0:
            sizes[parents[token]] += sizes[token]
    rows: list[tuple[int, int, int]] = []
    # For each token, and last for the roots: where its next child starts.
    free = [0] * (len(parents) + 1)
    for token, parent in enumerate(parents):
        start = free[parent]
        free[parent], free[token] = start + sizes[token], start + 1
        rows.append((rows[parent][0] + 1 if parent >= 0 else 0, start, start + sizes[token]))
    return rows


def sample_delimiters(sampler: Sampler) -> list[list[int]]:
    """After a prefix of half the request: an empty item, a short one, and a long one."""
    return [[at for at in (n // 2, n // 2 + 1, n // 2 + 5) if at < n] for n in sampler.kv_lens]


def sample_spans(sampler: Sampler) -> list[list[tuple[int, int]]]:
    """One that may start before the first query, its neighbour, and one at the end. Each request's differ."""
    rows = []
    for at, n in enumerate(sampler.kv_lens):
        edges = [(n // 5 + at, 2 * n // 3), (2 * n // 3, 3 * n // 4), (n - n // 8, n)]
        has_tree = "tree" in sampler.spec.needs and at % 2 == 0
        rows.append([] if has_tree else [(start, end) for start, end in edges if start < end])
    return rows


def sample_tree(sampler: Sampler) -> list[list[int] | None]:
    """Two roots, with branches that interleave and grow deeper than a small window. Some requests are chains."""
    rows: list[list[int] | None] = []
    for at, (q_len, kv_len) in enumerate(zip(sampler.q_lens, sampler.kv_lens, strict=True)):
        chain = not 0 < q_len <= kv_len or (at % 2 if "spans" in sampler.spec.needs else at % 3 == 2)
        rows.append(None if chain else [max(-1, token - 2 - token % 3) for token in range(q_len)])
    return rows
