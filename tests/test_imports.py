"""What importing costs, and which way imports run."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import attn_registry as ar

ROOT = Path(__file__).parents[1]

# Each part may import only those before it.
LAYERS = [
    "_data",
    "_machine",
    "_registry",
    "_select",
    "rules",
    "_models",
    "_deploy",
    "_isolation",
    "toolkit",
    "reference",
    "_batch",
    "_checking",
    "_run",
    "_integrations",
    "parallel",
    "testing",
    "_tuning",
    "_report",
    "_cli",
]

PROGRAM = """
import sys

def refuse(event, arguments):
    assert not event.startswith("socket."), event
    assert not (event == "ctypes.dlopen" and "libcuda" in str(arguments[0])), arguments

sys.addaudithook(refuse)
import attn_registry as ar
from attn_registry._cli.main import main

spec = ar.Spec(num_heads=8, head_size=64, dtype="bf16", form="decode")
assert "torch_sdpa" in ar.available_backends({platform!r})
assert ar.select(spec, platform={platform!r}).backend in list(ar.AttentionBackendEnum)
assert ar.cache_layout(spec, platform={platform!r}).bytes_per_page
assert main(["list", "--platform", "b200"]) == main(["explain", "--platform", "all"]) == 0
assert main(["check", "--platform", "h100,b200", "--", "--page-size", "64"]) == 0
heavy = {{"torch", "numpy", "triton", "transformers", "flash_attn", "flashinfer"}} & sys.modules.keys()
assert not heavy, heavy
"""


@pytest.mark.parametrize("platform", ["h100", None])
def test_importing_listing_and_selecting_import_no_torch(platform):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(platform=platform)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_exported_name_exists():
    assert [name for name in ar.__all__ if not hasattr(ar, name)] == []
    assert not hasattr(ar, "no_such_name")


def imports(path, root):
    """The modules that a file imports when it runs, as lists of names."""
    tree = ast.parse(path.read_text())
    for_typing = [node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)]
    skipped = {id(node) for block in for_typing for node in block.body}
    package = list(path.relative_to(root).parts[:-1])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and id(node) not in skipped:
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from [base + node.module.split(".")] if node.module else ([*base, each.name] for each in node.names)


def test_imports_in_the_host_run_one_way():
    root = ROOT / "registry"
    for path in root.glob("attn_registry/*/**/*.py"):
        own = LAYERS.index(path.relative_to(root).parts[1])
        for top, *rest in imports(path, root):
            assert top != "attn_backends", path
            assert top != "attn_registry" or rest in ([], ["__version__"]) or LAYERS.index(rest[0]) <= own, (path, rest)


def test_backends_use_only_the_public_api_and_not_each_other():
    root = ROOT / "backends"
    for path in root.glob("attn_backends/*/**/*.py"):
        for top, *rest in imports(path, root):
            assert top != "attn_registry" or rest in ([], ["rules"], ["toolkit"]), (path, rest)
            # A module with a leading underscore is no backend, and may be shared.
            assert top != "attn_backends" or rest[0][0] == "_" or rest[0] == path.relative_to(root).parts[1], (
                path,
                rest,
            )
