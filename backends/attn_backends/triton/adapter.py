"""The backend's kernel, as the host sees it: plans, buffers and autograd."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attn_registry import Setup
from attn_registry.toolkit import Batch, Call, Kernel, Result, first_order_only

from .arguments import INT32_MAX, Arguments, Layout, kinds, signature
from .kernels import backward
from .kernels.problem import Inputs, Static
from .launch import Card, Forward
from .sharing import Shares, Sharing, Work
from .tiles import Tile

# Dense calls have no plan to hold their launches, and while decoding each step has new lengths.
_MOST_LAUNCHES = 256


@dataclass
class Planned:
    shares: Shares = field(default_factory=Shares)
    #: A step's first layer prepares these, and the others find them.
    launches: dict[Hashable, Forward] = field(default_factory=dict)


class TritonKernel(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._arguments, self._card, self._unplanned = Arguments(setup), Card(setup), Planned()
        self._warming_up = False

    def plan(self, batch: Batch) -> Planned:
        planned, static = Planned(), self._arguments.static
        if self.spec.form != "dense" and "selected_keys" not in self.spec.needs:
            tile = self._card.tile(self._role(static, batch.max_q_len), static)
            planned.shares.add(self._sharing(tile), batch)
        return planned

    def update(self, state: Planned, batch: Batch) -> None:
        state.shares.update(batch)

    def warmup(self) -> None:
        """The small call that follows also compiles the kernels that other lengths would take."""
        self._warming_up = True

    def run(self, call: Call) -> Result:
        if call.needs_grad:
            return first_order_only(partial(_Differentiable.apply, self, call), call.q, call.k, call.v, call.sinks)
        return self.forward(call, self._arguments.inputs(call), call.return_lse)

    def forward(self, call: Call, inputs: Inputs, with_lse: bool) -> Result:
        out, lse = _results(call, self.spec.head_size_v, with_lse)
        launches, key = (call.state or self._unplanned).launches, (signature(inputs), with_lse)
        if (known := launches.get(key)) and not self._warming_up:
            known(inputs, out, lse)
            return out, lse

        layout = self._arguments.layout(inputs, call.batch, with_lse)
        role = self._role(layout.static, layout.sizes.max_q_len)

        def run(tile: Tile) -> Forward:
            prepared = self._prepare(call, layout, inputs, role, tile)
            prepared(inputs, out, lse)
            return prepared

        if len(launches) >= _MOST_LAUNCHES:
            launches.clear()
        launches[key] = self._card.with_fitting_tile(role, layout.static, run)
        if self._warming_up:
            self._warming_up = False
            self._compile_others(call, inputs, out, lse)
        return out, lse

    def _compile_others(self, call: Call, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        """For short and long queries, for the merge, and for steps without spans or a tree."""
        batches = [call.batch]
        for table in ("span_table", "tree_table"):
            without: dict[str, Any] = {table: None}
            batches += [replace(each, **without) for each in batches if each and getattr(each, table)]
        for batch in batches:
            layout = self._arguments.layout(inputs, batch, lse is not None)
            for role in {"short_tile", self._role(layout.static, 1 if self.spec.form == "decode" else INT32_MAX)}:
                self._prepare(call, layout, inputs, role, self._card.tile(role, layout.static)).compile(
                    inputs, out, lse
                )

    def backward(self, call: Call, noise: Tensor | None, saved: backward.Saved) -> list[Tensor]:
        inputs = self._arguments.inputs(call)._replace(noise=noise)
        layout, card = self._arguments.layout(inputs, call.batch), self._card
        grads = [_buffer(call, each.shape, each.dtype) for each in (call.q, call.k, call.v)]

        def run(kernel: Any, results: list[Tensor], tile: Tile) -> None:
            sizes, by_rows = layout.sizes, kernel is backward.query_gradients
            count, block = (sizes.tokens * layout.static.group, tile.rows) if by_rows else (sizes.keys, tile.keys)
            items = -(-count // block) if self.spec.form == "dense" else count // block + sizes.sequences
            schedule = card.schedule(layout, Work(items, 0, 0), items)
            static = layout.static._replace(rows=tile.rows, keys=tile.keys)
            variant = static, kinds(*inputs, *layout.step, *saved, *results)
            launch = card.launch(kernel, items * layout.lanes, tile, variant)
            launch(layout.problem(inputs), schedule, saved, *results, static)

        card.with_fitting_tile("dq_tile", layout.static, partial(run, backward.query_gradients, grads[:1]))
        card.with_fitting_tile("dkv_tile", layout.static, partial(run, backward.key_gradients, grads[1:]))
        return grads

    def _role(self, static: Static, max_q_len: int) -> str:
        one_tile = max_q_len * static.group <= self._card.tile("short_tile", static).rows
        return "short_tile" if one_tile or max_q_len <= 1 or static.selects else "long_tile"

    def _sharing(self, tile: Tile) -> Sharing:
        return Sharing.of(self.spec, tile, self._card.processors)

    def _prepare(self, call: Call, layout: Layout, inputs: Inputs, role: str, tile: Tile) -> Forward:
        sharing, lanes, group = self._sharing(tile), layout.lanes, layout.static.group
        if layout.static.selects:
            work = sharing.even(lanes, layout.sizes.tokens * -(-group // tile.rows), layout.sizes.selected)
        elif call.batch is None or self.spec.form == "dense":
            work = sharing.even(
                lanes, -(-layout.sizes.tokens * group // tile.rows), sharing.most_keys(layout.sizes.keys)
            )
        else:
            work = call.state.shares.work(sharing, call.batch, layout.sizes.tokens)
        return Forward(self._card, layout, inputs, tile, work, short=role == "short_tile")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: TritonKernel, call: Call, *tensors: Tensor | None) -> Result:
        inputs = kernel._arguments.inputs(call)
        out, lse = kernel.forward(call, inputs, with_lse=True)
        # Tensors go through autograd alone, so that checkpointing can free them and changes to them are noticed.
        ctx.save_for_backward(*tensors, call.mask, call.alibi_slopes, inputs.noise, out, lse)
        ctx.kernel, ctx.batch, ctx.with_lse = kernel, call.batch, call.return_lse
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, mask, slopes, noise, out, lse = ctx.saved_tensors
        call = Call(q, k, v, mask, sinks, slopes, batch=ctx.batch)
        delta = _buffer(call, lse.shape, torch.float32)
        saved = backward.Saved(out, lse, grad_out.contiguous(), grad_lse.contiguous() if ctx.with_lse else None, delta)
        grads, grad_sinks = ctx.kernel.backward(call, noise, saved), None
        if ctx.needs_input_grad[-1]:
            # A sink's value is zero, so its score's gradient is its weight times minus delta.
            weights = (sinks.float() - lse).exp()
            grad_sinks = -(weights * delta).where(delta != 0, 0).flatten(0, -2).sum(0).to(sinks.dtype)
        return None, None, *grads, grad_sinks


def _results(call: Call, size_v: int, with_lse: bool) -> Result:
    q, out = call.q, call.out
    # Triton would compile a second kernel for a buffer off a 16-byte boundary, so the host copies into that.
    if out is None or out.data_ptr() % 16:
        out = q.new_empty(*q.shape[:-1], size_v)
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32) if with_lse else None


def _buffer(call: Call, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """No program writes a fixed batch's padding."""
    make = call.q.new_zeros if call.batch is not None and call.batch.fixed else call.q.new_empty
    return make(shape, dtype=dtype)
