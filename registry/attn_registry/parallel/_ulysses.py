"""Ulysses: each rank trades its slice of the sequence, for all heads, for the whole sequence of some heads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._data.spec import Spec
from ._layout import even_split
from ._mesh import Axis, linear

_SEQUENCE, _HEADS = 1, 2


@dataclass(frozen=True)
class HeadSplit:
    """For each rank: its query heads, and the KV heads that it must be sent."""

    heads: tuple[range, ...]
    kv_heads: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, spec: Spec, ranks: int) -> "HeadSplit":
        ends = itertools.accumulate(even_split(spec.num_heads, ranks), initial=0)
        heads = tuple(itertools.starmap(range, itertools.pairwise(ends)))
        return cls(heads, tuple(_kv_heads(own, spec.group_size) for own in heads))


def _kv_heads(heads: range, group: int) -> tuple[int, ...]:
    """The fewest copies that leave the rank with groups of one size."""
    sizes = [len(list(run)) for _, run in itertools.groupby(head // group for head in heads)]
    return tuple(head // group for head in heads[:: math.gcd(*sizes)])


def to_heads(
    axis: Axis, split: HeadSplit, q_lens: Sequence[int], kv_lens: Sequence[int], q: Tensor, k: Tensor, v: Tensor
) -> Sequence[Tensor]:
    wanted = [head for own in split.kv_heads for head in own]
    if wanted != list(range(k.shape[_HEADS])):
        # Indexing by a list would make the host wait while the list goes to a GPU.
        k, v = (torch.stack([each[:, :, head] for head in wanted], _HEADS) for each in (k, v))
    q_sizes, kv_sizes = [len(own) for own in split.heads], [len(own) for own in split.kv_heads]
    cuts = [(q_sizes, q_lens), (kv_sizes, kv_lens), (kv_sizes, kv_lens)]
    return _trade(axis, _HEADS, _SEQUENCE, cuts, q, k, v)


def to_sequence(axis: Axis, split: HeadSplit, q_lens: Sequence[int], *results: Tensor) -> Sequence[Tensor]:
    return _trade(axis, _SEQUENCE, _HEADS, [(q_lens, [len(own) for own in split.heads])] * len(results), *results)


def _trade(
    axis: Axis, cut: int, join: int, sizes: Sequence[tuple[Sequence[int], Sequence[int]]], *tensors: Tensor
) -> Sequence[Tensor]:
    """For each tensor, `sizes` has the ranks' shares of the axis that is cut, and of the one that is joined."""

    def forward(parts: Sequence[Tensor]) -> list[Tensor]:
        return [_move(axis, part, cut, a, join, b) for part, (a, b) in zip(parts, sizes, strict=True)]

    def backward(grads: Sequence[Tensor]) -> list[Tensor]:
        return [_move(axis, grad, join, b, cut, a) for grad, (a, b) in zip(grads, sizes, strict=True)]

    return linear(forward, backward, *tensors)


def _move(
    axis: Axis, tensor: Tensor, cut: int, cut_sizes: Sequence[int], join: int, join_sizes: Sequence[int]
) -> Tensor:
    # With the joined axis first in memory, the parts arrive where they belong, and need no further copy.
    pieces = [piece.movedim(join, 0) for piece in torch.split(tensor, list(cut_sizes), cut)]
    return axis.all_to_all(pieces, join_sizes).movedim(0, join).detach()
