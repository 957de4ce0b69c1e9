"""A device plan's values reach the kernels unchecked. A wrong one must be an error, and never a stray read."""

import pytest
import torch

import attn_registry as ar
from attn_registry import reference


def attend(backend, q, k, v, window=None, key_indices=None, **step):
    form = "varlen" if "cu_seqlens_k" in step else "prefill"
    needs = [] if key_indices is None else ["selected_keys"]
    spec = ar.Spec(form=form, num_heads=2, head_size=16, dtype="float32", window=window, needs=needs)
    layer = ar.Attention(spec, backend, "cpu")
    step = {name: torch.as_tensor(values) for name, values in step.items()}
    return layer(q, k, v, layer.plan(**step, max_q_len=64, max_kv_len=8), key_indices=key_indices)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"page_table": [[0, 1], [2, 4]]}, r"page_table\[1, 1\] is 4, but the cache has 4 pages"),
        ({"page_table": [[-1, 1], [2, 3]]}, r"page_table\[0, 0\] is -1"),
        ({"page_table": [[0, 2**32 + 1], [2, 3]]}, r"page_table\[0, 1\] is 4294967297"),
        ({"kv_lens": [8, 9]}, r"kv_lens\[1\] is 9, but page_table has room for 2 pages of 4"),
        ({"kv_lens": [2**31 - 1, 5]}, r"kv_lens\[0\] is 2147483647"),
        ({"kv_lens": [-3, 5]}, r"kv_lens\[0\] is -3"),
        ({"cu_seqlens_q": [-1, 1, 3]}, "cu_seqlens_q must start at 0, not at -1"),
        ({"cu_seqlens_q": [0, 2, 1]}, "cu_seqlens_q falls from 2 to 1"),
        ({"cu_seqlens_q": [0, 1, 4]}, r"cu_seqlens_q\[2\] is 4, but its tensor has only 3 tokens"),
        ({"page_table": [[0, 1], [2, 4]], "key_indices": torch.full((3, 1), 4)}, r"page_table\[1, 1\] is 4"),
    ],
)
def test_wrong_paged_indices(backend, wrong, message):
    step = {"page_table": [[0, 1], [2, 3]], "kv_lens": [8, 5], "cu_seqlens_q": [0, 1, 3]} | wrong
    with pytest.raises(ar.AttentionError, match=message):
        attend(backend, torch.ones(3, 2, 16), *torch.ones(2, 4, 4, 2, 16), **step)


@pytest.mark.parametrize("offsets", [[0, 3, 7], [0, -2, 6], [1, 3, 6]])
def test_wrong_packed_offsets(backend, offsets):
    with pytest.raises(ar.AttentionError, match="cu_seqlens_k"):
        attend(backend, *torch.ones(3, 6, 2, 16), cu_seqlens_q=[0, 3, 6], cu_seqlens_k=offsets)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_unreached_entries_and_slots_may_hold_anything(backend, dtype):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(4, 2, 16), torch.randn(2, 3, 4, 2, 16)
    step = {"kv_lens": [7, 8, 2], "cu_seqlens_q": [0, 1, 1, 3]}
    expected, _ = reference.paged_attention(q[:3], k, v, [[0, 2], [0, 0], [1, 0]], **step, window=(1, 0))
    for cache in (k, v):
        cache[0] = cache[1, 2:] = cache[2, 0] = cache[2, 3] = torch.nan
    # Behind the window, of a request without queries, and past a request's end. The table is stored by columns.
    table = torch.tensor([[-7, 99, 1], [2, 99, 2**31 - 1]], dtype=dtype).T
    out = attend(backend, q, k, v, window=(1, 0), page_table=table, **step)
    torch.testing.assert_close(out, torch.cat([expected.float(), torch.zeros(1, 2, 16)]))


def test_a_wrong_page_is_reported_from_any_thread(backend):
    torch.set_num_threads(3)
    table, cache = torch.zeros(1, 2000, dtype=torch.int32), torch.ones(1, 4, 2, 16)
    table[0, 1500] = 1
    with pytest.raises(ar.AttentionError, match=r"page_table\[0, 1500\] is 1"):
        attend(backend, cache[0], cache, cache, page_table=table, kv_lens=[8000], cu_seqlens_q=[0, 4])


