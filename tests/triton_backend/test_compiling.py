"""Every tile of the table, compiled for the cards that use it."""

import os
import sys

import pytest

import attn_registry as ar
from sandbox import ROOT, run

pytest.importorskip("triton", reason="Triton has no build for this system")

from cross_compile import CARDS, SIZES, compile_call, compile_every_option, compile_row, usual_spec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

INSTRUCTIONS = {"t4": "", "h100": "wgmma", "b200": "tcgen05.mma", "mi300x": "v_mfma"}


def assert_fits(card, kernels, spill_free):
    assert kernels
    for each in kernels:
        assert each.shared <= ar.load_platform(card).shared_memory_bytes, each
        assert not each.serialised, each
        assert not (spill_free and each.spilled), each


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("card", CARDS)
def test_16_bit_tiles_fit_and_use_tensor_cores(card, size):
    forward, *others = kernels = compile_row(card, size)
    assert_fits(card, kernels, spill_free=size <= 128)
    assert forward.tensor_cores == INSTRUCTIONS.get(card, "mma.sync")
    assert card == "t4" or all(each.tensor_cores for each in others)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("card", CARDS)
def test_float32_tiles_fit(card, size):
    kernels = compile_row(card, size, wide=True)
    assert_fits(card, kernels, spill_free=size <= 128)
    # TF32 would round the inputs to 10 bits. AMD's matrix cores take float32 as it is.
    assert card == "mi300x" or not any(each.tensor_cores for each in kernels)


@pytest.mark.parametrize("card", ["t4", "l40s", "h100", "b200", "mi300x"])
def test_every_option_compiles(card):
    assert_fits(card, compile_every_option(card), spill_free=False)


@pytest.mark.parametrize("card", ["a100", "h100", "mi300x"])
def test_every_option_compiles_with_the_oldest_triton(card):
    if not (folder := ROOT / ".upstream/oldest_triton").exists():
        pytest.skip("it has not been fetched: run make upstream")
    program = f"from cross_compile import *; print(triton.__version__, len(compile_every_option({card!r})))"
    path = os.pathsep.join(map(str, (folder, ROOT / "tests/triton_backend")))
    assert run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": path}).split() == ["3.6.0", "6"]


@pytest.mark.parametrize(
    ("form", "needs"), [("dense", ["mask", "grad"]), ("varlen", ["grad"]), ("prefill", []), ("decode", [])]
)
def test_a_changing_length_never_compiles_again(form, needs):
    # With one head of 24, the strides too change their divisibility with the length.
    spec = usual_spec("a100", form, 24, num_heads=1, num_kv_heads=1, needs=needs)
    lengths = [(1, 1, 1), (16, 16, 16), (17, 33, 3), (128, 4096, 2), (1, 70_001, 1)]
    assert len({tuple(each.key for each in compile_call("a100", spec, *sizes)) for sizes in lengths}) == 1
