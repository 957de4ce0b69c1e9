"""Runs a problem tile by tile, forwards and backwards, in memory that grows with its length alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_registry.toolkit import Result, first_order_only

from .explicit import attend_explicitly
from .fused import Fused
from .fused_tile import FusedTiles
from .problem import Inputs, Rules, Tile


@dataclass(frozen=True)
class Schedule:
    """Everything that the backward pass needs to do each tile again."""

    tiles: list[Tile]
    rules: Rules
    #: None for the explicit formula.
    fused: Fused | None
    #: For dropout.
    seed: int | None

    def prepared(self, inputs: Inputs) -> Inputs:
        if self.fused is not None:
            return inputs
        # 16-bit scores would be too coarse, and CPUs without native bf16 multiply it a hundred times slower.
        wide = torch.promote_types(inputs.q.dtype, torch.float32)
        k, v = (each.to(wide, memory_format=torch.contiguous_format).contiguous() for each in (inputs.k, inputs.v))
        slopes = None if inputs.slopes is None else inputs.slopes.to(wide)
        return Inputs(inputs.q.to(wide), k, v, inputs.mask, slopes)

    def runs(self, device: torch.device) -> Iterator[tuple[Tile, Callable[[Inputs, int], Result]]]:
        generator = None if self.seed is None else torch.Generator(device).manual_seed(self.seed)

        def explicit(part: Inputs, position: int) -> Result:
            return attend_explicitly(part, self.rules, position, generator)

        run = explicit if self.fused is None else FusedTiles(self.fused, self.rules)
        return ((tile, run) for tile in self.tiles)


def run_tiles(inputs: Inputs, schedule: Schedule) -> Result:
    if not inputs.needs_grad:
        return _forward(inputs, schedule)
    return first_order_only(partial(_Recomputed.apply, schedule), *inputs)


def _forward(inputs: Inputs, schedule: Schedule) -> Result:
    q = inputs.q
    batch, heads, q_len, _ = q.shape
    # Laid out as the caller wants it, with the length before the heads.
    out = q.new_empty((batch, q_len, heads, inputs.v.shape[3])).transpose(1, 2)
    wide = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_empty((batch, q_len, heads), dtype=wide).transpose(1, 2) if schedule.rules.want_lse else None
    inputs = schedule.prepared(inputs)
    for tile, run in schedule.runs(q.device):
        out[tile.rows], tile_lse = run(tile.cut(inputs), tile.position)
        if lse is not None and tile_lse is not None:
            lse[tile.rows] = tile_lse
    return out, lse


class _Recomputed(torch.autograd.Function):
    """Keeps only the inputs. Plain autograd would keep every tile's scores or bias: length squared in all."""

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, *tensors: Any) -> Result:
        ctx.schedule = schedule
        ctx.save_for_backward(*tensors)
        out, lse = _forward(Inputs(*tensors), schedule)
        # Views made in here could not be changed in place by the caller.
        return out.detach(), None if lse is None else lse.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        schedule, wanted = ctx.schedule, ctx.needs_input_grad[1:]
        inputs = schedule.prepared(Inputs(*ctx.saved_tensors))
        wide = torch.promote_types(inputs.q.dtype, torch.float32)
        # Unwanted gradients get no buffer: the input stands in, and is never written.
        totals = Inputs._make(
            torch.zeros_like(each, dtype=wide) if want else each for each, want in zip(inputs, wanted, strict=True)
        )
        for tile, run in schedule.runs(inputs.q.device):
            part = Inputs._make(
                each if each is None else each.detach().requires_grad_(want)
                for each, want in zip(tile.cut(inputs), wanted, strict=True)
            )
            with torch.enable_grad(), torch.autocast(inputs.q.device.type, enabled=False):
                results = run(part, tile.position)
                pairs = [
                    (result, grad[tile.rows].to(result.dtype))
                    for result, grad in zip(results, upstream, strict=True)
                    if grad is not None and result is not None and result.requires_grad
                ]
                outputs, grads = zip(*pairs, strict=True)
                found = torch.autograd.grad(outputs, _only(part, wanted), grads)
            for total, grad in zip(_only(tile.cut(totals), wanted), found, strict=True):
                total += grad
        return None, *(total if want else None for total, want in zip(totals, wanted, strict=True))


def _only(inputs: Inputs, wanted: tuple[bool, ...]) -> list[Tensor]:
    return [each for each, want in zip(inputs, wanted, strict=True) if want and each is not None]
