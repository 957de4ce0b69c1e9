import os
import sys

if "PYTEST_XDIST_WORKER" in os.environ:
    # Before torch loads. Its threads spin while they wait, which is ruinous beside other workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import settings

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ATTN_REGISTRY_")]:
        monkeypatch.delenv(name)
    # Whatever the developer has tuned must not change a test's choice.
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", "off")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def gpu():
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    pytest.skip("no GPU here")
