"""The sizes at which a spec is measured."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, TypeAlias

from .._data.errors import AttentionError
from .._data.measurements import Sizes
from .._data.spec import Spec
from .._data.text import shown
from .._data.values import whole

#: Each is a number of keys, with as many queries (one in decode), or a pair (queries, keys).
Lengths: TypeAlias = int | Iterable[int | Sequence[int]] | None
BatchSizes: TypeAlias = int | Iterable[int] | None

MAX_TOKENS = 1 << 24


def sizes_for(
    spec: Spec,
    on_cpu: bool,
    batch_sizes: Sequence[int],
    lengths: Sequence[int | Sequence[int]],
    seen: Sequence[Sizes] = (),
) -> list[Sizes]:
    """Every batch size with every length. The default lengths are a factor of four apart, so none falls between.

    The sizes that a model was `seen` to run at take the place of the defaults.
    """
    decode = spec.form == "decode"
    if seen:
        own: list[tuple[Any, Any]] = [(each.batch, (each.q_len, each.kv_len)) for each in seen]
        pairs = (pair for batch, length in own for pair in product(batch_sizes or [batch], lengths or [length]))
        return list(dict.fromkeys(_sizes(whole("Each batch size", batch), length, decode) for batch, length in pairs))
    usual_batches = ((1, 8) if on_cpu else (1, 8, 64)) if decode else ((1,) if on_cpu else (1, 8))
    usual_lengths = (128, 512, 2048) if on_cpu else (512, 2048, 8192)
    found = [
        _sizes(whole("Each batch size", batch), length, decode)
        for batch in batch_sizes or usual_batches
        for length in lengths or usual_lengths
    ]
    return list(dict.fromkeys(found))


def _sizes(batch: int, length: int | Sequence[int], decode: bool) -> Sizes:
    pair = length if isinstance(length, tuple | list) else (length, length)
    if len(pair) != 2:
        raise AttentionError(f"Each length must be a number of keys, or a pair (queries, keys), not {shown(length)}.")
    q_len, kv_len = (whole("Each length", each) for each in pair)
    if batch * max(q_len, kv_len) > MAX_TOKENS:
        raise AttentionError(
            f"A batch of {batch:,} with length {max(q_len, kv_len):,} is over the limit of {MAX_TOKENS:,} tokens. "
            "Measure smaller sizes."
        )
    return Sizes(batch=batch, q_len=1 if decode else q_len, kv_len=kv_len)
