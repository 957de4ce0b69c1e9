"""Installed does not mean usable."""

import socket
import sys

import pytest
import torch

import attn_registry as ar
from attn_registry._machine import probe
from imaginary import Constant, backend, codes, fleet, registry, small, spec

FAILURES = {
    "ImportError: undefined symbol": "raise ImportError('undefined symbol')",
    "OSError: no libcudart": "raise OSError('no libcudart')",
    "RuntimeError: wrong ABI": "raise RuntimeError('wrong ABI')",
    "PermissionError: cache": "raise PermissionError('cache')",
    "SystemExit: 3": "raise SystemExit(3)",
}


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """Installs a kernel package with this source, and gives a backend that needs it."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        return backend(name, packages=[ar.Package(name, checked="1.0", module=name)], build=f"{name}:Constant")

    return install


def statuses(registry, platform=None):
    return {each.name: each for each in ar.list_backends(platform, registry=registry)}


def test_missing_broken_and_unsupported_are_told_apart(vendor):
    made = ar.Registry(installed=False)
    for each in [
        *(vendor(f"bad{index}", source) for index, source in enumerate(FAILURES.values())),
        vendor("crashes", "import os; os.abort()"),
        vendor("noisy", "print('null'); import sys; sys.stdin.read()"),
        backend("absent", packages=[ar.Package("no-such-kernel", checked="1", install=lambda at: f"get {at.kind}")]),
        backend("elsewhere", hardware=[ar.Hardware("cuda", sm=[1])]),
    ]:
        made.register(each)
    found = statuses(made)
    for index, cause in enumerate(FAILURES):
        (reason,) = found[f"bad{index}"].reasons
        assert (found[f"bad{index}"].status, cause in reason.message, "Reinstall" in reason.hint) == (
            "broken",
            True,
            True,
        )
    assert "ended the process" in found["crashes"].reasons[0].message
    assert (found["absent"].status, found["absent"].reasons[0].hint[:9]) == ("missing", "Run: get ")
    assert found["elsewhere"].status == "unsupported"
    assert ar.available_backends(registry=made) == ["noisy"]
    assert "noisy" not in sys.modules


def test_an_import_that_hangs_is_broken(vendor, monkeypatch):
    monkeypatch.setattr(probe, "TIME_LIMIT_SECONDS", 1)
    vendor("hangs", "import time; time.sleep(600)")
    assert probe.broken_modules(["hangs"]) == {"hangs": "the import did not finish within 1 s"}


@pytest.mark.parametrize(("cause", "source"), FAILURES.items())
def test_a_broken_import_is_one_more_rejection_or_the_cause_of_the_error(vendor, cause, source):
    made = registry(vendor("broken_kernel", source))
    assert ar.select(small(), registry=made).backend == "broken_kernel", "select reads metadata alone"

    choice = ar.Attention(small(), device="cpu", registry=made).selection
    assert (choice.backend, codes(choice, "broken_kernel")) == ("torch_sdpa", ["constructor"])
    assert ar.get_attn_backend(64, torch.float32, registry=made).name == "torch_sdpa"
    with pytest.raises(ar.NoBackendError, match=cause) as caught:
        ar.Attention(small(), "broken_kernel", "cpu", registry=made)
    assert type(caught.value.__cause__).__name__ == cause.partition(":")[0]


def test_a_missing_compiler_or_download_is_found_at_selection_without_a_connection(monkeypatch):
    def requires(platform):
        if not platform.facts["compiler"]:
            yield ar.Rejection("missing_compiler", "needs a compiler, found none")
        if platform.facts["network"] == "off":
            yield ar.Rejection("missing_kernels", "needs a download")

    facts = [ar.Fact("compiler", lambda: None, assumed="13.0"), ar.Fact("network", lambda: "on", assumed="on")]
    made = registry(backend("jit", facts=facts, requires=requires, build=Constant))
    monkeypatch.delattr(socket, "socket")
    assert codes(ar.select(spec(), registry=made), "jit") == ["missing_compiler"]
    assert ar.select(spec(), platform="rtx5090", registry=made).backend == "jit"
    assert statuses(made, ar.load_platform("b200").replace(facts={"network": "off"}))["jit"].status == "missing"


def test_available_backends_come_best_first():
    assert ar.available_backends("h100", registry=fleet()) == [
        *("fa", "flashinfer", "triton", "torch_cudnn_sdpa", "torch_sdpa")
    ]
    variants = statuses(fleet(), "a100")["fa"].variants
    assert [(each.name, each.status) for each in variants] == [("fa2", "available"), ("fa3", "unsupported")]
