"""The custom op that stands for `attend_structured` under torch.compile.

A graph cannot branch on where the padding lies or whether positions restart, so it would need a dense mask. The op
looks at those values when it runs, and takes the way that an uncompiled call takes, to the same backend.
"""

import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._data.locks import fork_safe_lock
from .._run.calling.compiled import seeded
from ..toolkit import Call
from .component import Component
from .structure import Structure
from .structured import attend_structured

_DIFFERENTIABLE = "Tensor q, Tensor k, Tensor v, Tensor? sinks"
_SAVED = (
    "Tensor? seed, Tensor? mask, "
    "Tensor? keep, Tensor? sequences, Tensor? written, Tensor? origins, Tensor? places, Tensor? blocks"
)
_SETTINGS = (
    "bool[] wanted, str component, float dropout, float? scale, float? softcap, "
    "bool causal, SymInt? left, SymInt? right, SymInt? chunk, bool window_cuts_blocks"
)
_ARGUMENTS = f"{_DIFFERENTIABLE}, {_SAVED}, {_SETTINGS}"
_TENSORS = 12
# It reads values on the host, so the compiler leaves it out of its CUDA graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# A model has a few masks in each step, and all its layers share each one's plans.
_KEPT = 8
_structures: OrderedDict[tuple[Any, ...], Structure] = OrderedDict()
_lock = fork_safe_lock()


def traced_structured(
    component: Component, call: Call, structure: Structure, scoring: Mapping[str, Any], mask: Tensor | None
) -> Tensor:
    """`mask` is given if it may have been changed since it had that structure."""
    q, k, v = call.q, call.k, call.v
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (each.to(torch.get_autocast_dtype(q.device.type)) for each in (q, k, v))
    # The backward op runs the forward pass again, and must drop the same weights.
    seed = torch.randint(2**62, (), device="cpu") if call.dropout else None
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in (q, k, v, call.sinks)]
    left, right = structure.window or (None, None)
    out: Tensor = _attend(
        *(q, k, v, call.sinks, seed, mask, *structure.to("cpu").tensors()),
        *(wanted, component.token, call.dropout, scoring["scale"], scoring["softcap"]),
        *(structure.causal, left, right, structure.chunk, structure.window_cuts_blocks),
    )
    return out


def _run(arguments: tuple[Any, ...]) -> tuple[Tensor, list[Tensor]]:
    """The output, and the inputs that it has gradients for. Both passes track those, and so choose one backend."""
    seed, mask, *tensors = arguments[4:_TENSORS]
    wanted, token, dropout, scale, softcap, *rules = arguments[_TENSORS:]
    # Autograd is switched off below an op.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        pairs = zip(arguments[:4], wanted, strict=True)
        inputs: list[Any] = [each if each is None else each.detach().requires_grad_(want) for each, want in pairs]
        q, k, v, sinks = inputs
        component, call = Component.from_token(token), Call(q, k, v, sinks=sinks, dropout=dropout)
        structure, scoring = _structure(q, k, tensors, *rules), {"scale": scale, "softcap": softcap}
        with seeded(seed, q.device), torch.autocast(q.device.type, enabled=False):
            if mask is None or _describes(structure, mask):
                out = attend_structured(component, call, structure, scoring)
            else:
                call.mask = mask
                out = component.attend(call, {"causal": False, **scoring})
    return out, [each for each, want in zip(inputs, wanted, strict=True) if want]


def _structure(
    q: Tensor, k: Tensor, tensors: list[Any], causal: bool, left: Any, right: Any, chunk: Any, cut: bool
) -> Structure:
    """Looked up by value, because a graph reuses its buffers."""
    rules = (causal, None if left is None and right is None else (left, right), q.shape[1], k.shape[1])
    values = (each if each is None else (each.shape, each.dtype, each.numpy().tobytes()) for each in tensors)
    key = (*rules, chunk, cut, q.device, torch.is_inference_mode_enabled(), *values)
    with _lock:
        if (found := _structures.get(key)) is None:
            keep, sequences, written, origins, positions, blocks = (
                each if each is None else each.clone() for each in tensors
            )
            found = Structure(*rules, keep, sequences, written, chunk, origins, positions, blocks, cut)
            found = _structures[key] = found.without_needless_packing().to(q.device)
            if len(_structures) > _KEPT:
                _structures.popitem(last=False)
        return found


def _describes(structure: Structure, mask: Tensor) -> bool:
    """Compares once for all layers, where the mask counts its changes."""
    version = None if mask.is_inference() else mask._version
    seen, seen_version = structure.plans.get("described", (lambda: None, None))
    if version is not None and seen() is mask and seen_version == version:
        return True
    if same := torch.equal(structure.mask(mask.device).expand_as(mask), mask):
        structure.plans["described"] = weakref.ref(mask), version
    return same


@torch.library.custom_op(
    "attn_registry::attend_structured", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor", tags=_TAGS
)
def _attend(*arguments: Any) -> Tensor:
    return _run(arguments)[0].detach().contiguous()


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


@torch.library.custom_op(
    "attn_registry::attend_structured_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _attend_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    out, leaves = _run(arguments)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        grads = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in grads]


@_attend_backward.register_fake
def _(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, want in zip(arguments, arguments[_TENSORS], strict=False) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = iter(_attend_backward(grad, *ctx.saved_tensors, *ctx.settings))
    found = [next(grads) if want else None for want in ctx.settings[0]]
    return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))


_attend.register_autograd(_backward, setup_context=_save)
