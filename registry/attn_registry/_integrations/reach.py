"""Finds the methods of a module that can call torch's attention functions, by reading the code that they refer to.

Watching a whole model instead would slow each of its torch calls, and miss a checkpoint's second run.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .parts import names_in_code

# As names, and as strings that `getattr` may be given.
_NAMES = {each + end for each in ("scaled_dot_product_attention", "multi_head_attention_forward") for end in ("", "=")}
_NEVER_READ = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "attn_registry"}
# A table of attention functions is short. A longer collection is data.
_MOST_ITEMS = 64


class Reach:
    """Remembers what it has read, so it is for one look at one model."""

    def __init__(self) -> None:
        self._barren: set[FunctionType] = set()
        self._methods: dict[type, dict[str, tuple[frozenset[str], bool]]] = {}

    def methods(self, module: nn.Module) -> list[str]:
        """Those that attend by themselves or through functions, and not only through the module's other methods."""
        kind, found = type(module), []
        if kind not in self._methods:
            self._methods[kind] = self._read_class(kind)
        for name, (names, attends) in self._methods[kind].items():
            # A method that has been set on the instance counts too.
            held = [value for key, value in vars(module).items() if key in names or key == name]
            if attends or self._leads_there([(each, names) for each in held if not _is_route(each)]):
                found.append(name)
        return found

    def _read_class(self, kind: type) -> dict[str, tuple[frozenset[str], bool]]:
        """For each method: the names that it mentions, and whether it attends."""
        bases = [vars(base) for base in kind.__mro__ if not _is_framework(base)]
        found = {}
        for name in dict.fromkeys(name for base in bases for name in base if not name.startswith("__")):
            if not isinstance(inspect.getattr_static(kind, name), FunctionType):
                continue
            versions = [base[name] for base in bases if isinstance(base.get(name), FunctionType)]
            names = frozenset(each for one in versions for each in names_in_code(inspect.unwrap(one).__code__))
            # Another plain method gets a route of its own, which only `super()` goes round.
            called = [base[each] for base in bases for each in names & base.keys()]
            called = [each for each in called if "super" in names or not isinstance(each, FunctionType)]
            found[name] = names, self._leads_there([(each, names) for each in (*versions, *called)])
        return found

    def _leads_there(self, pending: list[tuple[Any, frozenset[str]]]) -> bool:
        """Each value comes with the names that the code which holds it mentions."""
        seen: dict[tuple[int, frozenset[str] | None], Any] = {}
        while pending:
            value, names = pending.pop()
            is_function = type(value) is FunctionType
            if value is scaled_dot_product_attention or (is_function and value.__name__ in _NAMES):
                return True
            if (key := (id(value), None if is_function else names)) in seen or (is_function and value in self._barren):
                continue
            seen[key] = value
            if is_function and _is_read(value.__globals__.get("__name__")):
                names = frozenset(names_in_code(value.__code__))
                if not _NAMES.isdisjoint(names):
                    return True
            pending += ((each, names) for each in _referents(value, names))
        self._barren.update(each for each in seen.values() if type(each) is FunctionType)
        return False


def _referents(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """What code that mentions these names can get from a value. No code of the model's runs."""
    kind = type(value)
    if kind is FunctionType:
        yield from _used_by(value, names)
    elif issubclass(kind, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind in (MethodType, staticmethod, classmethod):
        yield value.__func__
    elif issubclass(kind, dict | list | tuple):
        yield from () if len(value) > _MOST_ITEMS else dict.values(value) if issubclass(kind, dict) else value
    elif issubclass(kind, ModuleType):
        if _is_read(vars(value).get("__name__")):
            yield from (vars(value)[name] for name in names & vars(value).keys())
    elif not issubclass(kind, Tensor | nn.Module):
        yield from _members(value, names)


def _members(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """The attributes of a class or an object that have these names, and those that its methods among them mention."""
    is_class = issubclass(type(value), type)
    spaces = [vars(each) for each in (value if is_class else type(value)).__mro__ if _is_read(each.__module__)]
    if type(value).__dictoffset__ and not is_class:
        spaces.append(inspect.getattr_static(value, "__dict__", None) and object.__getattribute__(value, "__dict__"))
    pending, seen = {*names, "__call__", "__wrapped__"}, set()
    while pending:
        seen.add(name := pending.pop())
        for member in (space[name] for space in spaces if space and name in space):
            yield member
            if type(member) is FunctionType:
                pending |= set(member.__code__.co_names) - seen


def _used_by(function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    yield vars(function).get("__wrapped__")
    if not _is_read(function.__globals__.get("__name__")):
        return
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    # It may import a module, by its full name or from its own package.
    package = function.__globals__.get("__package__")
    yield from (sys.modules[each] for name in names for each in (name, f"{package}.{name}") if each in sys.modules)
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # It has not been filled.


def _is_read(module: object) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] not in _NEVER_READ


def _is_framework(base: type) -> bool:
    """The base classes of a model library have hundreds of methods, and none attends."""
    library, _, rest = base.__module__.partition(".")
    in_library = library in ("transformers", "diffusers") and ("Mixin" in base.__name__ or rest == "modeling_utils")
    return in_library or base is nn.Module


def _is_route(value: object) -> bool:
    return isinstance(value, partial) and str(getattr(value.func, "__module__", "")).startswith("attn_registry.")
