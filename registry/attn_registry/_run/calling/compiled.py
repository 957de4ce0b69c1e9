"""One custom op that stands for any bound call under torch.compile.

The graph holds only a layer's token and a plan's token. Lengths, loops and the backend itself stay out
of it, so new lengths compile nothing new, and a graph never outlives the choice that it was made for.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._data.options import SCALAR_OPTIONS, TENSOR_OPTIONS
from ..._data.spec import FIRST_RELEASE
from ...toolkit import Call, Result
from ..binding.layer import SharedLayer
from ..planning.plan import Plan
from .dispatch import dispatch

# The op takes the first release's tensors, then the plan, a seed and the layer, and then the scalars. Exported
# programs hold that schema, so later tensors come last, with defaults. None of those has a gradient.
_TENSOR_NAMES = ("q", "k", "v", *(each.name for each in TENSOR_OPTIONS if each.since <= FIRST_RELEASE))
_SCALAR_NAMES = tuple(each.name for each in SCALAR_OPTIONS)
_LATER_NAMES = tuple(each.name for each in TENSOR_OPTIONS if each.since > FIRST_RELEASE)
_DIFFERENTIABLE = len(_TENSOR_NAMES)
_FIRST_LATER = _DIFFERENTIABLE + 3 + len(_SCALAR_NAMES)

_TENSORS = ", ".join(["Tensor q, Tensor k, Tensor v", *(f"Tensor? {name}" for name in _TENSOR_NAMES[3:])])
_SETTINGS = ", ".join(
    [
        "Tensor? plan, Tensor? seed, str layer",
        *(f"{type(each.off).__name__} {each.name}" for each in SCALAR_OPTIONS),
        *(f"Tensor? {name}=None" for name in _LATER_NAMES),
    ]
)


def traced(layer: str, call: Call, plan: Plan | None) -> Result:
    # The backward op runs the forward pass again, and must drop the same weights.
    seed = torch.randint(2**62, (), device="cpu") if call.dropout else None
    out, lse = _attend(
        *[getattr(call, name) for name in _TENSOR_NAMES],
        *(None if plan is None else plan._token, seed, layer),
        *[getattr(call, name) for name in (*_SCALAR_NAMES, *_LATER_NAMES)],
    )
    return out, lse


def _call_of(arguments: tuple[Any, ...]) -> Call:
    values = (*arguments[:_DIFFERENTIABLE], *arguments[_DIFFERENTIABLE + 3 :])
    # torch leaves out the last arguments where they have their defaults.
    return Call(**dict(zip((*_TENSOR_NAMES, *_SCALAR_NAMES, *_LATER_NAMES), values, strict=False)))


def empty_result(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    lse_shape = q.shape[:-1] if return_lse else (0,)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(lse_shape, dtype=torch.float32)


def _eager(*arguments: Any) -> tuple[Tensor, Tensor]:
    plan_token, seed, layer_token, *_ = arguments[_DIFFERENTIABLE:]
    layer, call = SharedLayer.from_token(layer_token), _call_of(arguments)
    if layer.spec.latent:
        call.v = call.k[..., : call.v.shape[-1]]
    return dispatched(layer, call, None if plan_token is None else Plan._from_token(layer, plan_token), seed)


def dispatched(layer: SharedLayer, call: Call, plan: Plan | None, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """A call from inside an op, with results as `empty_result` has promised them."""
    with seeded(seed, call.q.device), torch.autocast(call.q.device.type, enabled=False):
        (out, lse), _ = dispatch(layer, call, plan)
    return out.contiguous(), lse.contiguous() if call.return_lse and lse is not None else out.new_empty(0).float()


@torch.library.custom_op(
    "attn_registry::attend", mutates_args=(), schema=f"({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor)"
)
def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return _eager(*arguments)


@_attend.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call_of(arguments)
    return empty_result(call.q, call.v, call.return_lse)


@torch.library.custom_op(
    "attn_registry::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor grad_lse, bool[] wanted, {_TENSORS}, {_SETTINGS}) -> Tensor[]",
)
def _attend_backward(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return gradients(_eager, grad_out, grad_lse, wanted, arguments)


def gradients(
    run: Callable[..., tuple[Tensor, Tensor]],
    grad_out: Tensor,
    grad_lse: Tensor,
    wanted: list[bool],
    arguments: Sequence[Any],
) -> list[Tensor]:
    """Runs the forward pass again. `wanted` has an entry for each of the first `arguments`."""
    # Autograd is switched off below an op. torch.func.vjp would get round that, but it refuses the
    # old-style autograd functions that vendor kernels use.
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
    ):
        tensors = [
            None if tensor is None else tensor.detach().requires_grad_(want)
            for tensor, want in zip(arguments, wanted, strict=False)
        ]
        results = run(*tensors, *arguments[len(wanted) :])
        pairs = [pair for pair in zip(results, (grad_out, grad_lse), strict=True) if pair[0].requires_grad]
        leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
        if not pairs:
            return [leaf.new_zeros(leaf.shape) for leaf in leaves]
        outputs, upstream = zip(*pairs, strict=True)
        grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


@_attend_backward.register_fake
def _(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(arguments, wanted, strict=False) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[: _DIFFERENTIABLE + 2], *inputs[_FIRST_LATER:])
    ctx.settings = inputs[_DIFFERENTIABLE + 2 : _FIRST_LATER]


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    saved, split = ctx.saved_tensors, _DIFFERENTIABLE + 2
    grads = iter(_attend_backward(grad_out, grad_lse, wanted, *saved[:split], *ctx.settings, *saved[split:]))
    return *(next(grads) if want else None for want in wanted), *[None] * len(ctx.needs_input_grad[_DIFFERENTIABLE:])


_attend.register_autograd(_backward, setup_context=_save)


@contextmanager
def seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        torch.default_generator.manual_seed(int(seed))
        if not on_cpu:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
