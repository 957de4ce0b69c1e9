"""The packages under plugins/ are really installed: they join, pass their own tests, and go again."""

import json
import os
import shutil
from unittest import mock

import pytest

from sandbox import ROOT, Sandbox, copy_of_checkout

pytestmark = pytest.mark.slow

PACKAGES = {
    "cpu_simd": "attn-registry-cpu-simd",
    "flex_attention": "attn-registry-flex",
    "tutorial": "attn-registry-tutorial",
}

EVERYWHERE = """
import multiprocessing, sys
import attn_registry as ar

def work(member):
    import torch
    layer = ar.Attention(ar.Spec(num_heads=1, head_size=16, dtype="float32"), backend_options={member: {"rows": 2}})
    layer(*torch.randn(3, 1, 5, 1, 16))
    return type(member).__name__, layer.selection.backend, layer.selection.source

if __name__ == "__main__":
    spec = ar.Spec(num_heads=8, head_size=64, dtype="bfloat16", causal=True, window=(255, 0))
    assert ar.select(spec, "tutorial/Flex/auto").backend == ar.AttentionBackendEnum.FLEX_ATTENTION
    assert ar.select(spec, "auto", allowed=["flex", "torch_sdpa"], platform="h100").backend == "flex_attention"
    assert ar.select(spec, "auto", platform="cpu").backend == "cpu_simd"
    assert ar.select(spec.replace(needs=["grad"]), "auto", platform="cpu").backend == "torch_sdpa"
    with ar.use(components="draft=flex-attention"):
        assert ar.select(spec, component="draft").backend == "flex_attention"
    assert "torch" not in sys.modules
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(work, [ar.AttentionBackendEnum.TUTORIAL]))
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    checkout, made = copy_of_checkout(folder / "checkout"), Sandbox(folder / "box")
    # What an earlier `make run` compiled would be used again.
    shutil.rmtree(checkout / "plugins/cpu_simd/build", ignore_errors=True)
    made.install(checkout)
    made.checkout = checkout
    return made


@pytest.fixture
def installed(box):
    if not listed(box) >= PACKAGES.keys():
        with mock.patch.dict(os.environ, CXXFLAGS="-Wall -Wextra -Werror"):
            box.install(*(box.checkout / "plugins" / name for name in PACKAGES))
    return box


def listed(box, *where):
    found = json.loads(box.run("attn-registry", "list", "--json", *where or ("--platform", "cpu")))
    assert found["plugin_errors"] == []
    return {each["name"] for each in found["backends"] if each["status"] == "available"}


def test_their_names_work_wherever_a_built_ins_does(installed):
    (installed.folder / "everywhere.py").write_text(EVERYWHERE)
    printed = installed.run("python", "everywhere.py", ATTN_REGISTRY_BACKEND="tutorial")
    assert printed.split() == ["AttentionBackendEnum", "tutorial", "ATTN_REGISTRY_BACKEND"]
    installed.run("attn-registry", "snapshot", "-o", "box.json")
    assert listed(installed, "--platform", "box.json") >= PACKAGES.keys()
    assert (
        json.loads(installed.run("attn-registry", "explain", "--backend", "flex", "--json"))[0]["pin"]
        == "flex_attention"
    )


@pytest.mark.parametrize("name", PACKAGES)
def test_each_passes_its_own_tests_which_run_the_kit(installed, name):
    assert " passed" in installed.run("python", "-m", "pytest", "-q", installed.checkout / "plugins" / name)


def test_the_tutorials_plugin_passes_the_command(installed):
    (report,) = json.loads(installed.run("attn-registry", "verify", "--backend", "tutorial", "--json"))["backends"]
    assert (report["passed"] > 50, report["failed"]) == (True, 0)


def test_tune_times_the_flex_plugin_beside_torch_sdpa(installed):
    flags = ["--device", "cpu", "--num-heads", "2", "--head-size", "16", "--dtype", "fp32", "--lengths", "128"]
    found = json.loads(installed.run("attn-registry", "tune", *flags, "--backend", "torch_sdpa,flex", "--json"))
    versions = {each["name"]: [*each["software"]] for each in found["measurements"][0]["timings"] if each["seconds"]}
    assert versions == {"torch_sdpa": ["torch", "attn-registry"], "flex_attention": ["torch", "attn-registry-flex"]}


def test_the_support_table_is_current(installed):
    table = installed.run("python", ROOT / "docs/support_table.py")
    assert table == (ROOT / "docs/support.md").read_text(), "Run: make docs"


def test_they_are_gone_once_uninstalled(installed):
    installed.run("python", "-m", "pip", "uninstall", "--yes", *PACKAGES.values())
    assert not listed(installed) & PACKAGES.keys()
    assert "Invalid attention backend 'tutorial'" in installed.run(
        "attn-registry", "explain", "--backend", "tutorial", status=2
    )
