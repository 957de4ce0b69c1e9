"""Spans, trees and selected keys."""

import dataclasses
import gc
import itertools

import pytest
import torch

import attn_registry as ar
from attn_backends import torch_sdpa
from attn_backends.torch_sdpa import gather
from attn_registry import reference
from attn_registry.testing import check_call
from imaginary import backend, registry, small
from problems import Draw, assert_gradients_match, assert_matches
from test_device_plans import Elsewhere, NoReading

CALLS = {"dense": "attention", "varlen": "varlen_attention", "prefill": "paged_attention", "decode": "paged_attention"}
both = pytest.mark.parametrize("module", [ar, reference], ids=["product", "reference"])


def seen(module, q_len, kv_len, **options):
    """The keys that each query of one request sees."""
    k, v = torch.zeros(1, kv_len, 1, 1), torch.eye(kv_len)[None, :, None]
    out = module.paged_attention(torch.zeros(q_len, 1, 1), k, v, [[0]], [kv_len], [0, q_len], **options)
    return [row.nonzero().flatten().tolist() for row in (out[0] if isinstance(out, tuple) else out)[:, 0]]


@both
def test_spans_by_hand(module):
    assert seen(module, 5, 5, spans=[[(1, 4)]]) == [[0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert seen(module, 3, 6, spans=[[(1, 5)]], window=(1, 0)) == [[1, 2, 3, 4], [1, 2, 3, 4], [4, 5]]
    assert seen(module, 4, 4, spans=[[(1, 4)]], chunk=2) == [[0], [0, 1], [2, 3], [2, 3]]


@both
def test_trees_by_hand(module):
    tree = [[-1, 0, 0, 1, -1]]
    assert seen(module, 5, 7, tree=tree) == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 3, 5], [0, 1, 6]]
    assert seen(module, 5, 7, tree=tree, window=(1, 0)) == [[1, 2], [2, 3], [2, 4], [3, 5], [1, 6]]
    assert seen(module, 2, 3, tree=[None]) == [[0, 1], [0, 1, 2]]


@both
def test_selected_keys_by_hand(module):
    indices = torch.tensor([[3, -1, 0], [-1, -1, -1], [3, 1, 2]])
    assert seen(module, 3, 4, key_indices=indices) == [[0], [], [1, 2, 3]]
    assert seen(module, 3, 4, key_indices=indices[:, :0]) == [[], [], []]


def lengths_of(form, arguments):
    q, k, _, *indices = arguments
    indices = [None if each is None else torch.as_tensor(each).cpu() for each in indices]
    if form == "dense":
        return [(q.shape[1], k.shape[1])] * len(q)
    if form == "varlen":
        return list(zip(indices[0].diff().tolist(), indices[1].diff().tolist(), strict=True))
    q_lens = [1] * len(q) if form == "decode" else indices[2].diff().tolist()
    return list(zip(q_lens, indices[1].tolist(), strict=True))


