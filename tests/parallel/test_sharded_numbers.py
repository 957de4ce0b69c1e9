"""With 2, 3 and 4 real processes, outputs and gradients equal the single-process reference."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry import parallel, reference
from attn_registry.parallel import _mesh, _ring
from attn_registry.parallel._blocks import block_spec, block_specs, blocks_between
from attn_registry.parallel._layout import runs_by_rank
from attn_registry.toolkit import visible_keys
from imaginary import small
from sharded import check_decode, check_sequence, each_seed

pytestmark = pytest.mark.slow

SCHEMES = [("ulysses", "contiguous"), ("ring", "contiguous"), ("ring", "zigzag")]


@pytest.mark.parametrize("bound", [False, True], ids=["one-off", "bound"])
@pytest.mark.parametrize(("scheme", "layout"), SCHEMES)
def test_sequences(ranks, scheme, layout, bound):
    seeds = range(100 * ranks.size, 100 * ranks.size + 40)
    assert ranks.run(each_seed, check_sequence, seeds, scheme, layout, bound) == [40] * ranks.size


@pytest.mark.parametrize("ranks", [4], indirect=True)
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_ulysses_within_a_ring(ranks, layout):
    assert ranks.run(each_seed, check_sequence, range(60), "both", layout, True) == [60] * 4


@pytest.mark.parametrize("comm", ["ag_rs", "a2a"])
def test_decode(ranks, comm):
    assert ranks.run(each_seed, check_decode, range(100 * ranks.size, 100 * ranks.size + 60), comm) == [60] * ranks.size


def test_decode_on_a_latent_fp8_cache_with_a_scale_that_is_a_tensor(ranks):
    def run():
        torch.manual_seed(0)
        rank, size, options = dist.get_rank(), dist.get_world_size(), {"scale": 0.3, "k_scale": torch.tensor(0.5)}
        q, cache = torch.randn(1, 2 * size, 12), torch.randn(1, 3 * size, 1, 12).to(torch.float8_e4m3fn)
        expected, _ = reference.paged_attention(q, cache, cache[..., :8], [[0]], [3 * size], latent=True, **options)
        own, heads = cache[:, rank::size], slice(2 * rank, 2 * rank + 2)
        out = parallel.decode_attention(q[:, heads], own, own[..., :8], [[0]], [3], **options)
        return torch.allclose(out.double(), expected[:, heads], atol=1e-5)

    assert all(ranks.run(run))


def test_autocast_and_dropout(ranks):
    def run():
        torch.manual_seed(0)
        q = torch.randn(1, 24, 4, 8)
        with torch.autocast("cpu", torch.bfloat16):
            out = parallel.unshard(parallel.ring_attention(*[parallel.shard(q)] * 3))
            torch.testing.assert_close(out, ar.attention(q, q, q), atol=3e-2, rtol=3e-2)
        layer, own = parallel.Attention(small(num_heads=4, dropout=0.5)), [parallel.shard(q)] * 3
        torch.testing.assert_close(layer.eval()(*own), parallel.shard(ar.attention(q, q, q)))
        return torch.equal(layer(*own), layer.train()(*own))

    assert not any(ranks.run(run))


def work_and_traffic(layout, **options):
    """The scores that this rank computes, the keys that it receives, and what it keeps for the backward pass."""
    counts, run, swap = {"scores": 0, "keys": 0, "kept": 0}, _ring.Ring.run, _mesh.Axis.swap

    def counted_run(ring, block, holder, q, k, v):
        counts["scores"] += int(visible_keys(block.reach, q.shape[1], k.shape[1], "cpu").sum())
        return run(ring, block, holder, q, k, v)

    def counted_swap(axis, sends, receives):
        counts["keys"] += sum(tensor.shape[1] for tensor, _ in receives) // 2
        return swap(axis, sends, receives)

    def keep(tensor):
        counts["kept"] = max(counts["kept"], tensor.shape[1] if tensor.numel() else 0)
        return tensor

    q = torch.randn(1, 32, 1, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        patch.setattr(_ring.Ring, "run", counted_run)
        patch.setattr(_mesh.Axis, "swap", counted_swap)
        parallel.ring_attention(q, q, q, layout=layout, **options)
    return counts


def test_steps_that_see_nothing_are_skipped_and_zigzag_is_balanced(ranks):
    causal = ranks.run(lambda: work_and_traffic("contiguous", causal=True))
    assert [each["keys"] for each in causal] == [32 * rank for rank in range(ranks.size)]
    assert {each["kept"] for each in causal} == {32}
    windowed = ranks.run(lambda: work_and_traffic("contiguous", causal=True, window=(9, 0)))
    assert [each["keys"] for each in windowed] == [0] + [32] * (ranks.size - 1)
    zigzag = ranks.run(lambda: work_and_traffic("zigzag", causal=True))
    assert {each["scores"] for each in zigzag} == {sum(each["scores"] for each in causal) // ranks.size}


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize("attend", [parallel.ulysses_attention, parallel.ring_attention])
def test_a_second_derivative_raises_on_every_rank(ranks, attend):
    def run():
        x = torch.randn(1, 150, 2, 8, requires_grad=True)
        (grad,) = torch.autograd.grad((x * x + attend(x, x, x, softcap=5.0)).sum(), x, create_graph=True)
        with pytest.raises(ar.AttentionError, match="no second derivative"):
            torch.autograd.grad(grad.square().sum(), x)
        return True

    assert all(ranks.run(run))


def test_a_group_of_some_ranks(ranks):
    def run():
        torch.manual_seed(0)
        group, q = dist.new_group([dist.get_world_size() - 2, dist.get_world_size() - 1]), torch.randn(1, 9, 2, 8)
        if dist.get_rank() < dist.get_world_size() - 2:
            return True
        own = parallel.shard(q, group=group, layout="zigzag")
        out = parallel.ring_attention(own, own, own, group=group, layout="zigzag", causal=True)
        return torch.allclose(
            parallel.unshard(out, group=group, layout="zigzag"), ar.attention(q, q, q, causal=True), atol=1e-5
        )

    assert all(ranks.run(run))


SIDES = st.none() | st.integers(0, 12)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=4), SIDES, SIDES, st.booleans())
def test_the_blocks_cover_exactly_what_is_visible_and_were_all_agreed_on(lengths, left, right, zigzag):
    q_runs, k_runs = (runs_by_rank(each, "zigzag" if zigzag else "contiguous") for each in zip(*lengths, strict=True))
    q_len, kv_len = map(sum, zip(*lengths, strict=True))
    covered, spec = torch.zeros(q_len, kv_len, dtype=torch.int), small(window=(left, right))
    for queries in q_runs:
        for keys in k_runs:
            for block in blocks_between(queries, keys, kv_len - q_len, (left, right)):
                rows = torch.tensor([at for run in queries for at in run][block.queries])
                columns = torch.tensor([at for run in keys for at in run][block.keys])
                covered[rows[:, None], columns] += visible_keys(block.reach, len(rows), len(columns), "cpu")
                assert any(block_spec(spec, block.reach).features <= each.features for each in block_specs(spec))
    assert torch.equal(covered, visible_keys((left, right), q_len, kv_len, "cpu").int())
