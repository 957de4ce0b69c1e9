"""Puts the most telling cases first, because a report may not get to the last."""

import itertools
from collections import Counter
from collections.abc import Iterable

from ..testing._case import Case

_LONG = 1024


def most_telling_first(cases: Iterable[Case]) -> list[Case]:
    """A case's rank is that of the coarsest thing that it is the first to try. Within a rank, the forms take turns."""
    seen: set[object] = set()
    turns: Counter[tuple[int, str]] = Counter()
    places = {}
    for case in cases:
        levels = [{(level, case.spec.form, each) for each in tried} for level, tried in enumerate(_tried(case))]
        rank = next((level for level, tried in enumerate(levels) if not tried <= seen), len(levels))
        seen.update(*levels)
        turns[rank, case.spec.form] += 1
        places[case] = rank, turns[rank, case.spec.form]
    return sorted(places, key=places.__getitem__)


def _tried(case: Case) -> list[list[object]]:
    """Each form, short, long and in a graph; each option and shape; those when long, and in each dtype; pairs."""
    spec, long = case.spec, max(case.kv_lens) > _LONG
    shapes = [("head", spec.head_size, spec.head_size_v), ("group", spec.group_size), ("page", spec.page_size)]
    singles: list[object] = [*case.traits, *shapes, spec.dtype, spec.cache_dtype]
    return [
        [long and max(case.q_lens) > _LONG, ("long", long), ("graph", "cuda_graph" in spec.needs)],
        singles,
        [*itertools.product(singles, (long, spec.dtype)), (case.q_lens, case.kv_lens)],
        [*itertools.combinations(sorted(case.traits), 2)],
    ]
