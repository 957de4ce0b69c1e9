"""The need with which the engine adapters rule out kernels that take only some cache orders."""

import attn_registry as ar
from attn_registry._data.measurements import work_of

SPEC = ar.Spec(num_heads=32, num_kv_heads=8, head_size=128, dtype="bfloat16", form="decode", page_size=64)
ENGINES = SPEC.replace(needs="any_cache_order")


def test_it_passes_over_only_kernels_that_declare_orders():
    assert ar.select(SPEC, "trtllm_mha/auto", platform="h100").backend == "trtllm_mha"
    choice = ar.select(ENGINES, "trtllm_mha/auto", platform="h100")
    assert "any_cache_order" in [each.code for each in choice.rejected["trtllm_mha"]]
    assert ar.select(ENGINES, "trtllm_mha", platform="b200").backend == "trtllm_mha"


def test_measurements_made_without_it_apply():
    assert work_of(ENGINES) == work_of(SPEC)
