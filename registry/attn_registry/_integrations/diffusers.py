"""Installs the registry in one Diffusers model.

Older models call torch's SDPA themselves, and newer ones reach it through Diffusers' dispatcher, whose backends
cannot be added to. So each attention module runs under a mode that takes over that one function.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed
from .component import Component
from .parts import ComponentFor, Installation, UnreachableError, names_used_by, place_of
from .sdpa_mode import SdpaMode, foreign_modes, run_beneath

_WAYS_TO_SDPA = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_PARALLEL = "Diffusers' context parallelism is on, and that is each of its own backends' job"
_UNSET = object()

ModelComponent = Component


def component_of(model: nn.Module) -> str | None:
    """The name that it would have in a pipeline."""
    kind = type(model).__name__.lower()
    words = {"controlnet": "controlnet", "autoencoder": "vae", "transformer": "transformer", "unet": "unet"}
    return next((name for word, name in words.items() if word in kind), None)


def prepare(model: nn.Module, component_for: ComponentFor) -> Installation:
    components: dict[nn.Module, Component] = {}
    processors: dict[int, Any] = {}
    others: dict[nn.Module, str] = {}
    for module in model.modules():
        processor: Any = getattr(module, "processor", None)
        if getattr(processor, "_parallel_config", None) is not None:
            raise AttentionError(f"enable cannot take {type(model).__name__}: {_PARALLEL}. Use attn_registry.parallel.")
        if _reaches_sdpa(module):
            components[module] = component_for(
                None, "cross" if getattr(module, "is_cross_attention", False) else "self"
            )
            processors |= {id(processor): processor} if hasattr(processor, "_attention_backend") else {}
        elif processor is not None:
            others[module] = _does_not_call(module)
    causes = sorted(set(others.values()))
    if not components:
        raise UnreachableError(listed(causes, "and") if causes else "it has no attention layer")
    for module, component in components.items():
        heads, width = getattr(module, "heads", None), getattr(getattr(module, "to_q", None), "out_features", None)
        if isinstance(heads, int) and isinstance(width, int) and (place := place_of(module, model)):
            component.bind(Spec(num_heads=heads, head_size=width // heads, dtype=place[1]), *place)
    return Installation(
        partial(_switch, components, list(processors.values())),
        causes,
        {*components, *others},
        lambda: [(component, _why_lapsed(module)) for module, component in components.items()],
    )


def _reaches_sdpa(module: nn.Module) -> bool:
    processor = getattr(module, "processor", None)
    return not _WAYS_TO_SDPA.isdisjoint(names_used_by(module if processor is None else processor))


def _does_not_call(module: nn.Module) -> str:
    name = type(getattr(module, "processor", None) or module).__name__
    return f"{name} does not call torch's scaled_dot_product_attention"


def _why_lapsed(module: nn.Module) -> str | None:
    if not _reaches_sdpa(module):
        return _does_not_call(module)
    if any(_routed_in(holder.get(name)) for holder, name in _forward_slots(module)):
        return None
    return f"{type(module).__name__}: its forward has been replaced"


def _switch(components: dict[nn.Module, Component], processors: list[Any]) -> Callable[[], None]:
    # Whichever backend the process has chosen, these processors go to SDPA.
    backends = [vars(each).get("_attention_backend", _UNSET) for each in processors]
    for processor in processors:
        processor._attention_backend = "native"
    routes = [_Route.install(module, component) for module, component in components.items()]

    def restore() -> None:
        if any(route.components[-1] is not own for route, own in zip(routes, components.values(), strict=True)):
            raise AttentionError("The model was enabled again later. Disable that handle first.")
        for route in routes:
            route.remove()
        for processor, backend in zip(processors, backends, strict=True):
            _set_or_remove(vars(processor), "_attention_backend", backend)

    return restore


def _set_or_remove(holder: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNSET:
        holder.pop(name, None)
    else:
        holder[name] = value


def _forward_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a module's forward is kept, outermost first: by itself, by Accelerate's hook, and by Diffusers' hooks."""
    yield vars(module), "forward"
    if "_old_forward" in vars(module):
        yield vars(module), "_old_forward"
    for reference in reversed(getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ())):
        yield vars(reference), "forward" if getattr(reference, "original_forward", None) is None else "original_forward"


def _routed_in(forward: Any) -> "_Route | None":
    """The route that a forward is, or that it says it wraps."""
    while forward is not None:
        if isinstance(forward, partial) and forward.func is _forward:
            route: _Route = forward.args[0]
            return route
        forward = getattr(forward, "__wrapped__", None)
    return None


class _Route:
    """Stands in for one module's own forward, beneath others' hooks, so that those can come and go."""

    def __init__(self, module: nn.Module, own: Callable[..., Any], hooked: bool, had_slot: bool) -> None:
        self.module, self.own, self.had_slot = module, own, had_slot
        #: Whether `own` is a hook that we could not get beneath, which may skip attention.
        self.hooked = hooked
        #: That of each handle in force. The last counts.
        self.components: list[Component] = []

    @classmethod
    def install(cls, module: nn.Module, component: Component) -> "_Route":
        slots = list(_forward_slots(module))
        route = next((found for holder, name in slots if (found := _routed_in(holder.get(name)))), None)
        if route is None:
            unhooked = type(module).forward.__get__(module)
            beneath = [(holder, name) for holder, name in slots if holder.get(name, unhooked) == unhooked]
            holder, name = (beneath or slots)[0]
            own = partial(type(module).forward, module) if beneath else module.forward
            route = cls(module, own, not beneath, name in holder)
            holder[name] = partial(_forward, route)
        route.components.append(component)
        return route

    def remove(self) -> None:
        """If a hook that we do not know has taken hold of it, it stays and does nothing."""
        self.components.pop()
        if self.components:
            return
        own = self.own if self.hooked else type(self.module).forward.__get__(self.module)
        for holder, name in _forward_slots(self.module):
            if isinstance(found := holder.get(name), partial) and found.func is _forward and found.args[0] is self:
                needless = holder is vars(self.module) and name == "forward" and not self.had_slot
                _set_or_remove(holder, name, _UNSET if needless else own)


def _forward(route: _Route, /, *arguments: Any, **options: Any) -> Any:
    if not route.components:
        return route.own(*arguments, **options)
    if getattr(getattr(route.module, "processor", None), "_parallel_config", None) is not None:
        raise AttentionError(f"{_PARALLEL}. Disable the handle first.")
    mode = SdpaMode(route.components[-1])
    # Others' modes, such as perturbed-attention guidance's, must see SDPA before ours takes it.
    others = foreign_modes()
    if others:
        result = run_beneath(others, mode, partial(route.own, *arguments, **options))
    else:
        with mode:
            result = route.own(*arguments, **options)
    may_skip = others or route.hooked
    if not torch.compiler.is_compiling() and not mode.called and not (may_skip and _reaches_sdpa(route.module)):
        raise AttentionError(
            f"{type(getattr(route.module, 'processor', None) or route.module).__name__} did not call torch's "
            "scaled_dot_product_attention, so the enabled backend did not run. Disable the handle before changing a "
            "model's processors or their backend."
        )
    return result
