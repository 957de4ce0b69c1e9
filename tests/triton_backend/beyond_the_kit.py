"""What the conformance kit does not reach. test_kernels.py runs this file, with the interpreter on or off."""

import itertools
import os

import pytest
import torch
from triton.runtime.errors import OutOfResources

import attn_registry as ar
from attn_backends.triton import launch, tiles
from attn_registry import reference
from attn_registry.testing import check_call
from problems import Draw, assert_matches, check

DEVICE = os.environ["KERNEL_DEVICE"]
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="is about the interpreter")


def layer(**fields):
    spec = ar.Spec(**{"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "dtype": "float32"} | fields)
    # A registry of its own, so that no kernel remembers the tiles of another test.
    return ar.Attention(spec, "triton", DEVICE, registry=ar.Registry())


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
@pytest.mark.parametrize("seed", range(20))
def test_random_problems(form, seed):
    draw = Draw(seed, DEVICE, lengths=(0, 1, 2, 7, 17, 70, 150), sizes=(1, 8, 12, 16, 40))
    draw.dtype = draw.pick(torch.float32, torch.float16, torch.float16 if DEVICE == "cpu" else torch.bfloat16)
    check(draw, form, grad=form in ("dense", "varlen"), backend="triton", bias_grad=False)


@pytest.mark.parametrize(("rows", "keys"), [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize("window", [(70, 0), (50, 45), (None, 3), (0, 0)])
def test_inner_blocks_between_two_edges(monkeypatch, rows, keys, window):
    monkeypatch.setattr(launch, "tile_for", lambda *_: tiles.Tile(rows, keys, 4, 1))
    attn = layer(form="varlen", num_heads=3, num_kv_heads=1, window=window, needs=["grad", "lse"])
    check_call(attn, [45, 0, 70], [140, 3, 50])


@pytest.mark.parametrize(("rows", "keys"), [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize(("chunk", "causal"), [(64, True), (50, False)])
def test_inner_blocks_of_chunks(monkeypatch, rows, keys, chunk, causal):
    monkeypatch.setattr(launch, "tile_for", lambda *_: tiles.Tile(rows, keys, 4, 1))
    attn = layer(form="varlen", num_heads=3, num_kv_heads=1, chunk=chunk, causal=causal, needs=["grad", "lse"])
    check_call(attn, [75, 0, 70], [140, 3, 50])


def test_hidden_blocks_are_skipped():
    """NaN in keys that a whole tile cannot see would spoil it, if they were loaded and masked."""
    q, k, v = (torch.randn(1, length, 1, 16, device=DEVICE) for length in (8, 600, 600))
    expected = reference.attention(q, k, v, causal=True, window=(40, 0))
    k[:, : 600 - 8 - 40] = v[:, : 600 - 8 - 40] = torch.nan
    assert_matches(ar.attention(q, k, v, causal=True, window=(40, 0), backend="triton"), expected, torch.float32)


@pytest.mark.parametrize("window", [None, (1000, 0)])
def test_decode_over_many_splits_with_a_group_of_two_tiles(window):
    attn = layer(form="decode", num_heads=35, num_kv_heads=1, page_size=7, window=window, needs=["sinks", "lse"])
    attn._bound().chosen.kernel._processors = 64
    check_call(attn, [1, 1, 1], [2500, 0, 130])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("native", [False, True])
def test_every_finite_fp8_value_is_read_exactly(dtype, native):
    v = torch.arange(256, dtype=torch.uint8).view(dtype)
    v = v.float().nan_to_num(0, 0, 0).to(DEVICE, dtype).view(1, 1, 1, 256)
    attn = layer(form="decode", num_heads=1, num_kv_heads=1, head_size=256, kv_dtype=dtype)
    launcher = attn._bound().chosen.kernel._launcher
    if native and DEVICE == "cpu":
        launcher._static = launcher._static._replace(e4m3_bytes=False)
    out = attn(torch.zeros(1, 1, 256, device=DEVICE), v, v, attn.plan(page_table=[[0]], kv_lens=[1]))
    assert torch.equal(out, v[0].float())


@pytest.mark.parametrize("form", ["prefill", "decode"])
@pytest.mark.parametrize("stride", [2**30 + 8, 2**31 + 1], ids=["aligned", "odd"])
def test_offsets_past_two_to_the_31(form, stride):
    # Memory that is never touched is never committed, so on a CPU this costs a few pages.
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    pages = 1 + (len(memory) - 1024) // stride
    k, v = (memory.as_strided((pages, 4, 2, 16), (stride, 32, 16, 1), at).normal_() for at in (0, 512))
    q = torch.randn(1, 4, 16, dtype=torch.float16, device=DEVICE)
    step = ([[pages - 1, 0]], [7], [0, 1] if form == "prefill" else None)
    expected = reference.paged_attention(q, k, v, *step)
    assert_matches(ar.paged_attention(q, k, v, *step, backend="triton"), expected, torch.float16)


def test_a_dense_batch_past_two_to_the_31():
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    q, k, v = (memory.as_strided((2, 5, 2, 16), (2**31, 32, 16, 1), at).normal_() for at in (0, 512, 1024))
    assert_matches(ar.attention(q, k, v, backend="triton"), reference.attention(q, k, v), torch.float16)


def test_a_mask_of_the_lowest_float_gives_finite_results():
    q, k, v = (torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True) for _ in range(3))
    mask = torch.zeros(5, 5, device=DEVICE)
    mask[0], mask[1, 2:] = torch.finfo().min, torch.finfo().min
    out = ar.attention(q, k, v, mask=mask, backend="triton")
    assert_matches(out, reference.attention(q, k, v, mask=mask), torch.float32)
    assert all(each.isfinite().all() for each in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e5])
def test_a_soft_cap_is_exact_whatever_its_size(softcap):
    check_call(layer(softcap=softcap, scale=1.0, needs="lse"), [9], [40])


def test_a_graph_plans_padding_gets_no_gradient():
    attn = layer(form="varlen", causal=True, needs=["grad", "sinks", "cuda_graph"])
    q, k, v = (torch.randn(12, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2))
    sinks = torch.randn(4, device=DEVICE, requires_grad=True)
    plan = attn.graph_plan(3, 12, 12)
    plan.update(cu_seqlens_q=[0, 5], cu_seqlens_k=[0, 7])
    found = torch.autograd.grad(attn(q, k, v, plan, sinks=sinks).sum(), (q, k, v, sinks))
    expected, _ = reference.varlen_attention(q[:5], k[:7], v[:7], [0, 5], [0, 7], causal=True, sinks=sinks)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), (q, k, v, sinks)))


def test_it_compiles_as_one_graph_forward_and_backward():
    attn = layer(causal=True, softcap=2.0, needs="grad")
    compiled = torch.compile(attn, fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (5, 9):
        inputs = [torch.randn(2, length, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
        results = [(out, *torch.autograd.grad(out.sum(), inputs)) for out in (attn(*inputs), compiled(*inputs))]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_tile_that_the_card_cannot_hold_gives_way(monkeypatch):
    real, tried = launch.Launcher.launch, []

    def on_a_small_card(self, kernel, grid, *arguments, **options):
        tried.append(arguments[-1].rows * arguments[-1].keys * options["num_stages"])
        if tried[-1] > 512:
            raise OutOfResources(tried[-1], 512, "shared memory")
        real(self, kernel, grid, *arguments, **options)

    monkeypatch.setattr(launch.Launcher, "launch", on_a_small_card)
    attn = layer(dtype="float16")
    check_call(attn, [40], [40])
    assert len(tried) > 1
    assert all(larger > smaller for larger, smaller in itertools.pairwise(tried))
    del tried[:]
    check_call(attn, [40], [40])
    assert len(tried) == 1


def test_a_second_derivative_raises():
    x = torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True)
    (grad,) = torch.autograd.grad((x * x + ar.attention(x, x, x, backend="triton")).sum(), x, create_graph=True)
    with pytest.raises(ar.AttentionError, match="no second derivative"):
        torch.autograd.grad(grad.square().sum(), x)


def test_a_sequence_past_the_limit_is_refused():
    q = torch.zeros(1, 1, 1, 16, device=DEVICE)
    k = q.expand(1, 2**29, 1, 16)
    with pytest.raises(ar.AttentionError, match="536,870,912 keys, and triton takes 536,870,911"):
        ar.attention(q, k, k, backend="triton")


@interpreted
def test_the_interpreter_runs_only_by_name_and_not_in_bfloat16():
    spec = ar.Spec(num_heads=2, head_size=16, dtype="float16", softcap=2.0)
    assert [each.code for each in ar.select(spec, platform=None).rejected["triton"]] == ["by_name_only"]
    with pytest.raises(ar.NoBackendError, match="bfloat16 in Triton's interpreter"):
        ar.select(spec.replace(dtype="bfloat16"), "triton")
