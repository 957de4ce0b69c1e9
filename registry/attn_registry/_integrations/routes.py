"""Stands in for a method of one module, beneath others' hooks, so that those can come and go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from .._data.errors import AttentionError
from .component import Component
from .sdpa_mode import SdpaMode

UNSET = object()

#: Runs a routed method: from the route, the method's arguments and its keywords.
Runner: TypeAlias = Callable[["Route", tuple[Any, ...], dict[str, Any]], Any]


class Route:
    def __init__(self, module: nn.Module, name: str, own: Callable[..., Any], hooked: bool, had_slot: bool) -> None:
        self.module, self.name, self.own, self.had_slot = module, name, own, had_slot
        #: Whether `own` is a hook that we could not get beneath, which may skip attention.
        self.hooked = hooked
        #: Those of each handle in force. The last counts.
        self.components: list[Component] = []
        self.runners: list[Runner] = []

    @classmethod
    def install(cls, module: nn.Module, name: str, component: Component, runner: Runner) -> Route:
        if (route := route_of(module, name)) is None:
            slots, method = list(_slots(module, name)), getattr(type(module), name)
            unhooked = method.__get__(module)
            beneath = [(holder, slot) for holder, slot in slots if holder.get(slot, unhooked) == unhooked]
            holder, slot = (beneath or slots)[0]
            own = partial(method, module) if beneath else getattr(module, name)
            route = cls(module, name, own, not beneath, slot in holder)
            holder[slot] = partial(_run, route)
            # Trainers and exporters read the signature of a model's forward.
            holder[slot].__wrapped__ = own
        route.components.append(component)
        route.runners.append(runner)
        return route

    def remove(self) -> None:
        """If a hook that we do not know has taken hold of it, it stays and does nothing."""
        del self.components[-1], self.runners[-1]
        if self.components:
            return
        own = self.own if self.hooked else getattr(type(self.module), self.name).__get__(self.module)
        for holder, slot in _slots(self.module, self.name):
            if isinstance(found := holder.get(slot), partial) and found.func is _run and found.args[0] is self:
                needless = holder is vars(self.module) and slot == self.name and not self.had_slot
                set_or_remove(holder, slot, UNSET if needless else own)


def install_routes(wanted: Mapping[tuple[nn.Module, str], tuple[Component, Runner]]) -> Callable[[], None]:
    """By module and method. Returns the function that removes them."""
    routes = [(Route.install(*method, *how), how[0]) for method, how in wanted.items()]

    def restore() -> None:
        if any(route.components[-1] is not own for route, own in routes):
            raise AttentionError("The model was enabled again later. Disable that handle first.")
        for route, _ in routes:
            route.remove()

    return restore


def route_of(module: nn.Module, name: str) -> Route | None:
    """The route that a method is, or that it says it wraps."""
    for holder, slot in _slots(module, name):
        method = holder.get(slot)
        while method is not None:
            if isinstance(method, partial) and method.func is _run:
                route: Route = method.args[0]
                return route
            method = getattr(method, "__wrapped__", None)
    return None


def why_replaced(module: nn.Module, name: str) -> str | None:
    return None if route_of(module, name) else f"{type(module).__name__}: its {name} has been replaced"


def set_or_remove(holder: dict[str, Any], name: str, value: Any) -> None:
    if value is UNSET:
        holder.pop(name, None)
    else:
        holder[name] = value


def _slots(module: nn.Module, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a method is kept, outermost first: by its module, by Accelerate's hook, and by Diffusers' hooks."""
    yield vars(module), name
    if name != "forward":
        return
    if "_old_forward" in vars(module):
        yield vars(module), "_old_forward"
    for reference in reversed(getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ())):
        yield vars(reference), "forward" if getattr(reference, "original_forward", None) is None else "original_forward"


def _run(route: Route, /, *arguments: Any, **options: Any) -> Any:
    return route.runners[-1](route, arguments, options) if route.runners else route.own(*arguments, **options)


def run_under_mode(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, bool, bool]:
    """The result, whether the method attended, and whether others' modes were in force."""
    if not torch.compiler.is_dynamo_compiling():
        return _under_mode(route, arguments, options)
    # Inside a checkpoint the compiler refuses any change to the stack of modes, even one that is undone.
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(_under_mode, route, arguments, options)


def _under_mode(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, bool, bool]:
    mode, stack = SdpaMode(route.components[-1], type(route.module).__name__), _get_current_function_mode_stack()
    # Others' modes, such as perturbed-attention guidance's, must see SDPA before ours takes it.
    others = len(stack) - max([0, *[at + 1 for at, each in enumerate(stack) if isinstance(each, SdpaMode)]])
    if others:
        result = _run_beneath(others, mode, partial(route.own, *arguments, **options))
    else:
        with mode:
            result = route.own(*arguments, **options)
    if mode.called and len(stack) > others:
        stack[-others - 1].called = True
    return result, mode.called, others > 0


def _run_beneath(count: int, mode: TorchFunctionMode, run: Callable[[], Any]) -> Any:
    """Runs with `mode` beneath that many of the modes in force."""
    above = [_pop_mode() for _ in range(count)][::-1]
    for each in (mode, *above):
        _push_mode(each)
    try:
        return run()
    finally:
        for _ in range(count + 1):
            _pop_mode()
        for each in above:
            _push_mode(each)
