import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from imaginary import Compressed, Constant, backend, registry, small
from problems import assert_matches

Q, (K, V) = torch.randn(2, 2, 8), torch.randn(2, 6, 4, 2, 8)
STEP = {"page_table": [[0, 1], [2, -1]], "kv_lens": [6, 3]}


def decoder(**fields):
    return ar.Attention(small(form="decode", **{"page_size": 4} | fields), "torch_sdpa", "cpu")


def test_layers_of_one_spec_share_a_plan_and_several_plans_can_be_live():
    made = registry(backend("compressed", build=Compressed))
    layers = [ar.Attention(small(form="decode", page_size=4), device="cpu", component=n, registry=made) for n in "ab"]
    steps = [STEP, {"page_table": [[5], [4]], "kv_lens": [1, 4]}]
    for plan, step in [(layers[0].plan(**step), step) for step in steps]:
        for layer in layers:
            assert_matches(layer(Q, K, V, plan), reference.paged_attention(Q, K, V, **step), Q.dtype)
    assert layers[1]._bound().chosen.kernel.plans == 2


def test_a_plan_from_another_spec_or_backend_is_an_error():
    with pytest.raises(ar.AttentionError, match="another spec"):
        decoder()(Q, K, V, decoder(softcap=5).plan(**STEP))
    other = ar.Attention(decoder().spec, registry=registry(backend("other")))
    with pytest.raises(ar.AttentionError, match=r"another backend.*\(other\).*\(torch_sdpa\)"):
        decoder()(Q, K, V, other.plan(**STEP))
    with pytest.raises(ar.AttentionError, match="needs a plan"):
        decoder()(Q, K, V)


def test_a_plan_keeps_its_own_copy_of_the_step():
    table, lengths = torch.tensor(STEP["page_table"]), torch.tensor(STEP["kv_lens"])
    layer = ar.Attention(small(form="decode"))
    plan = layer.plan(page_table=table, kv_lens=lengths)
    table.zero_(), lengths.zero_()
    assert_matches(layer(Q, K, V, plan), reference.paged_attention(Q, K, V, **STEP), Q.dtype)


def test_pages_behind_the_window_may_be_freed():
    layer = decoder(window=(1, 0))
    out = layer(Q, K, V, layer.plan(page_table=[[-1, 1], [2, 99]], kv_lens=[6, 3], num_pages=6))
    assert_matches(out, reference.paged_attention(Q, K, V, **STEP, window=(1, 0)), Q.dtype)


def test_an_empty_batch():
    assert decoder()(Q[:0], K, V, decoder().plan(page_table=[], kv_lens=[])).shape == (0, 2, 8)
    assert ar.varlen_attention(Q[:0], Q[:0], Q[:0], [0], [0]).shape == (0, 2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lens": None}, "decode form needs kv_lens"),
        ({"cu_seqlens_k": [0, 6, 9]}, "cu_seqlens_k has no meaning"),
        ({"kv_lens": [6, -1]}, r"kv_lens\[1\] is -1"),
        ({"kv_lens": [6.0, 3.0]}, "kv_lens must be 1-D, of int32 or int64"),
        ({"kv_lens": "63"}, "kv_lens must be a tensor or a list"),
        ({"kv_lens": [6]}, "page_table has 2 rows, but kv_lens has 1"),
        ({"kv_lens": [9, 3]}, r"kv_lens\[0\] is 9, which takes 3 pages of 4, but page_table has only 2"),
        ({"kv_lens": [6, 5]}, r"page_table\[1, 1\] is -1"),
        ({"kv_lens": [2**31, 0]}, "the limit is 2,147,483,647"),
        ({"page_table": [[0, 2**32], [2, 0]]}, r"page_table\[0, 1\] is 4294967296"),
        ({"page_table": [0, 1]}, "page_table must be 2-D"),
        ({"num_pages": 2}, r"page_table\[1, 0\] is 2, but the cache has only 2 pages"),
        ({"cu_seqlens_q": [0, 2, 2]}, "one query in the decode form"),
        ({"cu_seqlens_q": [1, 2, 3]}, "cu_seqlens_q must start with 0"),
        ({"cu_seqlens_q": [0, 2, 1]}, "cu_seqlens_q must never fall"),
        ({"cu_seqlens_q": [0, 1]}, "cu_seqlens_q describes 1 sequences, but kv_lens describes 2"),
        ({"metadata": {"step": 1}}, "torch_sdpa does not implement the metadata 'step'"),
    ],
)
def test_wrong_values_are_found_by_plan(changes, message):
    with pytest.raises(ar.AttentionError, match=message):
        decoder().plan(**STEP | changes)


