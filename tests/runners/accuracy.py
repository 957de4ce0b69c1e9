"""Compares two float32 runs by how far each lies from a float64 run, so that no tolerance depends on the CPU."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Two right float32 runs round differently, and either may be the luckier.
TIMES_THE_BASELINE = 8

_RANDOM = (torch.rand, torch.randn)


class _Float64(TorchFunctionMode):
    """Models cast to float32 for norms and softmax, which would leave float32's rounding in the result."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == torch.float32:
                return value.double()
            return torch.float64 if value is torch.float32 else value

        if function in _RANDOM and "dtype" not in (kwargs or {}):
            # The same seed gives other numbers in float64.
            return function(*args, **kwargs or {}, dtype=torch.float32).double()
        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, args), **{name: widened(each) for name, each in (kwargs or {}).items()})


def in_float64(run: Callable[[Any], Any], model: nn.Module) -> Any:
    """`run(model)`, on a float64 copy of the model."""
    wide = model if next(model.parameters()).dtype == torch.float64 else copy.deepcopy(model).double()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            return run(wide)
    finally:
        torch.set_default_dtype(torch.float32)


def excess(found: Any, baseline: Any, exact: Any) -> float:
    """The worst error in `found`, over what is allowed it. Each argument is a tensor or a nest of them."""
    worst = 0.0
    for ours, theirs, truth in zip(*map(tree_leaves, (found, baseline, exact)), strict=True):
        finite = theirs.isfinite() & truth.isfinite()
        if ours.shape != theirs.shape or not ours[finite].isfinite().all():
            return float("inf")
        ours, theirs, truth = (each.detach()[finite].double() for each in (ours, theirs, truth))
        # The baseline may be exact by luck, so it counts as off by one rounding at least.
        usual = max((theirs - truth).norm(), torch.finfo(torch.float32).eps * truth.norm(), 1e-30)
        worst = max(worst, float((ours - truth).norm() / (TIMES_THE_BASELINE * usual)))
    return worst


class Baseline:
    """What `run` gives for a model as it is now, in float32 and in float64."""

    def __init__(self, model: nn.Module, run: Callable[[Any], Any]) -> None:
        self.run, self.result, self.exact = run, run(model), in_float64(run, model)
        assert all(each.isfinite().all() for each in tree_leaves((self.result, self.exact)))

    def check(self, model: Any) -> None:
        """Runs this model in the same way."""
        self.check_result(self.run(model))

    def check_result(self, found: Any) -> None:
        over = excess(found, self.result, self.exact)
        assert over <= 1, f"The error is {over * TIMES_THE_BASELINE:.3g} times the baseline's."


def gradients(loss: Tensor, model: nn.Module) -> Tensor:
    """As one vector, because some weights' gradients are nothing but rounding."""
    weights = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])


def loss_of(out: Tensor) -> Tensor:
    """A sum with fixed random signs. A plain sum, or one of squares, would be constant after a norm."""
    signs = torch.randint(2, out.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (out * signs)[out.isfinite()].sum()
