"""A second derivative is right, or raises."""

import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from attn_registry.toolkit import first_order_only

OPTIONS = [{}, {"softcap": 5.0}, {"window": (20, 0)}, {"chunk": 7}, {"sinks": torch.zeros(2)}]


def penalty(attend, x, weight):
    """Its upstream gradient is a constant, which is what `once_differentiable` overlooks."""
    hidden = x @ weight
    (grad,) = torch.autograd.grad((hidden + attend(hidden)).sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), weight)[0]


def penalty_on_a_later_weight(attend, x, weight):
    (grad,) = torch.autograd.grad(((x + attend(x)) @ weight).sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), weight)[0]


def hvp(attend, x, weight):
    return torch.autograd.functional.hvp(lambda x: attend(x).square().sum(), x, torch.ones_like(x))[1]


@pytest.mark.parametrize("derive", [penalty, penalty_on_a_later_weight, hvp])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("length", [9, 300])
def test_right_or_raises(derive, options, length):
    x, weight = torch.randn(1, length, 2, 8).requires_grad_(), (torch.randn(8, 8) / 4).requires_grad_()
    try:
        found = derive(lambda x: ar.attention(x, x, x, backend="torch_sdpa", **options), x, weight)
    except (ar.AttentionError, RuntimeError) as error:
        found = str(error)
    if isinstance(found, str):
        assert "derivative" in found
    else:
        expected = derive(lambda x: reference.attention(x, x, x, **options)[0].float(), x, weight)
        assert (found - expected).norm() <= 1e-4 * expected.norm()


class Opaque(torch.autograd.Function):
    """Squares, with a backward pass that autograd cannot follow, like a vendor's."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return (2 * ctx.saved_tensors[0] * grad).detach()


def guarded(x):
    return first_order_only(lambda x, _: (Opaque.apply(x), None), x, None)[0]


@pytest.mark.parametrize("derive", [penalty, penalty_on_a_later_weight, hvp])
def test_the_guard_refuses_what_would_be_dropped(derive):
    with pytest.raises(ar.AttentionError, match="no second derivative"):
        derive(guarded, torch.randn(3, 8).requires_grad_(), torch.randn(8, 8).requires_grad_())


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_guard_leaves_first_derivatives_alone(create_graph):
    x = torch.randn(5).requires_grad_()
    assert torch.equal(torch.autograd.grad(guarded(x).sum(), x, create_graph=create_graph)[0], 2 * x)
