"""Latent caches, scales that are tensors, and writing to a cache."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
from attn_registry import reference
from attn_registry._data.contract import CACHE_ORDERS
from attn_registry._run import write_cache
from imaginary import backend, registry, small
from problems import assert_matches, offsets
from test_device_plans import Elsewhere, NoReading

LATENT = {"form": "decode", "num_kv_heads": 1, "head_size": 12, "head_size_v": 8, "latent": True, "scale": 0.3}
STEP = {"page_table": [[3, 1], [2]], "kv_lens": [6, 3]}
Q, K = torch.randn(2, 2, 12), torch.randn(4, 4, 1, 12)


def test_a_latent_cache_is_stored_once():
    deepseek = {"num_heads": 128, "head_size": 576, "head_size_v": 512, "dtype": "bfloat16", "page_size": 64}
    layout = ar.cache_layout(ar.Spec(**LATENT | deepseek))
    k, v = layout.allocate(3, "cpu")
    assert (layout.latent, layout.bytes_per_page) == (True, 64 * 576 * 2)
    assert k.untyped_storage().nbytes() == 3 * layout.bytes_per_page
    assert (v.shape, v.data_ptr(), v.stride()) == ((3, 64, 1, 512), k.data_ptr(), k.stride())
    with pytest.raises(ar.AttentionError, match="latent is False and True"):
        ar.cache_layout([small(**LATENT), small(**LATENT | {"latent": False})])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scale": None}, "needs a scale"),
        ({"form": "dense"}, "the dense form has none"),
        ({"head_size_v": 16}, "cannot be above"),
        ({"latent": 1}, "True or False"),
    ],
)
def test_a_latent_spec_is_checked(fields, message):
    with pytest.raises(ar.AttentionError, match=message):
        small(**LATENT | fields)


def test_a_latent_layer_is_chosen_with_measurements_on(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_REGISTRY_MEASUREMENTS", str(tmp_path / "measurements.json"))
    ar.Tuning(ar.load_platform("cpu"), (), None).save(tmp_path / "measurements.json")
    assert ar.select(small(**LATENT), registry=registry(backend("seven"))).backend == "torch_sdpa"


@pytest.mark.parametrize("v", [K[..., :8].clone(), K[..., 4:]], ids=["copy", "last columns"])
def test_a_latent_layer_refuses_values_that_are_not_its_view(v):
    layer = ar.Attention(small(**LATENT), device="cpu")
    with pytest.raises(ar.AttentionError, match=r"must be the view k_cache\[..., :8\]"):
        layer(Q, K, v, layer.plan(**STEP))


def test_a_one_off_call_recognises_the_view_and_still_runs_on_a_backend_without_latent_caches():
    shapes = ["causal", "gqa", "head_size_v"]
    made = registry(backend("old", {"features": shapes}), backend("new", {"features": [*shapes, "latent"]}, contract=3))
    kernels = []
    for name, v in (("new", K[..., :8]), ("new", K[..., :8].clone()), ("old", K[..., :8])):
        with ar.use(name, registry=made):
            assert ar.paged_attention(Q, K, v, **STEP, scale=0.3).eq(7).all()
    for name, latent in itertools.product(("new", "old"), (True, False)):
        if (name, latent) != ("old", True):
            layer = ar.Attention(small(**LATENT | {"latent": latent, "page_size": 4}), name, "cpu", registry=made)
            kernels.append(layer._bound().chosen.kernel)
    assert [len(each.calls) for each in kernels] == [1, 1, 1]


def test_a_one_off_call_on_the_view_warns_of_the_default_scale():
    with pytest.warns(ar.AttentionWarning, match="default scale is wrong") as caught:
        out = ar.paged_attention(Q, K, K[..., :8], **STEP)
    assert caught[0].filename == __file__
    assert_matches(out, reference.paged_attention(Q, K, K[..., :8], **STEP), torch.float32)


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5), torch.tensor([0.5], dtype=torch.bfloat16)])
def test_a_latent_fp8_cache_has_one_scale(scale):
    k = K.to(torch.float8_e4m3fn)
    real = k.float() * 0.5
    expected = reference.paged_attention(Q, real, real[..., :8], **STEP, scale=0.3)
    assert_matches(ar.paged_attention(Q, k, k[..., :8], **STEP, scale=0.3, k_scale=scale), expected, torch.float32)


def test_a_scale_that_is_a_tensor_is_checked_and_goes_only_to_a_backend_that_declares_it():
    k, q = torch.randn(4, 4, 2, 8).to(torch.float8_e4m3fn), torch.randn(2, 2, 8)
    with pytest.raises(ar.AttentionError, match=r"one for each KV head, shape \(2,\), but is \(3,\)"):
        ar.paged_attention(q, k, k, **STEP, v_scale=torch.ones(3))
    layer = ar.Attention(small(form="decode", kv_dtype="fp8_e4m3"), device="cpu")
    with pytest.raises(ar.AttentionError, match=r"A tensor as k_scale was passed.*'tensor_scales'"):
        layer(q, k, k, layer.plan(**STEP), k_scale=torch.ones(2))
    with ar.use(registry=registry(backend("floats", {"kv_dtypes": ["fp8_e4m3"]}, contract=3))):
        assert ar.paged_attention(q, k, k, **STEP, k_scale=0.5).eq(7).all()
        assert not ar.paged_attention(q, k, k, **STEP, k_scale=torch.tensor(0.5)).eq(7).any()


@pytest.fixture(params=["host", "device"])
def _either_way(request, monkeypatch):
    def unread(*arguments):
        with NoReading():
            write_cache._write_on_device(*arguments)

    if request.param == "device":
        monkeypatch.setattr(write_cache, "_write_on_host", unread)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("slots", [[5, -1, 0, 11], [-1, -9, 7, -1], [-1] * 4, [3, 2, 1, 0], []], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("order", CACHE_ORDERS)
def test_writing_changes_the_named_slots_alone(order, dtype, slots, device):
    layout = dataclasses.replace(ar.cache_layout(small(form="decode", page_size=4)), order=order, dtype=dtype)
    caches = [each.copy_(torch.randn(each.shape)) for each in layout.allocate(3, device)]
    expected, new = [each.float().cpu() for each in caches], torch.randint(-4, 5, (2, len(slots), 2, 8)).float()
    for cache, rows in zip(expected, new, strict=True):
        for slot, row in zip(slots, rows, strict=True):
            if slot >= 0:
                cache[slot // 4, slot % 4] = row
    ar.write_cache(*new.to(device).requires_grad_(), *caches, torch.tensor(slots, dtype=torch.int32, device=device))
    assert all(torch.equal(a.float().cpu(), b) and not a.requires_grad for a, b in zip(caches, expected, strict=True))


def test_on_a_device_a_slot_past_the_cache_is_skipped():
    cache = torch.zeros(2, 2, 1, 1)
    write_cache._write_on_device([(cache, torch.tensor([1.0, 2.0]).view(2, 1, 1))], torch.tensor([4, 1]), 2, 2)
    assert cache.flatten().tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float8_e4m3fn, 448), (torch.float8_e5m2, 57344)])
def test_an_fp8_cache_stores_the_value_over_its_scale_saturated(dtype, largest):
    k_cache, v_cache = torch.zeros(2, 1, 1, 2, 3).to(dtype)
    values = torch.tensor([[3.0, -60000, torch.inf]] * 2).half()[None]
    ar.write_cache(values, values, k_cache, v_cache, [0], k_scale=0.5, v_scale=torch.tensor([0.25, 0.125]))
    assert k_cache.float().flatten().tolist() == [6, -largest, largest] * 2
    assert v_cache.float()[0, 0, :, 0].tolist() == [12, 24]


KV, CACHE = torch.ones(2, 1, 12), torch.zeros(2, 4, 1, 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": [0, 8]}, r"slots\[1\] is 8, but the cache has only 2 pages of 4"),
        ({"slots": [0]}, "slots has 1 entries, but k has 2 tokens"),
        ({"slots": torch.zeros(2)}, "slots must be 1-D, of int32 or int64"),
        ({"k": KV[..., :8]}, "k must be"),
        ({"v": KV[:1]}, "may differ only in head size"),
        ({"v": KV.int()}, "v has dtype torch.int32"),
        ({"v": None}, "v_cache is no view of k_cache"),
        ({"v_cache": None}, "v_cache must be a torch.Tensor"),
        ({"v": KV[..., :8], "v_cache": CACHE[..., :8]}, "Pass v=None"),
        ({"v_scale": 2.0}, "only an fp8 cache has scales"),
        ({"v_cache": CACHE.to("meta")}, "v_cache is on meta"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(arguments, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.write_cache(**{"k": KV, "v": KV, "k_cache": CACHE, "v_cache": CACHE.clone(), "slots": [0, 1]} | arguments)
    assert not CACHE.any()


def paged(form="prefill", **fields):
    return ar.Attention(small(form=form, **{"page_size": 4} | fields), device="cpu")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), max_size=4), st.sampled_from([None, (1, 0)]))
def test_slots_are_those_of_each_requests_last_tokens_in_every_kind_of_plan(requests, window):
    layer, table = paged(window=window), torch.randperm(12).view(4, 3)[: len(requests)]
    q_lens, kv_lens = [q_len for q_len, _ in requests], [kv_len for _, kv_len in requests]
    expected = [
        int(row[at // 4]) * 4 + at % 4 if at >= 0 else -1
        for row, (q_len, kv_len) in zip(table, requests, strict=True)
        for at in range(kv_len - q_len, kv_len)
    ]
    step = {"page_table": table, "kv_lens": torch.tensor(kv_lens).int(), "cu_seqlens_q": offsets(q_lens)}
    graph = layer.graph_plan(4, 12, 36)
    fixed = graph.slots
    for bounds in ({}, {"max_q_len": 9, "max_kv_len": 12}):
        assert layer.plan(**step, **bounds).slots.tolist() == expected
        graph.update(**step, **bounds)
        assert fixed.tolist() == expected + [-1] * (36 - len(expected))
        graph.update(page_table=[], kv_lens=[])


def test_slots_in_decode_need_nothing_from_the_device():
    made = registry(backend("modern", {"features": ["causal", "cuda_graph"]}, contract=3))
    layer, other = (
        ar.Attention(small(form=each, page_size=4), "modern", "cpu", registry=made) for each in ("decode", "prefill")
    )
    step = {"page_table": torch.tensor([[3, 1], [2, 99]]), "kv_lens": torch.tensor([6, 3]).as_subclass(Elsewhere)}
    graph = layer.graph_plan(3, 8)
    with NoReading():
        found = layer.plan(**step, max_kv_len=8).slots, graph.slots
        graph.update(**step, max_kv_len=8)
    assert [each.tolist() for each in found] == [[5, 10], [5, 10, -1]]
    plan = other.plan(**step, cu_seqlens_q=torch.arange(3).as_subclass(Elsewhere), max_q_len=1, max_kv_len=8)
    with pytest.raises(ar.AttentionError, match="Pass cu_seqlens_q as a list"):
        _ = plan.slots


def test_slots_say_what_they_lack():
    with pytest.raises(ar.AttentionError, match="the spec a page_size"):
        _ = paged(page_size=None).plan(**STEP).slots
    with pytest.raises(ar.AttentionError, match="the varlen form has none"):
        _ = paged("varlen", page_size=None).plan(cu_seqlens_q=[0], cu_seqlens_k=[0]).slots


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["latent", "stacked"])
def test_a_step_that_writes_and_attends_compiles_whole(kind, compiler):
    torch._dynamo.reset()
    fields = LATENT if kind == "latent" else {"num_kv_heads": 1, "head_size": 12, "scale": 0.3}
    layer = paged(**fields | {"form": "prefill", "kv_dtype": "fp8_e4m3", "needs": ["tree", "tensor_scales"]})
    layout = dataclasses.replace(ar.cache_layout(layer), order="stacked_hnd" if kind == "stacked" else "nhd")
    (k_cache, v_cache), scale = (each.zero_() for each in layout.allocate(4, "cpu")), torch.tensor(0.5)

    def step(q, k, plan):
        ar.write_cache(k, None if kind == "latent" else k, k_cache, v_cache, plan.slots, k_scale=scale, v_scale=scale)
        return layer(q, k_cache, v_cache, plan, k_scale=scale, v_scale=scale)

    run = torch.compile(step, backend=compiler, fullgraph=True)
    for page, tree in enumerate(([-1, 0, 0], [-1, -1, 1, 0], [-1, -1])):
        q, k, count = torch.randn(len(tree), 2, 12), torch.randint(-3, 4, (1, len(tree), 1, 12)).float(), len(tree)
        lengths = {"kv_lens": [count], "cu_seqlens_q": [0, count], "tree": [tree]}
        out = run(q, k[0], layer.plan(page_table=[[page]], **lengths))
        expected = reference.paged_attention(q, k, k[..., : out.shape[-1]], [[0]], **lengths, scale=0.3)
        assert_matches(out, expected, torch.float32)
        assert torch.equal(k_cache[page, :count].float(), 2 * k[0])
