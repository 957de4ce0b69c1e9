"""Every tile of the table, compiled for the cards that use it. `make test-triton` runs them all."""

import os
import sys

import pytest

import attn_registry as ar
from sandbox import ROOT, run, sampled

pytest.importorskip("triton", reason="Triton has no build for this system")

from cross_compile import CARDS, SIZES, compile_every_option, compile_latent, compile_row

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

INSTRUCTIONS = {"t4": "", "h100": "wgmma", "b200": "tcgen05.mma", "mi300x": "v_mfma"}


def assert_fits(card, kernels, spill_free):
    assert kernels
    for each in kernels:
        assert each.shared <= ar.load_platform(card).shared_memory_bytes, each
        assert not each.serialised, each
        assert not (spill_free and each.spilled), each


@pytest.mark.parametrize("size", sampled(SIZES, lambda size: size == 128))
@pytest.mark.parametrize("card", sampled(CARDS, lambda card: card in ("a100", "h100", "mi300x")))
def test_16_bit_tiles_fit_and_use_tensor_cores(card, size):
    forward, *others = kernels = compile_row(card, size)
    assert_fits(card, kernels, spill_free=size <= 128)
    assert forward.tensor_cores == INSTRUCTIONS.get(card, "mma.sync")
    assert card == "t4" or all(each.tensor_cores for each in others)
    assert forward.copy_engine == (card in ("h100", "b200", "rtx5090"))
    if card not in ("t4", "mi300x"):
        decode, prefill = others[-2:]
        assert decode.buffers >= 2
        # At head size 256, a second block would not fit on the smaller cards.
        assert prefill.buffers >= 2 or size == 256


@pytest.mark.sweep
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("card", CARDS)
def test_float32_tiles_fit(card, size):
    kernels = compile_row(card, size, wide=True)
    assert_fits(card, kernels, spill_free=size <= 128)
    # TF32 would round the inputs to 10 bits. AMD's matrix cores take float32 as it is.
    assert card == "mi300x" or not any(each.tensor_cores for each in kernels)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("card", sampled(CARDS, lambda card: card in ("h100", "mi300x")))
def test_latent_tiles_fit(card, heads):
    (kernel,) = kernels = compile_latent(card, heads)
    assert_fits(card, kernels, spill_free=heads == 16 and card != "t4")
    assert kernel.tensor_cores or card == "t4"


@pytest.mark.sweep
@pytest.mark.parametrize("card", ["t4", "mi300x"])
def test_latent_float32_fits_the_smallest_shared_memory(card):
    assert_fits(card, compile_latent(card, 16, wide=True), spill_free=False)


@pytest.mark.sweep
@pytest.mark.parametrize("card", ["l40s", "h100", "mi300x"])
def test_latent_tiles_fit_with_selected_keys_from_an_fp8_cache(card):
    assert_fits(card, compile_latent(card, 128, kv_dtype="fp8_e4m3", needs="selected_keys"), spill_free=False)


@pytest.mark.parametrize("card", sampled(["t4", "l40s", "h100", "b200", "mi300x"], lambda card: card == "h100"))
def test_every_option_compiles(card):
    assert_fits(card, compile_every_option(card), spill_free=False)


@pytest.mark.parametrize("card", sampled(["a100", "h100", "mi300x"], lambda card: card == "h100"))
def test_every_option_compiles_with_the_oldest_triton(card):
    if not (folder := ROOT / ".upstream/oldest_triton").exists():
        pytest.skip("it has not been fetched: run make upstream")
    program = f"from cross_compile import *; print(triton.__version__, len(compile_every_option({card!r})))"
    program += f"; print(compile_latent({card!r}, 128)[0].shared)"
    path = os.pathsep.join(map(str, (folder, ROOT / "tests/triton_backend")))
    version, kernels, shared = run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": path}).split()
    assert (version, kernels) == ("3.6.0", "6")
    assert int(shared) <= ar.load_platform(card).shared_memory_bytes
