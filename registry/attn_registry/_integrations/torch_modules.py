"""Installs the registry in the modules that call torch's attention themselves, and in torch's own layers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.spec import Spec
from .component import Component
from .multihead import module_forward
from .parts import Installation, has_own_softmax, place_of
from .reach import Reach
from .routes import Route, Runner, install_routes, run_under_mode, why_replaced

_HEADS = ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads")
_HEAD_SIZES = ("head_dim", "head_size", "dim_head")
_WIDTHS = ("embed_dim", "n_embd", "d_model")


class Caller(NamedTuple):
    """A module that attends with torch's functions."""

    path: str
    module: nn.Module
    methods: list[str]

    @property
    def role(self) -> str:
        # The last is its name in torch's decoder layer.
        named_so = "cross" in self.path.lower() or self.path.rpartition(".")[2] == "multihead_attn"
        return "cross" if named_so or vars(self.module).get("is_cross_attention") is True else "self"


def callers_among(modules: Iterable[tuple[str, nn.Module]]) -> list[Caller]:
    reach, found = Reach(), []
    for path, module in modules:
        methods = [] if isinstance(module, torch.jit.ScriptModule) else reach.methods(module)
        # Quantisation has a subclass that takes a softmax itself.
        if isinstance(module, nn.MultiheadAttention) and not type(module).__module__.startswith("torch.ao."):
            methods = list(dict.fromkeys(["forward", *methods]))
        if methods:
            found.append(Caller(path, module, methods))
    return found


def prepare(root: nn.Module, callers: Iterable[tuple[Caller, Component]]) -> Installation:
    routes: dict[tuple[nn.Module, str], tuple[Component, Runner]] = {}
    for (_, module, methods), component in callers:
        routes |= {(module, name): (component, _runner(module, name)) for name in methods}
        if (place := place_of(module, root)) and (least := _least_spec(module, place[1])):
            # Under autocast, float32 weights give half-precision calls.
            component.require(least, *place, *[torch.bfloat16, torch.float16] * (place[1] == torch.float32))
    modules = {module for module, _ in routes}
    fused = [each for each in root.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    return Installation(
        partial(_switch, routes, [each for each in fused if not modules.isdisjoint(each.children())]),
        accounted_for=modules,
        status=lambda: [(component, why_replaced(*method)) for method, (component, _) in routes.items()],
    )


def _least_spec(module: nn.Module, dtype: torch.dtype) -> Spec | None:
    """What any call of the layer needs, if its attributes have their usual names."""
    heads, size, width = (
        next((found for name in names if type(found := vars(module).get(name)) is int and found > 0), None)
        for names in (_HEADS, _HEAD_SIZES, _WIDTHS)
    )
    size = size or (heads and width and width // heads)
    return Spec(num_heads=heads, head_size=size, dtype=dtype) if heads and size else None


def _switch(
    routes: Mapping[tuple[nn.Module, str], tuple[Component, Runner]], fused: list[nn.TransformerEncoderLayer]
) -> Callable[[], None]:
    remove_routes = install_routes(routes)
    # For inference, an encoder layer runs as one op that never calls its attention module. This attribute has no other
    # use than to allow that.
    flags = [vars(each).get("activation_relu_or_gelu", 0) for each in fused]
    for layer in fused:
        layer.activation_relu_or_gelu = 0

    def restore() -> None:
        remove_routes()
        for layer, flag in zip(fused, flags, strict=True):
            layer.activation_relu_or_gelu = flag

    return restore


def _runner(module: nn.Module, method: str) -> Runner:
    if method == "forward" and isinstance(module, nn.MultiheadAttention):
        return _run_multihead if type(module).forward is nn.MultiheadAttention.forward else _run_multihead_subclass
    return _run_either_way if has_own_softmax(module) else _run


def _run(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return run_under_mode(route, arguments, options)[0]


def _run_either_way(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """For a module that may take the softmax itself, as timm's and nanoGPT's do when a flag says so."""
    result, attended, _ = run_under_mode(route, arguments, options)
    if not torch.compiler.is_compiling() and not attended:
        route.components[-1].miss(type(route.module).__name__, "it ran without calling torch's attention")
    return result


def _run_multihead(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if route.hooked:
        return _run_multihead_subclass(route, arguments, options)
    result = module_forward(route.components[-1], route.module, *arguments, **options)
    if not isinstance(result, str):
        return result
    route.components[-1].miss(type(route.module).__name__, result)
    return route.own(*arguments, **options)


def _run_multihead_subclass(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    # Under a mode, torch's forward refuses nested tensors.
    if any(isinstance(each, Tensor) and each.is_nested for each in (*arguments, *options.values())):
        route.components[-1].miss(type(route.module).__name__, "it has nested tensors")
        return route.own(*arguments, **options)
    return _run_either_way(route, arguments, options)
