"""The conformance kit on the real kernels, graph capture included. Each skips, with its reason, where it cannot run."""

import pytest

import attn_registry as ar
from attn_registry.testing import assert_conforms

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


PROVIDERS = ["fa2_torch", "fa2_vllm", "fa3_vllm", "fa3_sglang", "fa4_vllm"]


@pytest.mark.parametrize(
    "name", ["fa2", "fa3", "fa4", *PROVIDERS, "flashinfer", "trtllm_gen", "xqa", "fmha_v2", "torch_cudnn_sdpa"]
)
def test_it_conforms(name):
    (status,) = (part for each in ar.list_backends() for part in (each, *each.variants) if part.name == name)
    if status.status in ("missing", "unsupported"):
        pytest.skip(f"{name} {status.reasons[0].message}")
    # A first call may compile for many minutes.
    assert_conforms(name, timeout=3600)
