"""Cuts one rank's queries and another's keys into blocks that any backend takes, aligned bottom-right."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._data.pattern import Window
from .._data.spec import Spec


class Block(NamedTuple):
    #: Among the querying rank's tokens, and among the key holder's.
    queries: slice
    keys: slice
    reach: Window


def blocks_between(q_runs: Sequence[range], k_runs: Sequence[range], shift: int, reach: Window) -> list[Block]:
    """Runs are global positions. `shift` is Lk - Lq of the whole problem."""
    if reach == (None, None) and k_runs:
        return [Block(slice(at, at + len(queries)), slice(None), reach) for at, queries in with_offsets(q_runs)]
    return [
        block
        for q_at, queries in with_offsets(q_runs)
        for k_at, keys in with_offsets(k_runs)
        if (block := _block(q_at, range(queries.start + shift, queries.stop + shift), k_at, keys, reach))
    ]


def with_offsets(runs: Sequence[range]) -> Iterator[tuple[int, range]]:
    return zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False)


def cut_run(run: range, parts: int) -> list[range]:
    """Of about equal lengths. Some are empty if the run is short."""
    return [run[len(run) * at // parts : len(run) * (at + 1) // parts] for at in range(parts)]


def _block(q_at: int, queries: range, k_at: int, keys: range, reach: Window) -> Block | None:
    left, right = reach
    # Only queries that see one of these keys, and only keys that one of them sees.
    first = queries[0] if right is None else max(queries[0], keys[0] - right)
    last = queries[-1] if left is None else min(queries[-1], keys[-1] + left)
    if first > last:
        return None
    low = keys[0] if left is None else max(keys[0], first - left)
    high = keys[-1] if right is None else min(keys[-1], last + right)
    # A kernel will put the last query at the last key, so the window moves by the difference. After the
    # trimming above, neither side is negative.
    moved = last - high
    return Block(
        slice(q_at + first - queries[0], q_at + last + 1 - queries[0]),
        slice(k_at + low - keys[0], k_at + high + 1 - keys[0]),
        (
            None if left is None or last - left <= low else left - moved,
            None if right is None or first + right >= high else right + moved,
        ),
    )


def block_spec(spec: Spec, reach: Window) -> Spec:
    left, right = reach
    causal = right == 0
    return spec.replace(causal=causal, window=None if causal and left is None else reach)


def block_specs(spec: Spec) -> tuple[Spec, ...]:
    """One of each kind of block that this layer can give, its own kind first."""
    left, right = spec.reach
    # A block's bounds may fall away, and its right bound may shrink to the causal rule.
    reaches = itertools.product((left, None), (right, None, None if right is None else 0))
    return tuple(dict.fromkeys(block_spec(spec, reach) for reach in reaches))