def draw_patterns(draw, form, arguments):
    lengths, pick, found = lengths_of(form, arguments), draw.random, {}
    trees = [None] * len(lengths)
    if form == "prefill" and draw.options["causal"] is not False and draw.chance(0.6):
        for at, (q_len, kv_len) in enumerate(lengths):
            if q_len <= kv_len and draw.chance(0.7):
                trees[at] = [pick.randint(max(-1, token - draw.pick(2, 99)), token - 1) for token in range(q_len)]
        found["tree"] = trees
    if form != "decode" and draw.chance(0.7):
        found["spans"] = []
        for (_, kv_len), tree in zip(lengths, trees, strict=True):
            edges = sorted(pick.randint(0, kv_len - len(tree or ())) for _ in range(5))
            found["spans"].append([span for span in itertools.pairwise(edges) if draw.chance(0.6)][::-1])
    if form == "decode" or (form != "varlen" and draw.chance(0.5)):
        width = draw.pick(1, 5, 40)
        rows = [pick.sample([*range(keys), *[-1] * width], width) for count, keys in lengths for _ in range(count)]
        indices = torch.tensor(rows, dtype=draw.pick(torch.int32, torch.int64), device=draw.device)
        found["key_indices"] = indices.view(*arguments[0].shape[:-2], width)
    return found


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize("seed", range(40))
def test_random_problems_match_the_reference(form, seed, device, monkeypatch):
    draw = Draw(seed, device, lengths=(0, 1, 2, 7, 17, 70, 300) if seed % 4 == 0 else (1, 2, 7, 17, 70))
    arguments = draw.arguments(form)
    options = draw.options | draw_patterns(draw, form, arguments)
    monkeypatch.setattr(gather, "_CPU_BYTES", draw.pick(1 << 12, 1 << 22))
    leaves = [
        each for each in (*arguments[:3], *options.values()) if torch.is_tensor(each) and each.is_floating_point()
    ]
    leaves = [each.requires_grad_() for each in leaves if form in ("dense", "varlen") and seed % 2]
    result = getattr(ar, CALLS[form])(*arguments, **options, return_lse=draw.return_lse, backend="torch_sdpa")
    expected = getattr(reference, CALLS[form])(*arguments, **options)
    assert_matches(result, expected, draw.dtype)
    if leaves:
        assert_gradients_match(result, expected, leaves, draw.dtype)


@pytest.mark.parametrize("fields", [{}, {"window": (20, 0)}, {"chunk": 24}])
def test_selected_keys_in_decode_without_host_lengths_as_on_a_gpu(fields):
    (declared,) = torch_sdpa.attention_backends()
    as_on_gpu = dataclasses.replace(declared.capabilities[-1], hardware=())
    made = registry(dataclasses.replace(declared, name="as_on_gpu", aliases=(), capabilities=[as_on_gpu]))
    spec = small(form="decode", page_size=3, needs=["selected_keys", "cuda_graph", "alibi"], **fields)
    layer = ar.Attention(spec, "as_on_gpu", "cpu", registry=made)
    layer._bound().chosen.kernel.captures = True
    check_call(layer, [1] * 4, [17, 0, 300, 1], device_plan=True)


Q, (K, V) = torch.randn(4, 2, 8), torch.randn(2, 6, 4, 2, 8)
STEP = {"page_table": [[0, 1], [2]], "kv_lens": [6, 3], "cu_seqlens_q": [0, 3, 4]}
ALL = ["spans", "tree", "selected_keys"]


