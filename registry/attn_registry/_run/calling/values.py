"""The checks of a call that read values. They look only at what lies on the host."""

import numpy as np

from ..._data.errors import AttentionError
from ..._data.option_kinds import Lengths
from ..._data.options import PLAN_OPTIONS
from ...toolkit import Batch, Call


def check_dense_plan(batch: Batch, call: Call) -> None:
    """A dense plan is made without lengths, so each call's are checked against it."""
    size = len(call.q)
    lengths = Lengths(size, (call.q.shape[1],) * size, (call.k.shape[1],) * size)
    for option in PLAN_OPTIONS:
        if (entries := getattr(batch, option.name)) is not None:
            option.check(entries, lengths)


def check_key_indices(call: Call, dense: bool, padded: bool) -> None:
    """With `padded`, a request without keys is a graph plan's padding, and its rows may hold anything."""
    batch, indices = call.batch, call.key_indices
    if indices is None or not indices.is_cpu or not indices.numel() or (batch is not None and batch.device_plan):
        return
    rows = np.sort(indices.numpy().reshape(-1, indices.shape[-1]))
    kv_lens = np.full(len(rows), call.k.shape[1]) if dense or batch is None else np.repeat(batch.kv_lens, batch.q_lens)
    rows = rows[: len(kv_lens)]
    repeats = (rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)
    wrong = (rows[:, 0] < -1) | (rows[:, -1] >= kv_lens) | repeats.any(1)
    for at in np.flatnonzero(wrong & (kv_lens > 0) if padded else wrong)[:1]:
        entry, row = f"key_indices[{', '.join(map(str, np.unravel_index(at, indices.shape[:-1])))}]", rows[at]
        if row[-1] >= kv_lens[at]:
            raise AttentionError(
                f"{entry} has {row[-1]}, but its request has {kv_lens[at]} keys. The indices are positions in the "
                "request, not slots of the cache. Pad with -1."
            )
        if row[0] < -1:
            raise AttentionError(f"{entry} has {row[0]}. Positions count from 0, and the padding is -1.")
        raise AttentionError(f"{entry} has {row[1:][repeats[at]][0]} twice. Name each key once, and pad with -1.")
