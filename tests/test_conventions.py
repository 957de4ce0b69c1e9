"""Values worked out by hand. They pin the reference as well as torch_sdpa.

A "flat" problem has an all-zero query, so all weights are equal, and V[j] = j.
"""

import math

import pytest
import torch

import attn_registry as ar
from attn_registry import reference


@pytest.fixture(params=["reference", "dense", "varlen", "paged"])
def run(request):
    """One sequence with one head, through any form. Gives each query's output and LSE as lists."""

    def call(q, k, v, causal=False, **options):
        options["causal"] = causal
        if request.param == "reference":
            out, lse = reference.attention(q[None], k[None], v[None], **options)
        elif request.param == "dense":
            out, lse = ar.attention(q[None], k[None], v[None], return_lse=True, **options)
        elif request.param == "varlen":
            out, lse = ar.varlen_attention(q, k, v, [0, len(q)], [0, len(k)], return_lse=True, **options)
        else:
            tables = [list(range(len(k)))], [len(k)], None if len(q) == 1 else [0, len(q)]
            out, lse = ar.paged_attention(q, k[:, None], v[:, None], *tables, return_lse=True, **options)
        return out[..., 0].flatten().tolist(), lse.flatten().tolist()

    return call


def flat(queries, keys, values=None):
    values = torch.arange(keys).float() if values is None else torch.tensor(values).float()
    return torch.zeros(queries, 1, 8), torch.randn(keys, 1, 8), values[:, None, None].repeat(1, 1, 8)


def two_keys(dot, size):
    """Dot products (0, dot) and V = (0, 1)."""
    q, k = torch.zeros(1, 1, size), torch.zeros(2, 1, size)
    q[0, 0, 0], k[1, 0, 0] = 1, dot
    return q, k, torch.tensor([0.0, 1.0])[:, None, None].repeat(1, 1, size)


@pytest.mark.parametrize("mask", [[False, True, False, True], [-math.inf, 0.0, -math.inf, 0.0]])
def test_mask(mask):
    q, k, v = (each[None] for each in flat(1, 4))
    assert ar.attention(q, k, v, mask=torch.tensor(mask))[0, 0, 0, 0] == pytest.approx(2.0)
    assert reference.attention(q, k, v, mask=torch.tensor(mask))[0][0, 0, 0, 0] == pytest.approx(2.0)


def test_window_includes_both_ends(run):
    assert run(*flat(8, 8), causal=True, window=(2, 0))[0][-1] == pytest.approx(6.0)
    assert run(*flat(8, 8), window=(1, 2))[0][3] == pytest.approx(3.5)


def test_sinks_join_the_denominator_and_the_lse(run):
    assert run(*flat(1, 3, [1, 1, 1]), sinks=torch.zeros(1)) == (pytest.approx([0.75]), pytest.approx([math.log(4)]))


def test_soft_cap(run):
    assert run(*two_keys(10, 8), scale=1.0, softcap=2.0)[0] == pytest.approx([0.881], abs=1e-3)


def test_scale(run):
    assert run(*two_keys(2, 64), scale=1.0)[0] == pytest.approx([0.881], abs=1e-3)
    assert run(*two_keys(2, 64))[0] == pytest.approx([0.562], abs=1e-3)


def test_alibi_follows_the_soft_cap_and_measures_distance_both_ways(run):
    slopes = torch.tensor([math.log(2)])
    assert run(*flat(2, 2), alibi_slopes=slopes, softcap=0.1)[0] == pytest.approx([1 / 3, 2 / 3])


def test_causal_is_bottom_right(run):
    assert run(*flat(2, 5), causal=True)[0] == pytest.approx([1.5, 2.0])
    assert run(*flat(1, 5), causal=True)[0] == pytest.approx([2.0])


def test_lse_is_a_natural_log(run):
    assert run(*flat(1, 8))[1] == pytest.approx([2.079], abs=1e-3)


def test_rows_without_keys(run):
    out, lse = run(*flat(5, 2, [4, 6]), causal=True)
    assert (out, lse[:3]) == (pytest.approx([0, 0, 0, 4, 5]), [-math.inf] * 3)
    assert run(*flat(5, 2), causal=True, sinks=torch.tensor([1.5]))[1][:3] == [1.5] * 3


def test_an_all_false_mask_row_gives_zeros():
    q, k, v = (each[None] for each in flat(2, 3, [1, 1, 1]))
    out, lse = ar.attention(q, k, v, mask=torch.tensor([[False], [True]]).repeat(1, 3), return_lse=True)
    assert (out[0, :, 0, 0].tolist(), lse[0, 0, 0]) == (pytest.approx([0, 1]), -math.inf)


def test_query_heads_read_their_group_in_order():
    v = torch.tensor([10.0, 20.0])[None, None, :, None].repeat(1, 3, 1, 8)
    for out in (ar.attention(torch.zeros(1, 1, 4, 8), v, v), reference.attention(torch.zeros(1, 1, 4, 8), v, v)[0]):
        assert out[0, 0, :, 0].tolist() == pytest.approx([10, 10, 20, 20])


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_values_are_multiplied_by_their_scale(fp8):
    cache = torch.full((1, 4, 1, 8), 4.0).to(fp8)
    assert ar.paged_attention(torch.zeros(1, 1, 8), cache, cache, [[0]], [3], v_scale=0.5).unique().tolist() == [2.0]


@pytest.mark.parametrize("queries", [1, 3])
def test_nan_in_unused_slots_changes_nothing(queries):
    q, (k, v) = torch.randn(queries, 2, 8), torch.randn(2, 5, 4, 2, 8)
    outs = []
    for filler in (0.0, math.nan):
        k[0] = v[0] = k[4, 1:] = v[4, 1:] = filler
        outs.append(ar.paged_attention(q, k, v, [[1, 2, 3, 4, -1]], [13], [0, queries]))
    assert torch.equal(*outs)


def test_an_empty_request_overwrites_its_row_of_the_buffer_with_zeros():
    layer = ar.Attention(ar.Spec(num_heads=2, head_size=8, dtype="float32", form="decode"))
    q, (k, v), table = torch.randn(4, 2, 8), torch.randn(2, 6, 4, 2, 8), [[0, 1], [2], [3, 4], []]
    buffer = torch.full_like(q, math.nan)
    assert layer(q, k, v, layer.plan(page_table=table, kv_lens=[5, 3, 7, 0]), out=buffer) is buffer
    assert not buffer[3].any()
    assert torch.equal(buffer[:3], ar.paged_attention(q[:3], k, v, table[:3], [5, 3, 7]))


def test_merging_weighs_each_part_by_its_keys():
    parts = [ar.attention(*(each[None] for each in flat(1, n, [v] * n)), return_lse=True) for n, v in ((8, 0), (2, 1))]
    out, lse = ar.merge_attention(*zip(*parts, strict=True))
    assert (out[0, 0, 0, 0], lse[0, 0, 0]) == (pytest.approx(0.2), pytest.approx(math.log(10)))
