"""What the adapters for model libraries have in common."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import TypeAlias

import torch
from torch import nn

from .component import Component

#: From a component's name within one model, or None, and a role.
ComponentFor: TypeAlias = Callable[[str | None, str], Component]


_FUSED = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward", "dispatch_attention_fn"})
_QUERIES = frozenset({"q_proj", "to_q", "qkv", "qkv_proj", "in_proj_weight"})


@dataclass
class Installation:
    """A model that has been looked at and bound, and not yet changed."""

    #: Makes the change, and returns the function that undoes it.
    apply: Callable[[], Callable[[], None]]
    #: Attention that will go on running as before.
    unreached: list[str] = field(default_factory=list)
    #: The modules that will be routed, or that `unreached` speaks of.
    accounted_for: set[nn.Module] = field(default_factory=set)
    #: After the change: each routed layer's component, and why the layer no longer reaches us, or None if it does.
    status: Callable[[], list[tuple[Component, str | None]]] = list
    #: The component that each module lies in, where the model has several.
    parts: Mapping[nn.Module, str | None] = field(default_factory=dict)


class UnreachableError(Exception):
    """No attention of this model can be routed, and the message says why."""

    def __init__(self, cause: str, remedy: str = "Keep its own attention.") -> None:
        super().__init__(cause)
        self.remedy = remedy


def attends_by_itself(module: nn.Module) -> bool:
    """Whether its code computes attention, by torch's functions or with a softmax of its own."""
    if isinstance(module, torch.jit.ScriptModule):
        graph = str(module.graph) if module._c._has_method("forward") else ""
        return any(each in graph for each in _FUSED)
    names = names_used_by(module)
    if isinstance(module, nn.MultiheadAttention) or not _FUSED.isdisjoint(names):
        return True
    named_so = re.search("Att(entio)?n", type(module).__name__) is not None
    return has_own_softmax(module) and (named_so or not _QUERIES.isdisjoint(names))


def has_own_softmax(module: nn.Module) -> bool:
    return not {"softmax", "Softmax"}.isdisjoint(names_used_by(module))


def own_attention(root: nn.Module, accounted_for: Container[nn.Module]) -> list[str]:
    """One entry for each class of attention layer under `root` that nothing routes."""
    paths: dict[str, list[str]] = {}
    for path, module in root.named_modules():
        if module not in accounted_for and attends_by_itself(module):
            paths.setdefault(type(module).__name__, []).append(path or "the top")
    return [
        f"{name} at {first}{f' and {len(more)} more' * bool(more)}: it computes attention itself"
        for name, (first, *more) in paths.items()
    ]


def names_used_by(instance: object) -> frozenset[str]:
    """The globals and attributes that the methods of its class mention, and the keywords that they pass, as "name="."""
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
    return frozenset(name for method in methods for name in names_in_code(method.__code__))


def names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in_code(inner)
        elif isinstance(inner, tuple):
            yield from (f"{each}=" for each in inner if isinstance(each, str))
        elif isinstance(inner, str) and inner.isidentifier():
            yield f"{inner}="


def place_of(module: nn.Module, model: nn.Module) -> tuple[torch.device, torch.dtype] | None:
    """Where a layer will run, if that can be told yet."""
    weight = next((each for each in module.parameters() if each.is_floating_point() and each.element_size() > 1), None)
    # An offloaded model keeps its weights elsewhere until it runs.
    hooks = (getattr(each, "_hf_hook", None) for each in (*module.modules(), model))
    device = next((found for hook in hooks if (found := getattr(hook, "execution_device", None)) is not None), None)
    if weight is None or (device is None and weight.is_meta):
        return None
    return (weight.device if device is None else torch.empty(0, device=device).device), weight.dtype
