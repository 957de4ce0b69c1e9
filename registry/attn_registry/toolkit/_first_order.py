"""Makes a second derivative raise, for kernels whose backward pass autograd cannot follow."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._data.errors import AttentionError
from ._kernel import Result


def first_order_only(run: Callable[..., Result], *inputs: Tensor | None) -> Result:
    """Call a kernel whose backward pass is hand-written, so that differentiating its gradients raises.

    torch's `once_differentiable` is not enough: with it, a gradient penalty or `hvp` silently drops the kernel's terms.

    Args:
        run: Takes the inputs, and returns `(out, lse or None)`.
        inputs: Every tensor that may need a gradient. Any may be None.

    Returns:
        What `run` returns. First derivatives are unchanged, with `create_graph=True` too.

    Raises:
        AttentionError: Later, in a backward pass through those first derivatives.
    """
    wanted = [each is not None and each.requires_grad for each in inputs]
    if not (torch.is_grad_enabled() and any(wanted)):
        return run(*inputs)
    upstream: list[Tensor] = []

    def keep(grad: Tensor | None) -> None:
        if grad is not None and grad.requires_grad:
            upstream.append(grad)

    _, *guarded = _Inputs.apply(upstream, *compress(inputs, wanted))  # type: ignore[no-untyped-call]
    result = run(*(guarded.pop(0) if want else each for each, want in zip(inputs, wanted, strict=True)))
    for each in result:
        if each is not None and each.requires_grad:
            each.register_hook(keep)
    return result


class _Inputs(torch.autograd.Function):
    """The identity. Its empty first output stands for all the inputs in the graph, and keeps none of them alive."""

    @staticmethod
    def forward(ctx: Any, upstream: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.upstream, anchor = upstream, inputs[0].new_empty(0)
        ctx.save_for_backward(anchor)
        return anchor, *inputs

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream, ctx.upstream[:] = list(ctx.upstream), []
        if not torch.is_grad_enabled():
            return None, *grads
        causes = (*ctx.saved_tensors, *upstream)
        return None, *(each if each is None else _Refusal.apply(each, *causes) for each in grads)  # type: ignore[no-untyped-call]


class _Refusal(torch.autograd.Function):
    """A gradient, tied to everything that it depends on, so that no path to a parameter goes round this node."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *causes: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise AttentionError(
            "This attention kernel has no second derivative. For a gradient penalty or a Hessian product, "
            "compute this layer with attn_registry.reference, which autograd can follow to any order."
        )
