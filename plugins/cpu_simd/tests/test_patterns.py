"""Latent caches, spans, trees, selected keys and tensor scales, drawn together at random, against the reference."""

import itertools
import random

import pytest
import torch

import attn_registry as ar
from attn_registry import reference


def assert_matches(attend, exact, backend, *inputs, **options):
    """Returns the output. Without the LSE it is written another way, so both are tried."""
    out, lse = exact(*inputs, **options)
    found = *attend(*inputs, **options, return_lse=True, backend=backend), attend(*inputs, **options, backend=backend)
    for own, expected in zip(found, (out, lse, out), strict=True):
        torch.testing.assert_close(own.double(), expected, atol=3e-5, rtol=3e-5)
    return found[0]


def draw_rules(draw, heads):
    choices = {
        "window": [(0, 0), (3, 0), (40, 2), (130, None)],
        "chunk": [5, 64, 150],
        "softcap": [2.0],
        "sinks": [torch.randn(heads)],
        "alibi_slopes": [torch.rand(heads) / 8],
    }
    return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.35}


def draw_spans(draw, keys):
    """Some touch each other."""
    edges = sorted(draw.sample(range(keys + 1), min(keys + 1, 6)))
    return [span for span in itertools.pairwise(edges) if draw.random() < 0.6]


def draw_tree(draw, tokens):
    """From nearly a chain to nearly flat."""
    reach = draw.choice([2, 5, tokens])
    return [draw.randint(max(-1, token - reach), token - 1) for token in range(tokens)]


def draw_selection(draw, kv_lens):
    """A row for each of these lengths. Few keys are gathered, and many are marked in the shared tiles."""
    width = draw.choice([1, 12, 70, 230])
    rows = [draw.sample([*range(length), *[-1] * max(width - length, width // 4)], width) for length in kv_lens]
    return torch.tensor(rows, dtype=draw.choice([torch.int32, torch.int64]))


@pytest.mark.parametrize("pattern", ["spans", "tree", "key_indices"])
def test_paged_patterns(backend, pattern, seed):
    draw = random.Random(f"{pattern}{seed}")
    torch.manual_seed(seed)
    torch.set_num_threads(draw.choice([1, 3]))
    kv_heads, group = draw.choice([(1, 1), (3, 1), (2, 3), (1, 26)])
    q_lens = [draw.choice([1, 2, 7, 30 if group > 1 else 110]) for _ in range(2)]
    kv_lens = [each + draw.choice([0, 3, 90, 280]) for each in q_lens]
    size, page_size = draw.choice([16, 20]), draw.choice([1, 5, 64])
    table = torch.randperm(2 * -(-max(kv_lens) // page_size)).view(2, -1)
    q = torch.randn(sum(q_lens), kv_heads * group, size)
    k, v = torch.randn(2, table.numel(), page_size, kv_heads, size)

    options = draw_rules(draw, kv_heads * group) | {"scale": 0.3}
    if draw.random() < 0.4:
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        options |= {"k_scale": torch.rand(kv_heads) + 0.5, "v_scale": draw.choice([2.0, torch.rand(kv_heads)])}
    if draw.random() < 0.4:
        v = k[..., :11]
        options |= {"v_scale": options["k_scale"]} if "k_scale" in options else {}
    used = {pattern} | {name for name in ("spans", "tree", "key_indices") if draw.random() < 0.3}
    trees = [draw_tree(draw, each) if "tree" in used and draw.random() < 0.8 else None for each in q_lens]
    if "tree" in used:
        options["tree"] = trees
    if "spans" in used:
        options["spans"] = [draw_spans(draw, each - len(tree or ())) for each, tree in zip(kv_lens, trees, strict=True)]
    if "key_indices" in used:
        options["key_indices"] = draw_selection(draw, [kv_lens[0]] * q_lens[0] + [kv_lens[1]] * q_lens[1])

    inputs = q, k, v, table, kv_lens, [0, *itertools.accumulate(q_lens)]
    assert_matches(ar.paged_attention, reference.paged_attention, backend, *inputs, **options)


def test_dense_patterns(backend, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(draw.choice([1, 3]))
    kv_heads, group = draw.choice([(1, 1), (3, 1), (2, 3), (1, 26)])
    q_len, kv_len = draw.choice([1, 3, 25]), draw.choice([9, 100, 300])
    q, (k, v) = torch.randn(2, q_len, kv_heads * group, 16), torch.randn(2, 2, kv_len, kv_heads, 16)
    options = draw_rules(draw, kv_heads * group) | {"causal": draw.random() < 0.6}
    masks = [None, torch.rand(kv_len) < 0.8, torch.randn(kv_len, q_len, kv_heads * group).permute(2, 1, 0).double()]
    options["mask"] = masks[seed % 3]
    if seed % 4 < 2:
        options["spans"] = [draw_spans(draw, kv_len) for _ in q]
    if seed % 4:
        options["key_indices"] = draw_selection(draw, [kv_len] * 2 * q_len).view(2, q_len, -1)
    assert_matches(ar.attention, reference.attention, backend, q, k, v, **options)


@pytest.mark.parametrize("heads", [2, 30])
@pytest.mark.parametrize("selected", [False, True])
def test_a_latent_query_is_split_by_keys_among_threads(backend, heads, selected):
    torch.manual_seed(0)
    q, k = torch.randn(1, heads, 80), torch.randn(90, 16, 1, 80)
    # Whole parts of the split are padding.
    options = {"key_indices": torch.cat([torch.full((600,), -1), torch.randperm(1440)[:900]])[None]} if selected else {}
    options["scale"] = 0.1
    inputs, results = (q, k, k[..., :64], torch.randperm(90)[None], [1440]), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        results.append(assert_matches(ar.paged_attention, reference.paged_attention, backend, *inputs, **options))
    assert not torch.equal(*results)


@pytest.mark.parametrize("q_len", [1, 40])
def test_an_empty_selection_sees_nothing(backend, q_len):
    q, nothing = torch.ones(1, q_len, 2, 16), torch.empty(1, q_len, 0, dtype=torch.int32)
    out, lse = ar.attention(q, q, q, key_indices=nothing, return_lse=True, backend=backend)
    assert not out.any()
    assert lse.isneginf().all()
