"""Ring attention. At step s a rank computes on the keys of the rank s behind it, while the next keys travel.

Keys go straight from their holder to each rank that can see some of them, and their gradients straight back.
The backward pass goes round several times, with a part of the keys each, so that what travels stays small.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._data.spec import Spec
from ..toolkit import Call, first_order_only, merge_stacked
from ._agreement import Agreement
from ._blocks import Block, block_spec, blocks_between, cut_run, with_offsets
from ._mesh import Axis

#: Keys and values, or their gradients.
Pair: TypeAlias = Sequence[Tensor]

_block_spec = lru_cache(maxsize=1024)(block_spec)

# Five pairs of keys or gradients are in transit at once. In four parts, they take less than a rank's own inputs.
_MOST_PARTS = 4
# With fewer tokens in a part, launching its blocks would cost more than computing them.
_LEAST_TOKENS_ON_CPU, _LEAST_TOKENS_ON_GPU = 512, 4096


@dataclass(frozen=True)
class Ring:
    axis: Axis
    agreement: Agreement
    spec: Spec
    q_runs: Sequence[Sequence[range]]
    k_runs: Sequence[Sequence[range]]
    #: Lk - Lq of the whole problem.
    shift: int
    #: Each rank's key-padding mask, as (batch, 1, 1, keys).
    masks: Sequence[Tensor] | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = first_order_only(partial(_Ring.apply, self), q, k, v)
        assert lse is not None
        return out, lse

    def blocks(self, asker: int, holder: int) -> list[Block]:
        return blocks_between(self.q_runs[asker], self.k_runs[holder], self.shift, self.spec.reach)

    def in_parts(self, on_cpu: bool) -> Iterator[tuple["Ring", list[slice]]]:
        """A ring for each part of the keys, and which of this rank's own those are.

        A part has a share of every run, so that the ranks' work stays as balanced as it was.
        """
        longest = max(sum(map(len, runs)) for runs in (*self.q_runs, *self.k_runs))
        parts = min(_MOST_PARTS, max(1, longest // (_LEAST_TOKENS_ON_CPU if on_cpu else _LEAST_TOKENS_ON_GPU)))
        q_runs = [
            [each for run in runs for each in cut_run(run, -(-parts // len(runs))) if each] for runs in self.q_runs
        ]
        for part in range(parts):
            shares = [
                [(at - run.start, own) for at, run in with_offsets(runs) if (own := cut_run(run, parts)[part])]
                for runs in self.k_runs
            ]
            places = [[slice(at + own.start, at + own.stop) for at, own in held] for held in shares]
            masks = self.masks and [_taken(mask, own, 3) for mask, own in zip(self.masks, places, strict=True)]
            k_runs = [[own for _, own in held] for held in shares]
            yield replace(self, q_runs=q_runs, k_runs=k_runs, masks=masks), places[self.axis.rank]

    def partners(self, step: int) -> tuple[int | None, int | None]:
        """Whose keys this rank needs at a step, and who needs its own. None where nothing can be seen."""
        rank, size = self.axis.rank, self.axis.size
        holder, asker = (rank - step) % size, (rank + step) % size
        return holder if self.blocks(rank, holder) else None, asker if self.blocks(asker, rank) else None

    def visits(self, own: Pair) -> Iterator[tuple[int, Pair]]:
        """Each step, with the keys and values for it, if any. At most two other ranks' are held at once."""
        current = own
        for step in range(self.axis.size):
            holder, asker = self.partners(step + 1) if step + 1 < self.axis.size else (None, None)
            length = 0 if holder is None else sum(map(len, self.k_runs[holder]))
            coming = [each.new_empty((len(each), length, *each.shape[2:])) for each in own]
            wait = self.axis.swap(_transfers(own, asker), _transfers(coming, holder))
            yield step, current
            wait()
            current = coming

    def run(self, block: Block, holder: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the block's own queries, keys and values."""
        mask = None if self.masks is None else self.masks[holder][..., block.keys]
        out, lse = self.agreement.attend(_block_spec(self.spec, block.reach), Call(q, k, v, mask, return_lse=True))
        assert lse is not None
        return out, lse


def _transfers(pair: Pair, peer: int | None) -> list[tuple[Tensor, int]]:
    return [] if peer is None else [(tensor, peer) for tensor in pair]


def _taken(tensor: Tensor, places: Sequence[slice], axis: int) -> Tensor:
    return torch.cat(
        [tensor.narrow(axis, each.start, each.stop - each.start) for each in places or [slice(0, 0)]], axis
    )


def _cut(block: Block, q: Tensor, pair: Pair) -> list[Tensor]:
    return [q[:, block.queries], *(each[:, block.keys] for each in pair)]


class _Ring(torch.autograd.Function):
    """Keeps this rank's own tensors alone. The backward pass fetches the others' keys again."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=wide)
        for step, pair in ring.visits([k.contiguous(), v.contiguous()]):
            holder = (ring.axis.rank - step) % ring.axis.size
            for block in ring.blocks(ring.axis.rank, holder):
                _absorb(out[:, block.queries], lse[:, block.queries], *ring.run(block, holder, *_cut(block, q, pair)))
        out = out.to(q.dtype)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        upstream = (lse, grad_out, grad_lse - (grad_out.to(lse.dtype) * out).sum(-1))
        grad_q, *grad_pair = lse.new_zeros(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for ring, places in ctx.ring.in_parts(q.is_cpu):
            found = _gradients(ring, q, [_taken(each, places, 1) for each in (k, v)], upstream, grad_q)
            for total, part in zip(grad_pair, found, strict=True):
                for place, rows in zip(places, part.split([each.stop - each.start for each in places], 1), strict=True):
                    total[:, place] = rows
        return None, grad_q, *grad_pair


def _gradients(ring: Ring, q: Tensor, own: Pair, upstream: Sequence[Tensor], grad_q: Tensor) -> Pair:
    """Goes round once. It adds to `grad_q`, and returns the gradients of this rank's keys and values."""
    grad_own = [grad_q.new_zeros(each.shape) for each in own]
    returning: list[Callable[[], None]] = []
    for step, pair in ring.visits(own):
        holder = (ring.axis.rank - step) % ring.axis.size
        grad_pair = [grad_q.new_zeros(each.shape) for each in pair] if step else grad_own
        for block in ring.blocks(ring.axis.rank, holder):
            rows = (each[:, block.queries] for each in upstream)
            _add(_cut(block, grad_q, grad_pair), _block_gradients(ring, block, holder, _cut(block, q, pair), *rows))
        # The last step's gradients have travelled while this one computed.
        while returning:
            returning.pop()()
        if step:
            returning.append(_send_back(ring.axis, grad_pair, grad_own, *ring.partners(step)))
    while returning:
        returning.pop()()
    return grad_own


def _add(totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=False):
        total.add_(part)


def _absorb(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    # Merging the values 0 and 1 gives the new part's share of the weight.
    shares = torch.stack([torch.zeros_like(lse), torch.ones_like(lse)])[..., None]
    share, merged = merge_stacked(shares, torch.stack([lse, part_lse.to(lse.dtype)]))
    out.lerp_(part.to(out.dtype), share)
    lse.copy_(merged)


def _block_gradients(
    ring: Ring, block: Block, holder: int, inputs: list[Tensor], lse: Tensor, grad_out: Tensor, pull: Tensor
) -> tuple[Tensor, ...]:
    """The whole output is a sum of parts weighted by exp(part_lse - lse), which gives both upstream gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad(), torch.autocast(lse.device.type, enabled=False):
        part, part_lse = ring.run(block, holder, *leaves)
    grad_out = grad_out.to(lse.dtype)
    weight = (part_lse.detach() - lse.masked_fill(lse == -torch.inf, 0)).exp()
    to_part, to_lse = weight[..., None] * grad_out, weight * ((grad_out * part.detach()).sum(-1) + pull)
    return torch.autograd.grad((part, part_lse), leaves, (to_part.to(part.dtype), to_lse.float()))


def _send_back(axis: Axis, grads: Pair, totals: Pair, holder: int | None, asker: int | None) -> Callable[[], None]:
    """Returns the function that waits, and adds what has arrived for this rank's own keys."""
    arriving = [] if asker is None else [torch.empty_like(each) for each in totals]
    wait = axis.swap(_transfers(grads, holder), _transfers(arriving, asker))

    def finish() -> None:
        wait()
        _add(totals, arriving)

    return finish
