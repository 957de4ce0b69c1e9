"""Which keys a query sees, by its position alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Window = tuple[int | None, int | None]
Spans = tuple[tuple[int, int], ...]

Position = TypeVar("Position", int, "Tensor")


class Pattern(NamedTuple):
    """The one run of keys that each query sees, under all of a spec's rules together. It is `spec.pattern`.

    A query's position is its place among the keys: `i + Lk - Lq` for query `i`. The methods take one position, or
    an integer tensor of them.

    Attributes:
        left: How many keys before its own position a query sees. None is unbounded.
        right: How many it sees after it. This is 0 under the causal rule.
        chunk: A query sees only the keys in its own run of this many positions. None is one run for all.
        offset: How many positions of the sequence lie before key 0, which says where chunks start.
        spans: One request's entry of `batch.spans`, to be added with `_replace`. A query in a span also sees all of
            that span, as far as its chunk goes.
    """

    left: int | None = None
    right: int | None = None
    chunk: int | None = None
    offset: int = 0
    spans: Spans = ()

    def first_key(self, position: Position) -> Position:
        """The first key that a query sees.

        Args:
            position: The query's.

        Returns:
            A key of at least 0. It never falls as the position rises.
        """
        first = position * 0
        if self.left is not None:
            first = _larger(first, position - self.left)
            for start, end in self.spans:
                first = first - (first - start) * ((position < end) & (start < first))
            first = _larger(first, position * 0) if self.spans else first
        if self.chunk is not None:
            first = _larger(first, position - (position + self.offset) % self.chunk)
        return first

    def end_key(self, position: Position, kv_len: Position | int) -> Position:
        """One past the last key that a query sees.

        Args:
            position: The query's.
            kv_len: The number of keys.

        Returns:
            At most `kv_len`. For a query that sees nothing, it is no more than `first_key`.
        """
        end = position * 0 + kv_len
        if self.right is not None:
            end = _smaller(end, position + self.right + 1)
            for start, stop in self.spans:
                end = end + (stop - end) * ((start <= position) & (end < stop))
            end = _smaller(end, position * 0 + kv_len) if self.spans else end
        if self.chunk is not None:
            end = _smaller(end, position - (position + self.offset) % self.chunk + self.chunk)
        return end

    def rows_without_keys(self, q_len: int, kv_len: int) -> int:
        """How many queries of a sequence see no key. They are always its first ones.

        Args:
            q_len: The number of queries.
            kv_len: The number of keys.

        Returns:
            A count from 0 to `q_len`.
        """
        if not kv_len:
            return q_len
        # How far before key 0 a query may sit, and still see it.
        ahead = [self.right, None if self.chunk is None else self.offset % self.chunk]
        return max(0, q_len - kv_len - min((each for each in ahead if each is not None), default=q_len))

    def most_keys(self, kv_len: int) -> int:
        """The most keys that the last query of a sequence can see.

        Args:
            kv_len: A bound on the sequence's keys.

        Returns:
            At most `kv_len`.
        """
        return min(kv_len, kv_len if self.left is None or self.spans else self.left + 1, self.chunk or kv_len)

    def without_first(self, keys: int) -> Pattern:
        """The pattern for what remains when a sequence's first keys are cut off.

        Args:
            keys: How many are cut off.

        Returns:
            A pattern for positions that count from the first remaining key.
        """
        if self.chunk is None and not self.spans:
            return self
        spans = tuple((start - keys, end - keys) for start, end in self.spans if end > keys)
        return self._replace(offset=0 if self.chunk is None else self.offset + keys, spans=spans)


def _larger(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) else a.maximum(b)


def _smaller(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) else a.minimum(b)
