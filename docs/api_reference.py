"""Prints docs/api.md from the public docstrings. `make docs` runs it."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

MODULES = [f"attn_registry{name}" for name in ("", ".toolkit", ".testing", ".reference", ".parallel", ".rules")]
#: Classes that are returned, and never imported by name.
RETURNED = {
    "Handle": "attn_registry._integrations.handle",
    "Usage": "attn_registry._integrations.recording",
    "ChosenBackend": "attn_registry._run.short_form",
    "Problem": "attn_registry._deploy.report",
    "Change": "attn_registry._deploy.report",
    "PluginFailure": "attn_registry._registry.plugins",
}
#: Only the library constructs these.
NO_CONSTRUCTOR = {"Plan", "GraphPlan", "Selection", *RETURNED}
#: What has no docstring of its own.
VALUES = {
    "ALLOWED_BACKENDS_PER_PHASE": "The kinds of CUDA graph that a server takes, for prefill and for decode.",
    "AttentionBackendEnum": "A `StrEnum` of the default registry's names. It is one class until a registration.",
    "CONTRACT_VERSION": "The newest [plugin contract](contract.md) that this release has.",
    "hookimpl": "pluggy's marker for a plugin's hooks.",
    "Result": "The type `(out, lse or None)`, which `Kernel.run` returns.",
    "Shortcut": "The type of a function from q, k and v to the output.",
    "Sighted": "Another name for `EmptyRowFilter`.",
}

INTRODUCTION = """\
# API reference

Generated from the docstrings by `make docs`; `help()` shows the same. In shapes, B is the batch, L a length, T the
tokens of all sequences, H the heads and D the head size."""


def public_objects() -> Iterator[tuple[str, str, Any]]:
    """Each one's heading, name and value."""
    for module in map(importlib.import_module, MODULES):
        yield from ((module.__name__, name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower))
    for name, module_name in RETURNED.items():
        yield "Returned types", name, getattr(importlib.import_module(module_name), name)


def members(kind: type) -> dict[str, Any]:
    """The public methods and properties that this package defines on a class."""
    found = {name: each for base in reversed(_own_bases(kind)) for name, each in vars(base).items()}
    return {
        name: each
        for name, each in found.items()
        if not (name.startswith("_") or name == "extra_repr")
        and (inspect.isfunction(each) or isinstance(each, property | cached_property))
    }


def parameters(value: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(value, type) and not (dataclasses.is_dataclass(value) or "__init__" in vars(value)):
        return list(inspect.signature(value).parameters.values()) if issubclass(value, tuple) else []
    return [each for name, each in inspect.signature(value).parameters.items() if name != "self"]


def docstring(value: Any) -> str:
    """A dataclass also has the attributes of the one that it extends, unless that has an entry of its own."""
    text = inspect.cleandoc(value.__doc__ or "")
    for base in _own_bases(value)[1:] if isinstance(value, type) and dataclasses.is_dataclass(value) else ():
        if all(base is not each for _, _, each in public_objects()):
            text += inspect.cleandoc(base.__doc__ or "").partition("Attributes:")[2]
    return text


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("attn_registry")]


def _signature(name: str, value: Callable[..., Any]) -> str:
    plain = [each.replace(annotation=each.empty) for each in parameters(value)]
    return f"{name}{inspect.Signature(plain)}".replace("<factory>", "...")


def _markdown(text: str) -> str:
    """Sections become lists."""
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^(Args|Attributes|Returns|Raises):\n", r"**\1**\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if name in VALUES:
        yield VALUES[name]
        return
    if name not in NO_CONSTRUCTOR and (parameters(value) or not isinstance(value, type)):
        yield f"`{_signature(name, value)}`"
    yield _markdown(docstring(value))
    for own, member in members(value).items() if isinstance(value, type) else ():
        yield f"#### `{_signature(f'{name}.{own}', member) if callable(member) else f'{name}.{own}'}`"
        yield _markdown(docstring(member))


def page() -> str:
    parts, heading = [INTRODUCTION], None
    for module, name, value in public_objects():
        parts += [f"## {module}"] * (module != heading)
        parts += _entry(name, value)
        heading = module
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
