"""Installs the registry in one Diffusers model.

Older models call torch's SDPA themselves, and newer ones reach it through Diffusers' dispatcher, whose backends
cannot be added to. So each attention module runs under a mode that takes over that one function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed
from .component import Component
from .parts import ComponentFor, Installation, UnreachableError, names_used_by, place_of
from .routes import UNSET, Route, install_routes, run_under_mode, set_or_remove, why_replaced

_WAYS_TO_SDPA = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_PARALLEL = "Diffusers' context parallelism is on, and that is each of its own backends' job"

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


def is_own_layer(module: nn.Module) -> bool:
    """Whether the library decides how it attends."""
    return getattr(module, "processor", None) is not None


def _reaches_sdpa(module: nn.Module) -> bool:
    processor = getattr(module, "processor", None)
    return not _WAYS_TO_SDPA.isdisjoint(names_used_by(module if processor is None else processor))


def _does_not_call(module: nn.Module) -> str:
    name = type(getattr(module, "processor", None) or module).__name__
    return f"{name} does not call torch's scaled_dot_product_attention"


def _why_lapsed(module: nn.Module) -> str | None:
    if not _reaches_sdpa(module):
        return _does_not_call(module)
    return why_replaced(module, "forward")


def _switch(components: dict[nn.Module, Component], processors: list[Any]) -> Callable[[], None]:
    # Whichever backend the process has chosen, these processors go to SDPA.
    backends = [vars(each).get("_attention_backend", UNSET) for each in processors]
    for processor in processors:
        processor._attention_backend = "native"
    remove_routes = install_routes({(module, "forward"): (each, _forward) for module, each in components.items()})

    def restore() -> None:
        remove_routes()
        for processor, backend in zip(processors, backends, strict=True):
            set_or_remove(vars(processor), "_attention_backend", backend)

    return restore


def _forward(route: Route, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if getattr(getattr(route.module, "processor", None), "_parallel_config", None) is not None:
        raise AttentionError(f"{_PARALLEL}. Disable the handle first.")
    result, attended, others = run_under_mode(route, arguments, options)
    may_skip = others or route.hooked
    if not torch.compiler.is_compiling() and not attended and not (may_skip and _reaches_sdpa(route.module)):
        raise AttentionError(
            f"{type(getattr(route.module, 'processor', None) or route.module).__name__} did not call torch's "
            "scaled_dot_product_attention, so the enabled backend did not run. Disable the handle before changing a "
            "model's processors or their backend."
        )
    return result