def with_changed_lengths(backend, q, k, v, kv_len, **options):
    """Plans 3 queries and 8 keys, and then writes other lengths into the graph plan's buffers."""
    spec = ar.Spec(
        form="prefill", num_heads=2, head_size=16, dtype="float32", page_size=4, needs=["cuda_graph", *options]
    )
    layer = ar.Attention(spec, backend, "cpu")
    plan = layer.graph_plan(1, 8, 4)
    plan.update(page_table=[[1, 0]], kv_lens=[8], cu_seqlens_q=[0, 3], **options)
    plan.indices.kv_lens[0], plan.indices.cu_seqlens_q[1] = kv_len, len(q)
    return layer(torch.cat([q, q])[:4], k, v, plan)[: len(q)]


@pytest.mark.parametrize(
    ("kv_len", "options", "message"),
    [
        (5, {"spans": [[(2, 6)]]}, r"spans\[0\] has \(2, 6\), which is past its request's 5 keys"),
        (6, {"spans": [[(2, 4)]], "tree": [[-1, -1, 0]]}, r"reaches the new tokens of tree\[0\]"),
        (2, {"tree": [[-1, -1, 0]]}, r"tree\[0\] has 3 tokens, but kv_lens\[0\] is 2"),
    ],
)
def test_lengths_that_do_not_fit_the_spans_or_the_tree(backend, kv_len, options, message):
    with pytest.raises(ar.AttentionError, match=message):
        with_changed_lengths(backend, torch.ones(3, 2, 16), *torch.ones(2, 2, 4, 2, 16), kv_len, **options)


@pytest.mark.parametrize("q_len", [2, 4])
def test_a_tree_of_another_size_than_its_request_is_a_chain(backend, q_len):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(q_len, 2, 16), torch.randn(2, 2, 4, 2, 16)
    expected, _ = reference.paged_attention(q, k, v, [[1, 0]], [8], [0, q_len])
    torch.testing.assert_close(with_changed_lengths(backend, q, k, v, 8, tree=[[-1] * 3]), expected.float())


@pytest.mark.parametrize("q_len", [1, 16])
def test_selected_keys_outside_the_request_are_padding(backend, q_len):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(q_len, 2, 16), torch.randn(2, 5, 4, 2, 16)
    step = {"page_table": [[4, 3, 2, 1, 0]], "kv_lens": [19], "cu_seqlens_q": [0, q_len]}
    indices = torch.tensor([19, 3, -2, 2**32 + 1, 18, 2**63 - 1, -(2**63), 0]).expand(q_len, -1)
    expected, _ = reference.paged_attention(q, k, v, **step, key_indices=indices)
    torch.testing.assert_close(attend(backend, q, k, v, **step, key_indices=indices), expected.float())


def test_a_decode_step_reads_only_its_selected_keys_and_their_pages(backend):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 2, 16), torch.randn(2, 2, 4, 2, 16)
    step = {"kv_lens": [12], "cu_seqlens_q": [0, 1], "key_indices": torch.tensor([[9, 2]])}
    expected, _ = reference.paged_attention(q, k, v, [[0, 0, 1]], **step)
    for cache in (k, v):
        cache[0, :2] = cache[0, 3] = cache[1, 0] = cache[1, 2:] = torch.nan
    torch.testing.assert_close(attend(backend, q, k, v, page_table=[[0, 99, 1]], **step), expected.float())


def test_dense_spans_must_be_one_for_each_sequence(backend):
    layer = ar.Attention(ar.Spec(num_heads=2, head_size=16, dtype="float32", needs=["spans"]), backend, "cpu")
    with pytest.raises(ar.AttentionError, match="spans"):
        layer(*torch.ones(3, 5, 4, 2, 16), layer.plan(spans=[[(0, 2)]]))


def test_a_length_beyond_32_bits_is_refused():
    q = torch.ones(1, 1, 1, 16)
    with pytest.raises(ar.AttentionError, match="positions have 32 bits"):
        ar.attention(q, *[q.expand(1, 2**31, 1, 16)] * 2, backend="cpu_simd")
