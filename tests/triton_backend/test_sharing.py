"""How a batch's keys are shared out among programs, on a card of 132 processors."""

import random
from types import SimpleNamespace

import pytest
import torch

import attn_registry as ar
from attn_backends.triton.sharing import MOST_SPLITS, Sharing
from attn_backends.triton.tiles import Tile
from problems import offsets

DECODE = Tile(16, 32, 4, 5)


def sharing_for(tile=DECODE, **fields):
    spec = ar.Spec(
        **{"form": "prefill", "num_heads": 32, "num_kv_heads": 8, "head_size": 128} | fields, dtype="float16"
    )
    return Sharing.of(spec, tile, 132)


def batch_of(q_lens, kv_lens, **bounds):
    indices = SimpleNamespace(cu_seqlens_q=torch.tensor(offsets(q_lens)).int(), kv_lens=torch.tensor(kv_lens).int())
    bounds = {"max_q_len": max(q_lens), "max_kv_len": max(kv_lens)} | bounds
    return SimpleNamespace(size=len(q_lens), host=indices, device=indices, **bounds)


def test_one_long_request_among_short_ones_gets_its_share():
    table = sharing_for().table(batch_of([1] * 256, [131_072] + [100] * 255), on_host=True)
    assert table[:-1, -1].tolist() == [110] + [1] * 255
    # The tasks of one KV head, the tiles to merge, and the partial results.
    assert table[-1, :3].tolist() == [365, 1, 110]


def test_a_window_makes_a_long_request_short():
    table = sharing_for(window=(1023, 0)).table(batch_of([1, 1], [10**6, 1024]), on_host=True)
    assert table[:-1, -1].tolist() == [8, 8]


def test_one_dense_query_fills_the_card_and_a_large_batch_is_not_split():
    sharing = sharing_for(form="dense")
    assert [sharing.even(lanes, 1, 32_768).splits for lanes in (8, 64, 2048)] == [132, 16, 1]
    assert sharing.even(8, 1, 255).parts == 0


@pytest.mark.parametrize("seed", range(40))
def test_shares_are_fair_and_within_the_bounds_that_need_no_lengths(seed):
    draw = random.Random(seed)
    sharing = sharing_for(draw.choice([DECODE, Tile(128, 128, 8, 3)]), num_kv_heads=draw.choice([1, 8, 32]))
    q_lens = [draw.choice([0, 1, 1, 5, 300]) for _ in range(draw.choice([1, 3, 50]))]
    kv_lens = [int(2 ** draw.uniform(0, 17)) for _ in q_lens]
    batch = batch_of(q_lens, kv_lens)
    table = sharing.table(batch, on_host=True)
    assert torch.equal(table, sharing.table(batch, on_host=False))
    assert all(
        used <= most for used, most in zip(table[-1, :3], sharing.bounds(batch, sum(q_lens), table), strict=False)
    )

    tiles = [-(-length * sharing.spec.num_heads // sharing.spec.num_kv_heads // sharing.rows) for length in q_lens]
    work = sum(count * keys for count, keys in zip(tiles, kv_lens, strict=True))
    share = max(sharing.least_keys, -(-work // (sharing.programs // sharing.spec.num_kv_heads)))
    for keys, splits in zip(kv_lens, table[:-1, -1].tolist(), strict=True):
        assert keys / splits < 2 * share or splits == MOST_SPLITS
