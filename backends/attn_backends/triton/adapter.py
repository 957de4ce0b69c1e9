"""The backend's kernels, as the host sees them: buffers, grids and autograd."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attn_registry import Setup
from attn_registry.toolkit import Batch, Call, Kernel, Result, first_order_only

from .kernels import backward, forward
from .kernels.problem import Static, opaque
from .launch import Launcher
from .tiles import Splits, splits_for


class Tiled(Kernel):
    """Dense, varlen and paged prefill."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._launcher = Launcher(setup)

    def run(self, call: Call) -> Result:
        if call.needs_grad:
            return first_order_only(partial(_Differentiable.apply, self, call), call.q, call.k, call.v, call.sinks)
        return self.forward(call, call.return_lse)

    def forward(self, call: Call, with_lse: bool) -> Result:
        job, kv_heads = self._launcher.job(call), self.spec.num_kv_heads
        out, lse = _results(call, with_lse)
        self._launcher.run(forward.attend, job, lambda tile: (job.programs(job.rows, tile.rows), kv_heads), out, lse)
        return out, lse

    def backward(self, call: Call, saved: backward.Saved) -> list[Tensor]:
        job, kv_heads, run = self._launcher.job(call), self.spec.num_kv_heads, self._launcher.run
        grad_q, grad_k, grad_v = (_buffer(call, each.shape, each.dtype) for each in (call.q, call.k, call.v))
        run(backward.query_gradients, job, lambda tile: (job.programs(job.rows, tile.rows), kv_heads), saved, grad_q)
        run(
            backward.key_gradients,
            job,
            lambda tile: (job.programs(job.keys, tile.keys), kv_heads),
            *(saved, grad_k, grad_v),
        )
        return [grad_q, grad_k, grad_v]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Tiled, call: Call, *inputs: Tensor | None) -> Result:
        out, lse = kernel.forward(call, with_lse=True)
        # Tensors go through autograd alone, so that checkpointing can free them and changes to them are noticed.
        ctx.save_for_backward(*inputs, call.mask, call.alibi_slopes, out, lse)
        ctx.kernel, ctx.batch, ctx.with_lse = kernel, call.batch, call.return_lse
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, mask, slopes, out, lse = ctx.saved_tensors
        call = Call(q, k, v, mask, sinks, slopes, batch=ctx.batch)
        delta = _buffer(call, lse.shape, torch.float32)
        saved = backward.Saved(out, lse, grad_out.contiguous(), grad_lse.contiguous() if ctx.with_lse else None, delta)
        grads, grad_sinks = ctx.kernel.backward(call, saved), None
        if ctx.needs_input_grad[-1]:
            # A sink's value is zero, so its score's gradient is its weight times minus delta.
            weights = (sinks.float() - lse).exp()
            grad_sinks = -(weights * delta).where(delta != 0, 0).flatten(0, -2).sum(0).to(sinks.dtype)
        return None, None, *grads, grad_sinks


class Decode(Kernel):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._launcher = Launcher(setup)

    @cached_property
    def _processors(self) -> int:
        on_gpu = self.device.type == "cuda"
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count) if on_gpu else 4

    def plan(self, batch: Batch) -> Splits:
        return splits_for(batch, self.spec, self._processors)

    def update(self, state: Splits, batch: Batch) -> None:
        """A fixed batch's splits follow from its bounds, and the kernel shares out the keys that it finds."""

    def run(self, call: Call) -> Result:
        spec, job, splits = self.spec, self._launcher.job(call), call.state
        rows = job.sequences * spec.num_heads
        parts = call.q.new_empty((rows * splits.programs, spec.head_size_v), dtype=torch.float32)
        part_lses = parts.new_empty(rows * splits.programs)

        def grid(tile: Static) -> tuple[int, int, int]:
            return job.sequences * -(-tile.group // tile.rows), spec.num_kv_heads, splits.programs

        self._launcher.run(forward.decode, job, grid, parts, part_lses, opaque(splits.least_keys))
        out, lse = _results(call, call.return_lse)
        sizes = (opaque(splits.programs), spec.head_size_v, job.static.padded_v)
        self._launcher.launch(forward.merge, (rows,), parts, part_lses, out, lse, *sizes)
        return out, lse


def _results(call: Call, with_lse: bool) -> Result:
    q = call.q
    # Triton would compile a second kernel for a buffer off a 16-byte boundary, so the host copies into that.
    usable = call.out is not None and call.out.data_ptr() % 16 == 0
    out = call.out if usable and call.out is not None else q.new_empty((*q.shape[:-1], call.v.shape[-1]))
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32) if with_lse else None


def _buffer(call: Call, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """No program writes a fixed batch's padding."""
    make = call.q.new_zeros if call.batch is not None and call.batch.fixed else call.q.new_empty
    return make(shape, dtype=dtype)


def build(setup: Setup) -> Kernel:
    return Decode(setup) if setup.spec.form == "decode" else Tiled(setup)
