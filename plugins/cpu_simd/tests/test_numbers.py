"""Results against the float64 reference, on every instruction set of every build."""

import math
import random

import pytest
import torch
from builds import NATIVE

import attn_registry as ar
from attn_registry import reference
from attn_registry.testing import assert_conforms, check_call

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def assert_exact(backend, q, k, v, **options):
    found = ar.attention(q, k, v, return_lse=True, backend=backend, **options)
    for own, expected in zip(found, reference.attention(q, k, v, **options), strict=True):
        torch.testing.assert_close(own.double(), expected, atol=3e-5, rtol=3e-5, equal_nan=True)


def random_spec(draw, form):
    def sometimes(*values):
        return draw.choice(values) if draw.random() < 0.3 else None

    paged, kv_heads = form in ("prefill", "decode"), draw.choice([1, 2, 3, 8])
    sizes = [1, 3, 8, 12, 16, 20, 32, 40, 64, 72, 128] + [200, 576] * (kv_heads == 1)
    needs = ["sinks", "alibi", "lse", "cuda_graph"] + ["mask", "mask"] * (form == "dense")
    return ar.Spec(
        form=form,
        dtype=draw.choice([torch.float32, *FLOATS]),
        num_heads=kv_heads * draw.choice([1, 2, 3, 4, 5, 7, 30 // kv_heads]),
        num_kv_heads=kv_heads,
        head_size=draw.choice(sizes),
        head_size_v=sometimes(*sizes),
        causal=draw.random() < 0.6,
        window=sometimes((0, 0), (5, 0), (100, 3), (None, 17), (130, None)),
        chunk=sometimes(1, 7, 64, 150),
        softcap=sometimes(0.5, 30.0, 1e5),
        scale=sometimes(0.1, -0.1, 0.0),
        page_size=draw.choice([1, 3, 16, 100]) if paged else None,
        kv_dtype=sometimes("fp8_e4m3", "fp8_e5m2") if paged else None,
        needs=[need for need in needs if draw.random() < 0.3],
    )


@pytest.mark.parametrize("variant", NATIVE)
def test_every_claim_holds(variant, pytestconfig):
    deep = pytestconfig.getoption("deep")
    if not deep and variant != NATIVE[-1]:
        pytest.skip("the kit runs on the narrower instruction sets with --deep")
    assert_conforms(f"cpu_{variant}", deep=deep)


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_random_problems(backend, form, seed):
    draw = random.Random(f"{form}{seed}")
    spec, count = random_spec(draw, form), draw.randint(1, 3)
    torch.set_num_threads(draw.choice([1, 2, 3]))
    lengths = [
        (1 if form == "decode" else draw.choice([0, 1, 2, 5, 17, 33, 70]), draw.choice([0, 1, 9, 64, 97, 200, 420]))
        for _ in range(count)
    ]
    q_lens, kv_lens = zip(*([lengths[0]] * count if form == "dense" else lengths), strict=True)
    switches = {name: draw.random() < 0.5 for name in ("strided", "additive_mask", "out")}
    check_call(ar.Attention(spec, backend, "cpu"), q_lens, kv_lens, **switches)


@pytest.mark.parametrize("q_len", [1, 40])
def test_long_keys_are_split_among_threads_with_the_same_bits_each_time(backend, q_len):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, q_len, 2, 24), torch.randn(2, 1, 3001, 1, 24)
    # Whole parts of the split are hidden.
    options = {"mask": torch.arange(3001) > 1700, "sinks": torch.randn(2), "alibi_slopes": torch.rand(2) / 100}
    torch.set_num_threads(1)
    unsplit = ar.attention(q, k, v, backend=backend, **options)
    torch.set_num_threads(4)
    assert_exact(backend, q, k, v, **options)
    split, again = (ar.attention(q, k, v, backend=backend, **options) for _ in range(2))
    assert torch.equal(split, again)
    assert not torch.equal(split, unsplit)


@pytest.mark.parametrize("kv_len", [1, 2, 3, 4])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (1, 0)}, {"sinks": torch.arange(4.0)}], ids=str)
def test_many_queries_over_few_keys(backend, kv_len, options):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 70, 4, 20), torch.randn(2, kv_len, 2, 20), torch.randn(2, kv_len, 2, 36)
    q[0, -1] = math.nan
    assert_exact(backend, q, k, v, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (700, 0)}, {"window": (900, 0)}, {"chunk": 1299}, {"tree": [[-1, -1, 0]], "softcap": 2.0}],
    ids=str,
)
@pytest.mark.parametrize("v_step", [1, 2])
def test_few_rows_over_several_woven_blocks_of_short_keys(backend, options, v_step):
    """Those that all rows see are read out of order, in runs that cross pages."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # Only tokens of 256 bytes or more are woven.
    q, k, v = torch.randn(3, 2, 32), torch.randn(434, 3, 2, 32), torch.randn(434, 3, 2, 32 * v_step)[..., ::v_step]
    inputs = q, k, v, torch.randperm(434)[None], [1281 if "tree" in options else 1301], [0, 3]
    expected, _ = reference.paged_attention(*inputs, **options)
    torch.testing.assert_close(ar.paged_attention(*inputs, **options, backend=backend), expected.float())


def test_more_rows_than_one_task_takes(backend):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 400, 3, 16), torch.randn(2, 1, 380, 1, 16)
    assert_exact(backend, q, k, v, causal=True, window=(150, 0))


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_axes_in_any_order_of_memory(backend, q_len, order):
    torch.manual_seed(0)
    back = [order.index(axis) for axis in range(4)]
    q, k, v = (torch.randn(2, each, 2, 70).permute(order).contiguous().permute(back) for each in (q_len, 99, 99))
    assert_exact(backend, q, k, v[:1].expand_as(v), mask=torch.randn(99, q_len).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_stored_value_is_read_exactly(backend, dtype):
    """With one key, the output is its value."""
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    v = patterns.view(dtype).view(-1, 1, 1, 256)
    q = torch.zeros(len(v), 1, 256, dtype=torch.float32 if dtype.itemsize == 1 else dtype)
    out = ar.paged_attention(q, torch.zeros_like(v), v, torch.arange(len(v))[:, None], [1] * len(v), backend=backend)
    # Subnormal float32 results may be flushed to zero.
    torch.testing.assert_close(out, v[:, 0].to(q.dtype), rtol=0, atol=2**-126, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_outputs_are_rounded_to_even(backend, dtype):
    """The mean of two neighbouring values is a tie."""
    lower = torch.arange(1 if dtype == torch.float16 else 0x100, 0x7B00, dtype=torch.int16)[: 120 * 256]
    v = torch.stack([lower, lower + 1]).view(dtype).view(1, 2, -1, 256)
    v = torch.cat([v, -v])
    out = ar.attention(torch.zeros_like(v[:, :1]), torch.zeros_like(v), v, backend=backend)
    assert torch.equal(out, v.double().mean(1, keepdim=True).to(dtype))


@pytest.mark.parametrize("q_len", [3, 40])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_a_mask_of_the_lowest_finite_value_is_not_minus_infinity(backend, q_len, dtype):
    torch.manual_seed(0)
    q, k, v = torch.zeros(1, q_len, 1, 16), *torch.randn(2, 1, 130, 1, 16)
    mask = torch.randn(q_len, 130).to(dtype)
    mask[0], mask[1], mask[2, :100] = torch.finfo(dtype).min, -math.inf, torch.finfo(dtype).min
    expected, _ = reference.attention(q, k, v, mask=mask)
    torch.testing.assert_close(ar.attention(q, k, v, mask=mask, backend=backend), expected.float())


@pytest.mark.parametrize("q_len", [3, 40])
def test_nan_reaches_the_queries_that_see_it_and_no_others(backend, q_len):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, q_len, 2, 16), *torch.randn(2, 1, 130, 2, 16)
    k[0, -1, 0, 3] = k[0, 5, 1, 0] = q[0, 1, 1, 0] = math.nan
    assert_exact(backend, q, k, v, causal=True, mask=torch.arange(130) != 5, softcap=20.0)


@pytest.mark.parametrize("q_len", [1, 40])
def test_scores_and_sinks_far_from_zero(backend, q_len):
    torch.manual_seed(0)
    # Whole numbers, so that float32 holds these scores exactly.
    q, k = (torch.randint(-40, 40, (1, each, 3, 16)).float() for each in (q_len, 300))
    assert_exact(backend, q, k, torch.randn(1, 300, 3, 16), scale=1.0, sinks=torch.tensor([-math.inf, 5e3, 1e6]))