def prefill(name="torch_sdpa", can=None, **fields):
    made = registry(
        backend("recording", {"features": ["causal", "window", "cuda_graph", *ALL]} | (can or {}), contract=3)
    )
    return ar.Attention(small(form="prefill", page_size=4, needs=ALL, **fields), name, "cpu", registry=made)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spans": [[(0, 3), (2, 5)], []]}, r"spans\[0\] has \(0, 3\) and \(2, 5\), which overlap"),
        ({"spans": [[], [(1, 4)]]}, r"spans\[1\] has \(1, 4\), which is past its request's 3 keys"),
        ({"spans": [[(3, 1)], []]}, "0 <= start <= end"),
        ({"spans": [[(-1, 1)], []]}, "0 <= start <= end"),
        ({"spans": [(0, 2), (2, 3)]}, r"must hold \(start, end\) pairs.*\[\[\(4, 260\)\]\]"),
        ({"spans": [[(0.0, 2.0)], []]}, "pairs of whole numbers"),
        ({"spans": [[(0, 2)]]}, "for each of the 2 requests"),
        ({"tree": [[-1, 2, 0], None]}, r"tree\[0\] gives token 1 the parent 2"),
        ({"tree": [[0, 0, 0], None]}, "gives token 0 the parent 0"),
        ({"tree": [[-2, 0, 0], None]}, "the parent -2"),
        ({"tree": [[-1, 0], None]}, "has 2 parents, but its request has 3 new tokens"),
        ({"tree": [-1, 0]}, r"tree\[0\] must be a list of parents"),
        ({"tree": [[-1, 0, 0], None], "kv_lens": [2, 3]}, "Count the new tokens in kv_lens"),
        ({"tree": [[-1, 0, 0], None], "spans": [[(1, 4)], []]}, r"reaches the new tokens of tree\[0\]"),
    ],
)
@pytest.mark.parametrize("way", ["plan", "device plan", "graph plan"])
def test_wrong_spans_and_trees_are_named(options, message, way):
    layer, step = prefill(), STEP | options
    if way == "device plan":
        step |= {"page_table": torch.zeros(2, 2).int(), "kv_lens": torch.tensor(step["kv_lens"])}
        step |= {"max_q_len": 3, "max_kv_len": 8}
    plan = layer.graph_plan(2, 8, 4).update if way == "graph plan" else layer.plan
    with pytest.raises(ar.AttentionError, match=message):
        plan(**step)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 3], r"key_indices\[3\] has 3, but its request has 3 keys"),
        ([1, 1], r"key_indices\[3\] has 1 twice"),
        ([-2, 1], "the padding is -1"),
    ],
)
def test_wrong_key_indices_are_named_at_every_call(row, message):
    layer, indices = prefill(), torch.tensor([[5, -1], [-1, -1], [0, 1], row])
    with pytest.raises(ar.AttentionError, match=message):
        layer(Q, K, V, layer.plan(**STEP), key_indices=indices)
    dense = Q[None], K[:1, :3], V[:1, :3]
    ar.attention(*dense, key_indices=torch.tensor([[[0, 1]] * 4]))
    with pytest.raises(ar.AttentionError, match=message.replace(r"\[3", r"\[0, 3")):
        ar.attention(*dense, key_indices=torch.tensor([[[0, 1]] * 3 + [row]]))


@pytest.mark.parametrize("indices", [torch.zeros(4, 2), torch.zeros(3, 2).int(), torch.zeros(4, 2, 1).int()])
def test_key_indices_have_a_row_of_integers_for_each_query(indices):
    with pytest.raises(ar.AttentionError, match=r"int32 or int64 positions for each query, shape \(4, n\)"):
        ar.paged_attention(Q, K, V, **STEP, key_indices=indices)


@pytest.mark.parametrize(("spans", "message"), [([[(0, 2)]], "each of the 2"), ([[(0, 5)], []], "request's 4 keys")])
def test_a_dense_plans_spans_are_checked_against_each_call(spans, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.attention(K[:2], K[:2], V[:2], spans=spans, causal=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"form": "decode", "needs": "spans"}, "several queries"),
        ({"needs": ["spans", "cuda_graph"]}, "Use 'varlen'"),
        ({"form": "varlen", "causal": True, "needs": "tree"}, "causal prefill"),
        ({"form": "prefill", "causal": False, "needs": "tree"}, "causal prefill"),
        ({"form": "varlen", "needs": "selected_keys"}, "dense form or a paged one"),
        ({"form": "prefill", "needs": ["tree", "multi_item"]}, "do not combine"),
    ],
)
def test_a_need_is_refused_where_it_has_no_meaning(fields, message):
    with pytest.raises(ar.AttentionError, match=message):
        small(**fields)


def last_batch(layer, plan):
    layer(Q, K, V, plan)
    return layer._bound().chosen.kernel.calls[-1].batch


def on_a_device():
    step = {"page_table": [[0, 1], [2, 99]], "kv_lens": [6, 3], "cu_seqlens_q": [0, 3, 4]}
    tensors = {name: torch.tensor(each).int().as_subclass(Elsewhere) for name, each in step.items()}
    return tensors | {"max_q_len": 3, "max_kv_len": 8}


