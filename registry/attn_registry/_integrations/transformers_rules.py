"""Reads a Transformers mask function by calling it on symbols in place of indices.

What the function does decides, not its name or its closure. So one from an unknown version is read rightly or not at
all, and then its mask stays a mask. The compiler can follow this reading too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rules(NamedTuple):
    """The conditions that a key must meet to be seen. None is no condition."""

    #: How far before and after its query the key may lie.
    left: int | None = None
    right: int | None = None
    #: The size of the chunk that they must share, and the (batch,) positions at which each row's first chunk starts.
    chunk: tuple[int, Tensor] | None = None
    #: (batch, tokens): the key must have its query's entry.
    sequences: Tensor | None = None
    #: (batch, tokens): what the first three are measured in, if not in indices.
    positions: Tensor | None = None
    #: (batch, tokens): tokens that have the same entry, of 0 or more, see each other whatever `left` and `right` say.
    blocks: Tensor | None = None
    #: Whether `left` holds inside a block too.
    window_cuts_blocks: bool = False

    def measures(self) -> bool:
        return self.left is not None or self.right is not None or self.chunk is not None


def read_rules(mask_function: Callable[..., Any]) -> Rules | None:
    """None if the function does anything else."""
    try:
        with _Lookups():
            found = mask_function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except Exception:
        # Whatever it did to a symbol is no rule that we know.
        return None
    return found.rules if isinstance(found, _Condition) else None


def _require(known: bool) -> None:
    if not known:
        raise TypeError("not a rule")


class _Symbol:
    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to branch on")


class _Boolean(_Symbol):
    """Stands for a boolean tensor."""

    device = None

    def to(self, device: None) -> Self:
        return self


class _Condition(_Boolean):
    def __init__(self, rules: Rules, nonnegative: Tensor | None = None) -> None:
        """`nonnegative` is a table whose entry for the query must not be below 0. That always holds for positions."""
        self.rules, self.nonnegative = rules, nonnegative

    def __and__(self, other: _Condition) -> _Condition | _SameBlock:
        ours, theirs = self.rules, other.rules
        for table, rules in ((other.nonnegative, ours), (self.nonnegative, theirs)):
            if table is not None and table is rules.sequences and not rules.measures():
                return _SameBlock(table)
        _require(all(ours[at] is None or theirs[at] is None for at in range(4)))
        _require(ours.positions is theirs.positions or not (ours.measures() and theirs.measures()))
        merged: list[Any] = [theirs[at] if ours[at] is None else ours[at] for at in range(6)]
        cut = ours.window_cuts_blocks or theirs.window_cuts_blocks
        for inner, outer in ((ours, theirs), (theirs, ours)):
            if inner.blocks is not None:
                _require(all(each is None for each in outer[1:6]))
                cut = cut or outer.left is not None
        return _Condition(Rules(*merged)._replace(window_cuts_blocks=cut))

    def __or__(self, other: _SameBlock) -> _Condition:
        _require(
            isinstance(other, _SameBlock) and self.rules.right == 0 and all(each is None for each in self.rules[2:6])
        )
        return _Condition(self.rules._replace(blocks=other.table))


class _SameBlock(_Boolean):
    """The query and the key have the same entry in a table, and it is not negative."""

    def __init__(self, table: Tensor) -> None:
        self.table = table


class _Never(_Boolean):
    def __or__(self, other: _Boolean) -> _Boolean:
        return other


class _Index(_Symbol):
    """Stands for `(table[batch, axis] - starts[batch] - shift) // divisor`, each part of which is optional."""

    def __init__(self, axis: str, table: Any = None, starts: Any = None, shift: int = 0, divisor: int = 1) -> None:
        self.axis, self.table, self.starts, self.shift, self.divisor = axis, table, starts, shift, divisor

    def is_bare(self, axis: str) -> bool:
        return self.axis == axis and self.table is None and self.is_position()

    def is_position(self) -> bool:
        return self.starts is None and self.shift == 0 and self.divisor == 1

    def faces(self, other: _Index) -> bool:
        """One is the query's and the other the key's, in the same measure."""
        same = self.table is other.table and self.starts is other.starts and self.divisor == other.divisor
        return same and (self.axis, other.axis) in (("query", "key"), ("key", "query"))

    def new_ones(self, shape: tuple[int, ...], dtype: torch.dtype) -> _Condition:
        return _Condition(Rules())

    def new_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> _Never:
        return _Never()

    def __sub__(self, other: _Index | int) -> _Index | _Difference:
        _require(self.is_position() and self.axis in ("query", "key"))
        if isinstance(other, int):
            return _Index(self.axis, self.table, shift=other)
        _require(other.is_position())
        if other.axis == "batch" and other.table is not None:
            return _Index(self.axis, self.table, other.table)
        _require(self.faces(other))
        return _Difference(self.table)

    def __floordiv__(self, divisor: int) -> _Index:
        _require(isinstance(divisor, int) and divisor > 0 and self.divisor == 1)
        return _Index(self.axis, self.table, self.starts, self.shift, divisor)

    def __le__(self, other: _Index) -> _Condition:
        return self._at_most(other, 0)

    def __gt__(self, other: _Index) -> _Condition:
        return other._at_most(self, -1)

    def __ge__(self, other: _Index | int) -> _Condition:
        if isinstance(other, _Index):
            return other._at_most(self, 0)
        _require(self.axis == "query" and self.is_position() and other == 0)
        return _Condition(Rules(), self.table)

    def _at_most(self, other: _Index, more: int) -> _Condition:
        """`self <= other + more`."""
        reach = self.shift - other.shift + more
        _require(self.faces(other) and self.divisor == 1 and reach >= 0)
        left, right = (None, reach) if self.axis == "key" else (reach, None)
        return _Condition(Rules(left, right, positions=self.table))

    def __eq__(self, other: _Index) -> _Condition:  # type: ignore[override]
        _require(self.faces(other) and self.shift == other.shift == 0)
        if self.starts is not None:
            return _Condition(Rules(chunk=(self.divisor, self.starts), positions=self.table))
        _require(self.table is not None and self.divisor == 1)
        return _Condition(Rules(sequences=self.table))


class _Difference(_Symbol):
    """Stands for the distance between a query and a key, with its sign until `abs` is taken."""

    def __init__(self, positions: Tensor | None, signed: bool = True) -> None:
        self.positions, self.signed = positions, signed

    def __abs__(self) -> _Difference:
        return _Difference(self.positions, signed=False)

    def __le__(self, reach: int) -> _Condition:
        _require(not self.signed and isinstance(reach, int) and reach >= 0)
        return _Condition(Rules(reach, reach, positions=self.positions))


class _Lookups(TorchFunctionMode):
    """Lets a tensor be indexed by symbols. The compiler honours that for a mode, and not for the symbols' own class."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Index:
        _require(function is Tensor.__getitem__)
        table, at = args
        if isinstance(at, _Index):
            _require(at.is_bare("batch"))
            return _Index("batch", table)
        batch, token = at
        _require(batch.is_bare("batch") and (token.is_bare("query") or token.is_bare("key")))
        return _Index(token.axis, table)
