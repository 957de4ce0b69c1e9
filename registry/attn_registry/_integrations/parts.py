"""What the adapters for model libraries have in common."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import TypeAlias

import torch
from torch import nn

from .component import Component

#: From a component's name within one model, or None, and a role.
ComponentFor: TypeAlias = Callable[[str | None, str], Component]


@dataclass
class Installation:
    """A model that has been looked at and bound, and not yet changed."""

    #: Makes the change, and returns the function that undoes it.
    apply: Callable[[], Callable[[], None]]
    #: Attention that will go on running as before.
    unreached: list[str] = field(default_factory=list)


class UnreachableError(Exception):
    """No attention of this model can be routed, and the message says why."""


def names_used_by(instance: object) -> frozenset[str]:
    """The globals and attributes that the methods of its class mention."""
    return _names_in(instance.__class__)  # type: ignore[arg-type]


@cache
def _names_in(kind: type) -> frozenset[str]:
    methods = (
        inspect.unwrap(each)
        for base in kind.__mro__
        if base is not nn.Module
        for each in vars(base).values()
        if inspect.isfunction(each)
    )
    return frozenset(name for method in methods for name in _names(method.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def place_of(module: nn.Module, model: nn.Module) -> tuple[torch.device, torch.dtype] | None:
    """Where a layer will run, if that can be told yet."""
    weight = next((each for each in module.parameters() if each.is_floating_point() and each.element_size() > 1), None)
    # An offloaded model keeps its weights elsewhere until it runs.
    hooks = (getattr(each, "_hf_hook", None) for each in (*module.modules(), model))
    device = next((found for hook in hooks if (found := getattr(hook, "execution_device", None)) is not None), None)
    if weight is None or (device is None and weight.is_meta):
        return None
    return (weight.device if device is None else torch.empty(0, device=device).device), weight.dtype
