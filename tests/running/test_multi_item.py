import random

import pytest
import torch

import attn_registry as ar
from attn_backends.torch_sdpa import items
from attn_registry import reference
from problems import Draw, assert_matches


def test_each_item_is_scored_as_if_it_came_alone():
    """Tokens 0 to 3 are the prefix, 4 and 7 are delimiters, and 5 to 6 and 8 to 10 are the items."""
    q, k, v = torch.randn(3, 11, 2, 8)
    out = ar.paged_attention(q, k[None], v[None], [[0]], [11], [0, 11], delimiters=[[4, 7]])
    for item in ([5, 6], [8, 9, 10]):
        alone = [0, 1, 2, 3, *item]
        torch.testing.assert_close(
            out[alone], ar.attention(q[None, alone], k[None, alone], v[None, alone], causal=True)[0]
        )
    torch.testing.assert_close(out[[4, 7]], ar.attention(q[None, [4, 7]], k[None, :4], v[None, :4])[0])


@pytest.mark.parametrize("seed", range(40))
def test_random_items_match_the_reference(seed, device, monkeypatch):
    monkeypatch.setattr(items, "_ROWS", 32)
    draw = Draw(seed, device, lengths=(0, 1, 2, 17, 70))
    arguments = draw.paged(decode=False)
    lengths = [int(each) for each in arguments[4]]
    chance = random.Random(seed)
    delimiters = [sorted(chance.sample(range(length), min(length, chance.choice([0, 1, 5])))) for length in lengths]
    options = draw.options | {"causal": True, "delimiters": delimiters}
    result = ar.paged_attention(*arguments, **options, return_lse=draw.return_lse, backend="torch_sdpa")
    assert_matches(result, reference.paged_attention(*arguments, **options), draw.dtype)


@pytest.mark.parametrize(
    ("delimiters", "words"),
    [
        ([[3, 3]], "must rise"),
        ([[9]], "below its request's 9 tokens"),
        ([[-1]], "has -1"),
        ([], "each of the 1"),
        ([3], "must be a list of positions"),
        ([[[3]]], "1-D"),
    ],
)
def test_wrong_delimiters_are_refused(delimiters, words):
    attn = ar.Attention(
        ar.Spec(form="prefill", num_heads=1, head_size=8, dtype="fp32", needs="multi_item"), device="cpu"
    )
    with pytest.raises(ar.AttentionError, match=words):
        attn.plan(page_table=[[0]], kv_lens=[9], cu_seqlens_q=[0, 9], delimiters=delimiters)


def test_the_need_and_the_argument_go_together():
    spec = ar.Spec(form="prefill", num_heads=1, head_size=8, dtype="fp32")
    with pytest.raises(ar.AttentionError, match="does not need 'multi_item'"):
        ar.Attention(spec).plan(page_table=[[0]], kv_lens=[9], delimiters=[[2]])
    with pytest.raises(ar.AttentionError, match="takes the causal prefill form"):
        spec.replace(form="decode", needs="multi_item")
