"""Ring attention. At step s a rank computes on the keys of the rank s behind it, while the next keys travel.

Keys go straight from their holder to each rank that can see some of them, and their gradients straight back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._data.spec import Spec
from ..toolkit import Call, first_order_only, merge_stacked
from ._agreement import Agreement
from ._blocks import Block, block_spec, blocks_between
from ._mesh import Axis

#: Keys and values, or their gradients.
Pair: TypeAlias = Sequence[Tensor]

_block_spec = lru_cache(maxsize=1024)(block_spec)


@dataclass(frozen=True)
class Ring:
    axis: Axis
    agreement: Agreement
    spec: Spec
    q_runs: Sequence[Sequence[range]]
    k_runs: Sequence[Sequence[range]]
    #: Each rank's key-padding mask, as (batch, 1, 1, keys).
    masks: Sequence[Tensor] | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = first_order_only(partial(_Ring.apply, self), q, k, v)
        assert lse is not None
        return out, lse

    def blocks(self, asker: int, holder: int) -> list[Block]:
        shift = sum(len(run) for runs in self.k_runs for run in runs)
        shift -= sum(len(run) for runs in self.q_runs for run in runs)
        return blocks_between(self.q_runs[asker], self.k_runs[holder], shift, self.spec.reach)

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
        ring, (q, k, v, out, lse) = ctx.ring, ctx.saved_tensors
        grad_out = grad_out.to(lse.dtype)
        upstream = (lse, grad_out, grad_lse - (grad_out * out).sum(-1))
        grad_q, *grad_own = (lse.new_zeros(each.shape) for each in (q, k, v))
        returning: list[Callable[[], None]] = []
        for step, pair in ring.visits([k.contiguous(), v.contiguous()]):
            holder = (ring.axis.rank - step) % ring.axis.size
            grad_pair = [lse.new_zeros(each.shape) for each in pair] if step else grad_own
            for block in ring.blocks(ring.axis.rank, holder):
                rows = (each[:, block.queries] for each in upstream)
                found = _block_gradients(ring, block, holder, _cut(block, q, pair), *rows)
                for total, part in zip(_cut(block, grad_q, grad_pair), found, strict=True):
                    total.add_(part)
            # The last step's gradients have travelled while this one computed.
            while returning:
                returning.pop()()
            if step:
                returning.append(_send_back(ring.axis, grad_pair, grad_own, *ring.partners(step)))
        while returning:
            returning.pop()()
        return None, grad_q, *grad_own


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
    weight = (part_lse - lse.masked_fill(lse == -torch.inf, 0)).exp()
    to_part, to_lse = weight[..., None] * grad_out, weight * ((grad_out * part).sum(-1) + pull)
    return torch.autograd.grad((part, part_lse), leaves, (to_part.to(part.dtype), to_lse.float()))


def _send_back(axis: Axis, grads: Pair, totals: Pair, holder: int | None, asker: int | None) -> Callable[[], None]:
    """Returns the function that waits, and adds what has arrived for this rank's own keys."""
    arriving = [] if asker is None else [torch.empty_like(each) for each in totals]
    wait = axis.swap(_transfers(grads, holder), _transfers(arriving, asker))

    def finish() -> None:
        wait()
        for total, part in zip(totals, arriving, strict=False):
            total.add_(part)

    return finish