def test_what_holds_for_any_page_size_is_checked_while_it_is_open():
    with pytest.raises(ar.AttentionError, match="the cache has only 2 pages"):
        decoder(page_size=None).plan(**STEP, num_pages=2)


@pytest.mark.parametrize("page_size", [4, None])
def test_tensors_that_do_not_fit_the_plan_are_found_by_the_call(page_size):
    layer = decoder(page_size=page_size)
    plan = layer.plan(**STEP)
    layer(Q, K, V, plan)
    for tensors, message in [
        ((Q, K[:2], V[:2]), "the cache has only 2 pages"),
        ((Q[:1], K, V), "q has 1 rows, but kv_lens has 2"),
        ((Q, K[:, :2], V[:, :2]), "pages of 2"),
        ((Q, K.half(), V.half()), "k_cache has dtype torch.float16"),
    ]:
        with pytest.raises(ar.AttentionError, match=message):
            layer(*tensors, plan)
    with pytest.raises(ar.AttentionError, match="k has 2 rows, but cu_seqlens_k ends at 3"):
        ar.varlen_attention(Q, Q, Q, [0, 2], [0, 3])


def test_metadata_is_checked_by_name_and_reaches_the_kernel():
    class ByStep(Constant):
        def plan(self, batch):
            return batch.metadata["step"] + batch.metadata["shift"]

        def run(self, call):
            return torch.full_like(call.q, call.state), None

    entries = [ar.Option("step", int, required=True), ar.Option("shift", default=100)]
    made = registry(backend("video", metadata=entries, build=ByStep))
    layer = ar.Attention(small(), "video", "cpu", registry=made)
    assert layer(K, K, V, layer.plan(metadata={"step": "3"})).eq(103).all()
    with pytest.raises(ar.AttentionError, match="needs the metadata step at each step"):
        layer(K, K, V)
    with pytest.raises(ar.AttentionError, match="Did you mean 'step'"):
        layer.plan(metadata={"steps": 3})
    assert ar.select(small(), registry=made).backend == "torch_sdpa"


class TestCallLimits:
    @pytest.fixture
    def made(self):
        def limits(setup):
            yield ar.CallLimit("one_query", "is wrong for a single query", lambda extent: 1 in extent.q_lens)

        return registry(backend("limited", {"page_sizes": [4]}, limits=limits))

    def test_they_are_named_in_the_notes(self, made):
        for request, otherwise in [(None, "go to the next capable backend"), ("limited", "raise an error")]:
            note = ar.select(small(), request, registry=made).notes[0]
            assert (note.code, note.message) == ("one_query", f"is wrong for a single query; other calls {otherwise}")

    def test_such_a_call_goes_to_the_next_backend_or_raises(self, made):
        layer = ar.Attention(small(), registry=made)
        assert layer(K, K, V).eq(7).all()
        assert_matches(layer(K[:, :1], K, V), reference.attention(K[:, :1], K, V), K.dtype)
        with pytest.raises(ar.AttentionError, match=r"No compatible attention.*limited is wrong for a single query"):
            ar.Attention(small(), "limited", registry=made)(K[:, :1], K, V)

    def test_a_plan_and_an_open_page_size_are_routed_too(self, made):
        layer = ar.Attention(small(form="prefill"), device="cpu", registry=made)
        plan = layer.plan(page_table=[[0]], kv_lens=[2], cu_seqlens_q=[0, 2])
        assert layer(Q, K, V, plan).eq(7).all()
        assert not layer(Q, K[:, :3], V[:, :3], plan).eq(7).any()
        assert not layer(Q, K, V, layer.plan(**STEP)).eq(7).any()

    def test_32_bit_offsets_are_judged_from_sizes_alone(self):
        made = registry(backend("narrow", {"max_cache_elements": 2**31 - 1}))
        layer = ar.Attention(
            small(form="decode", page_size=480, num_heads=1, head_size=576), "narrow", "cpu", registry=made
        )
        layer.plan(**STEP, num_pages=7767)
        with pytest.raises(ar.AttentionError, match=r"7,768 pages of 480, and narrow .*\(7,767 pages\)"):
            layer.plan(**STEP, num_pages=7768)
