"""Where the backend is chosen, on CPUs that are described rather than present."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from attn_cpu_simd import library

import attn_registry as ar

AVX2, AVX512 = "portable avx2", "portable avx2 avx512"


def machine(features):
    here = ar.detect_platforms()[-1]
    return dataclasses.replace(here, source="snapshot", facts={"cpu_features": features}, packages={"torch": "2.13.0"})


@pytest.mark.parametrize(
    ("features", "fields", "pin"),
    [
        (AVX2, {}, "cpu_avx2"),
        (AVX2, {"needs": ["grad"]}, "torch_sdpa"),
        (AVX2, {"dtype": "float64"}, "torch_sdpa"),
        (AVX2, {"head_size": 4}, "torch_sdpa"),
        (AVX2, {"head_size": 640}, "torch_sdpa"),
        (AVX2, {"head_size": 512, "dtype": "float32"}, "torch_sdpa"),
        (AVX2, {"head_size": 512, "dtype": "float32", "causal": True}, "cpu_avx2"),
        (AVX2, {"head_size": 512, "dtype": "float32", "needs": ["selected_keys"]}, "cpu_avx2"),
        (AVX512, {}, "cpu_avx512"),
        (AVX512, {"head_size": 8}, "cpu_avx2"),
        (f"{AVX512} bfloat16", {}, "torch_sdpa"),
        (f"{AVX512} bfloat16", {"dtype": "float16"}, "cpu_avx512"),
        (f"{AVX512} bfloat16", {"softcap": 30}, "cpu_avx512"),
        (f"{AVX512} bfloat16", {"form": "decode"}, "cpu_avx512"),
        ("portable", {}, "torch_sdpa"),
        ("portable", {"form": "decode"}, "cpu_portable"),
        (None, {}, "torch_sdpa"),
    ],
)
def test_the_automatic_choice(features, fields, pin):
    spec = ar.Spec(**{"num_heads": 8, "head_size": 64, "dtype": "bfloat16"} | fields)
    assert ar.select(spec, platform=machine(features)).pin == pin


@pytest.mark.parametrize(
    ("features", "statuses"), [(AVX2, ["unsupported", "available", "available"]), (None, ["broken"] * 3)]
)
def test_the_listing_shows_each_instruction_set(features, statuses):
    (listed,) = (each for each in ar.list_backends(machine(features)) if each.name == "cpu_simd")
    assert [variant.status for variant in listed.variants] == statuses


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_features_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = {
        "portable": True,
        "avx2": flags >= {"avx2", "fma", "f16c"},
        "avx512": "avx512f" in flags,
        "bfloat16": flags & {"avx512_bf16", "amx_bf16"},
        "float16": flags & {"avx512_fp16", "amx_fp16"},
    }
    assert library.cpu_features() == [name for name, present in expected.items() if present]


def test_selecting_imports_no_torch():
    program = """
import sys, attn_registry as ar
spec = ar.Spec(num_heads=1, head_size=64, dtype="float32")
ar.detect_platforms()
print(ar.select(spec, allowed="cpu_simd/torch_sdpa", platform="cpu").backend, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["cpu_simd", "False"]
