"""Describes the public surface of the attn_registry that is imported. As a program, it prints that as JSON.

To record a release, run it there and keep the output in this folder as surface_COMMIT.json.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

import torch

import attn_registry as ar
from attn_registry._cli.main import COMMANDS, main
from attn_registry._registry import hooks

MODULES = ["", ".toolkit", ".testing", ".reference", ".parallel", ".rules"]
# Only the library constructs these.
NO_CONSTRUCTOR = {"Plan", "GraphPlan"}
OUTPUTS = {
    "list": ["--platform", "h100"],
    "explain": ["--platform", "h100", "--form", "decode"],
    "check": ["--platform", "h100", "--", "--attention-backend", "trtllm_mha", "--page-size", "7"],
    "snapshot": [],
}


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe(name, value):
    """By dotted name, each function's parameters, and None for anything else."""
    if inspect.isfunction(value):
        return {name: parameters(value)}
    if not isinstance(value, type) or not value.__module__.startswith("attn_registry") or name.endswith("Enum"):
        return {name: None}
    own = [base for base in reversed(value.__mro__) if base.__module__.startswith("attn_registry")]
    built = any("__init__" in vars(base) for base in own) and value.__name__ not in NO_CONSTRUCTOR
    found = {name: parameters(value) if built else None}
    members = {each.name: None for each in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
    members |= {key: each for base in own for key, each in vars(base).items()}
    for key, member in members.items():
        found |= (
            {} if key.startswith("_") else {f"{name}.{key}": parameters(member) if inspect.isfunction(member) else None}
        )
    return found


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(words)
    return out.getvalue()


def key_paths(value, path=""):
    if isinstance(value, list):
        return {each for item in value for each in key_paths(item, path)}
    # These are keyed by what is installed.
    if not isinstance(value, dict) or path.endswith(("packages", "facts", "broken")):
        return {path}
    return {path, *(each for key, item in value.items() for each in key_paths(item, f"{path}.{key}"))}


def surface():
    names = {}
    for module in (importlib.import_module(f"attn_registry{each}") for each in MODULES):
        for name in module.__all__:
            names |= describe(f"{module.__name__}.{name}", getattr(module, name))
    return {
        "names": names,
        "flags": {
            name: sorted({*re.findall(r"(?<![\w-])--?[a-z][a-z-]*", printed(name, "-h").split("\n\n")[0])})
            for name in COMMANDS
        },
        "json": {name: sorted(key_paths(json.loads(printed(name, "--json", *each)))) for name, each in OUTPUTS.items()},
        "words": {
            "hooks": sorted(name for name, each in vars(hooks).items() if inspect.isfunction(each)),
            "backends": sorted(part.name for each in ar.Registry().backends for part in (each, *each.variants)),
        },
        # Exported programs call it by position.
        "op": str(torch.ops.attn_registry.attend.default._schema),
    }


if __name__ == "__main__":
    sections = surface()
    lines = [f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in sections.pop("names").items()]
    print('{"names": {', ",\n".join(lines), "},", json.dumps(sections, indent=1)[2:], sep="\n")