def test_a_device_plan_takes_spans_and_trees_without_reading_its_lengths():
    layer = prefill("recording")
    with NoReading():
        plan = layer.plan(**on_a_device(), spans=[[], [(0, 3)]], tree=[[-1, 0, 0], None])
    batch = last_batch(layer, plan)
    assert not batch.has_host_lengths
    assert [each.tolist() for each in batch.span_table] == [[0, 0, 1], [[0, 3]]]
    assert [each.tolist() for each in batch.tree_table] == [[0, 3, 3], [[0, 0, 3], [1, 1, 2], [1, 2, 3]]]
    with pytest.raises(ar.AttentionError, match="tree is on a device"):
        layer.plan(**on_a_device(), tree=[torch.tensor([-1, 0, 0]).as_subclass(Elsewhere), None])


@pytest.mark.parametrize(("spans", "first_page"), [([[(0, 2)], []], 0), ([[(2, 9)], [(0, 1)]], 5), ([[(8, 9)], []], 0)])
def test_a_cleaned_table_keeps_the_pages_that_a_span_reaches_behind_the_window(spans, first_page):
    layer = prefill("recording", {"needs_zeroed": True}, window=(1, 0))
    step = {
        "page_table": torch.tensor([[5, 1, 3], [2, 99, 99]]),
        "kv_lens": torch.tensor([9, 3]).as_subclass(Elsewhere),
    }
    plan = layer.plan(**on_a_device() | step | {"max_kv_len": 12}, spans=spans)
    assert last_batch(layer, plan).device.page_table.tolist() == [[first_page, 1, 3], [2, 0, 0]]


def test_a_graph_plan_keeps_its_tables_in_place_and_clears_them():
    layer = prefill("recording")
    plan = layer.graph_plan(3, 8, 4)
    tables = last_batch(layer, plan).span_table, last_batch(layer, plan).tree_table
    plan.update(**on_a_device(), spans=[[(0, 2)], [(1, 3)]], tree=[[-1, -1, 0], None])
    assert [each.offsets.tolist() for each in tables] == [[0, 1, 2, 2], [0, 3, 3, 3]]
    assert (tables[0].rows[:2].tolist(), tables[1].rows[:3, 0].tolist()) == ([[0, 2], [1, 3]], [0, 0, 1])
    with pytest.raises(ar.AttentionError, match="197 entries in spans, but the graph plan has room for 196"):
        plan.update(**on_a_device(), spans=[[(at, at + 1) for at in range(197)], []])
    plan.update(**STEP)
    assert not any(each.offsets.any() for each in tables)


def test_a_graph_plan_follows_steps_with_each_pattern_and_ignores_its_padding():
    layer = prefill(window=(2, 0))
    plan, q = layer.graph_plan(3, 8, 6), torch.cat([Q, Q[:2]])
    indices = torch.tensor([[0, 3], [4, 3], [5, 3], [2, 1], [99, 99], [-7, 0]])
    for options in ({"spans": [[(1, 5)], None]}, {"tree": [[-1, 0, 0], None]}, {}):
        plan.update(**STEP, **options)
        out = layer(q, K, V, plan, key_indices=indices)
        expected = reference.paged_attention(Q, K, V, **STEP, **options, key_indices=indices[:4], window=(2, 0))
        assert_matches(out[:4], expected, torch.float32)
        assert not out[4:].any()


@pytest.mark.parametrize("width", [1, 9], ids=["gathered", "masked"])
def test_compiled_training_with_spans_and_selected_keys_outlives_its_plan(width):
    torch._dynamo.reset()
    layer = ar.Attention(small(causal=True, window=(2, 0), needs=["spans", "selected_keys", "grad"]), device="cpu")
    q, k, v = leaves = [torch.randn(2, 12, 2, 8, requires_grad=True) for _ in range(3)]
    spans, indices = [[(1, 9)], [(0, 2), (5, 12)]], torch.rand(2, 12, 12).argsort()[..., :width]
    run = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out = run(q, k, v, layer.plan(spans=spans), key_indices=indices)
    gc.collect()
    expected = reference.attention(q, k, v, spans=spans, key_indices=indices, causal=True, window=(2, 0))
    assert_matches(out, expected, torch.float32)
    assert_gradients_match(out, expected, leaves, torch.float32)
