"""The custom op that stands for a one-off call under torch.compile.

It reads the settings when the graph runs, so a graph never keeps those of its first call. It tells its backward op
which layer it chose, because that may run in another thread, or after a `use` has ended.
"""

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._data.errors import AttentionError
from .._data.frozen import Memo
from .._data.options import SCALAR_OPTIONS, TENSOR_OPTIONS
from .._select.parsing import RequestLike
from ..toolkit import Call
from .binding.inferred import needs_of
from .binding.layer import SharedLayer
from .binding.shapes import check_ranks
from .calling.autocast import autocast_dtype, autocast_inputs, cast
from .calling.compiled import dispatched, empty_result, gradients
from .one_off_layer import layer_in_force, plan_of

_TENSOR_NAMES = ("q", "k", "v", *(each.name for each in TENSOR_OPTIONS))
_SCALAR_NAMES = tuple(each.name for each in SCALAR_OPTIONS)
_TENSORS = len(_TENSOR_NAMES)
_ARGUMENTS = ", ".join(
    [
        "Tensor q, Tensor k, Tensor v",
        *(f"Tensor? {name}" for name in _TENSOR_NAMES[3:]),
        "Tensor? seed, Tensor[] tensors, SymInt[] integers, float[] floats, str template",
        *(f"{type(each.off).__name__} {each.name}" for each in SCALAR_OPTIONS),
    ]
)
# The compiler leaves it out of its CUDA graphs, whose replays would read no settings.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_awaiting_backward: Memo[int, SharedLayer] = Memo()


def can_trace(value: Any) -> bool:
    """Whether an op can carry it."""
    if isinstance(value, list | tuple | range):
        return all(can_trace(each) for each in value)
    return value is None or isinstance(value, str | int | float | Tensor)


def traced_one_off(call: Call, options: dict[str, Any], backend: RequestLike, step: dict[str, Any]) -> Any:
    form, autocast = options.get("form", "dense"), autocast_dtype(call.q)
    check_ranks(form, call.q, call.k, call.v)
    if autocast is not None:
        call.q, call.k, call.v = autocast_inputs(call.q, call.k, call.v, autocast, form in ("prefill", "decode"))
    # Below an op, no input seems to need gradients.
    options = options | {"needs": [each for each in needs_of(call) if each.endswith("grad")]}
    leaves: list[list[Any]] = [[], [], []]
    template = _template([backend, list(options.items()), list(step.items())], leaves)
    # The backward op runs the forward pass again, and must drop the same weights.
    seed = torch.randint(2**62, (), device="cpu") if call.dropout else None
    tensors, scalars = ([getattr(call, name) for name in names] for names in (_TENSOR_NAMES, _SCALAR_NAMES))
    out, lse, _ = _attend(*tensors, seed, *leaves, template, *scalars)
    out = out if autocast is None else cast(out, autocast)
    return (out, lse) if call.return_lse else out


def _template(value: Any, leaves: list[list[Any]]) -> str:
    """A Python literal, with 0, 1 or 2 for each tensor, int or float. Those go to `leaves`, and so may be symbolic."""
    if isinstance(value, list | tuple | range):
        return "[" + ",".join([_template(each, leaves) for each in value]) + "]"
    if value is None or isinstance(value, bool):
        return "None" if value is None else "True" if value else "False"
    if isinstance(value, str):
        return f"{str(value)!r}"
    kind = 0 if isinstance(value, Tensor) else 1 if isinstance(value, int) else 2
    leaves[kind].append(value)
    return str(kind)


def _filled(template: Any, leaves: list[Iterator[Any]]) -> Any:
    if type(template) is list:
        return [_filled(each, leaves) for each in template]
    return next(leaves[template]) if type(template) is int else template


_parsed = lru_cache(maxsize=256)(ast.literal_eval)


def _run(arguments: tuple[Any, ...], layer: SharedLayer | None = None) -> tuple[Tensor, Tensor, SharedLayer]:
    seed, *leaves, template = arguments[_TENSORS : _TENSORS + 5]
    backend, options, step = _filled(_parsed(template), [iter(each) for each in leaves])
    values = (*arguments[:_TENSORS], *arguments[_TENSORS + 5 :])
    call = Call(**dict(zip((*_TENSOR_NAMES, *_SCALAR_NAMES), values, strict=True)))
    layer = layer or layer_in_force(call, dict(options), backend, dict(step))
    return *dispatched(layer, call, plan_of(layer, dict(step)), seed), layer


@torch.library.custom_op(
    "attn_registry::one_off", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS
)
def _attend(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    with torch.no_grad():
        out, lse, layer = _run(arguments)
    if "grad" in layer.spec.needs:
        _awaiting_backward.put(hash(layer.token), layer)
    return out, lse, torch.tensor(hash(layer.token), device="cpu")


@_attend.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return_lse = arguments[_TENSORS + 5 + _SCALAR_NAMES.index("return_lse")]
    return *empty_result(arguments[0], arguments[2], return_lse), torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.custom_op(
    "attn_registry::one_off_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor grad_lse, Tensor layer, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _attend_backward(grad_out: Tensor, grad_lse: Tensor, key: Tensor, wanted: list[bool], *arguments: Any) -> Any:
    if (layer := _awaiting_backward.get(int(key))) is None:
        raise AttentionError("Thousands of other kinds of layer have run since this call. Use attn_registry.Attention.")
    return gradients(lambda *inputs: _run(inputs, layer)[:2], grad_out, grad_lse, wanted, arguments)


@_attend_backward.register_fake
def _(grad_out: Tensor, grad_lse: Tensor, key: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(arguments, wanted, strict=False) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(output[2], *inputs[: _TENSORS + 1], *inputs[_TENSORS + 1])
    ctx.settings = inputs[_TENSORS + 2 :]


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> tuple[Any, ...]:
    wanted, (key, *saved) = list(ctx.needs_input_grad[:_TENSORS]), ctx.saved_tensors
    arguments = *saved[: _TENSORS + 1], saved[_TENSORS + 1 :], *ctx.settings
    grads = iter(_attend_backward(grad_out, grad_lse, key, wanted, *arguments))
    # torch takes an empty list for one of tensors, and wants a list back.
    others = ([None] * len(each) if type(each) is list else None for each in ctx.needs_input_grad[_TENSORS:])
    return *(next(grads) if want else None for want in wanted), *others


_attend.register_autograd(_backward, setup_context=_save)
