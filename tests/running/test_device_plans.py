"""Plans with both bounds, whose tensors stay where they lie; and what host plans cost."""

import contextlib
import dataclasses
import tracemalloc

import pytest
import torch
from torch.overrides import TorchFunctionMode

import attn_registry as ar
from attn_backends import torch_sdpa
from attn_registry import reference
from attn_registry._batch import pages
from attn_registry.testing import check_call
from imaginary import Constant, backend, codes, registry, small
from problems import Draw, assert_matches

Q, (K, V) = torch.randn(2, 2, 8), torch.randn(2, 6, 4, 2, 8)
BOUNDS = {"max_q_len": 1, "max_kv_len": 8}
FORMS = ["varlen", "prefill", "decode"]


def step(form="decode"):
    if form == "varlen":
        return {"cu_seqlens_q": torch.tensor([0, 1, 2]).int(), "cu_seqlens_k": torch.tensor([0, 1, 2]).int()}
    paged = {"page_table": torch.tensor([[0, 1, 99], [2, -1, -1]]).int(), "kv_lens": torch.tensor([6, 3]).int()}
    return paged | ({"cu_seqlens_q": torch.tensor([0, 1, 2]).int()} if form == "prefill" else {})


def layer_on(name, form="decode", can=None, **fields):
    made = registry(backend("modern", {"features": ["causal", "cuda_graph"]} | (can or {}), **{"contract": 3} | fields))
    return ar.Attention(small(form=form, page_size=None if form == "varlen" else 4), name, "cpu", registry=made)


class NoReading(TorchFunctionMode):
    """Fails wherever values would have to come back from a device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reading = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__index__", "__array__", "nonzero"}
        assert function.__name__ not in reading, function
        return function(*args, **kwargs or {})


class Elsewhere(torch.Tensor):
    """To the host it lies on an accelerator, though on the layer's own device."""

    is_cpu = False


def test_the_guard_against_reading_catches_an_ordinary_plan():
    with NoReading(), pytest.raises(AssertionError, match="tolist"):
        layer_on("modern").plan(**step())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["modern", "torch_sdpa"])
def test_planning_reads_nothing(name, form):
    layer, given = layer_on(name, form), step(form)
    with NoReading():
        plan = layer.plan(**given, **BOUNDS)
    assert layer(Q, *((Q, Q) if form == "varlen" else (K, V)), plan).shape == Q.shape


@pytest.mark.parametrize("form", FORMS)
def test_the_kernel_gets_the_callers_own_tensors_and_a_graph_plan_copies_them_unread(form):
    layer, given, keys = layer_on("modern", form), step(form), (Q, Q) if form == "varlen" else (K, V)
    with NoReading():
        layer(Q, *keys, layer.plan(**given, **BOUNDS))
    batch = layer._bound().chosen.kernel.calls[-1].batch
    assert all(getattr(batch.device, name) is tensor for name, tensor in given.items())
    assert (batch.device_plan, batch.has_host_lengths, batch.size, batch.max_kv_len) == (True, False, 2, 8)

    plan = layer.graph_plan(3, 12, 3)
    addresses = [each.data_ptr() for each in vars(plan.indices).values()]
    with NoReading():
        plan.update(**given, **BOUNDS)
    assert [each.data_ptr() for each in vars(plan.indices).values()] == addresses
    assert plan.indices.kv_lens.tolist() == ([1, 1, 0] if form == "varlen" else [6, 3, 0])
    assert plan.indices.cu_seqlens_q.tolist() == [0, 1, 2, 3 if form == "decode" else 2]


def test_an_update_from_the_host_clears_what_one_from_the_device_left():
    plan = layer_on("modern").graph_plan(2, 12)
    plan.update(**step(), max_kv_len=12)
    plan.update(page_table=[[5]], kv_lens=[2])
    assert plan.indices.page_table.tolist() == [[5, 0, 0], [0, 0, 0]]


def test_a_kernel_that_loads_unused_slots_gets_a_table_without_wild_entries():
    layer = layer_on("modern", can={"needs_zeroed": True})
    with NoReading():
        layer(Q, K, V, layer.plan(**step(), max_kv_len=12))
    assert layer._bound().chosen.kernel.calls[-1].batch.device.page_table.tolist() == [[0, 1, 0], [2, 0, 0]]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(25))
def test_random_problems_match_the_reference(form, seed, device):
    draw = Draw(seed, device, lengths=(0, 1, 2, 17, 70))
    q, k, v, *indices = draw.arguments(form)
    names = ["cu_seqlens_q", "cu_seqlens_k"] if form == "varlen" else ["page_table", "kv_lens", "cu_seqlens_q"]
    given = {name: each for name, each in zip(names, indices, strict=True) if each is not None}
    # The table lies on the device, and the lengths on the host, where torch_sdpa needs them.
    given = {name: torch.as_tensor(each).to(device if name == "page_table" else "cpu") for name, each in given.items()}
    call = {name: draw.options.pop(name, 1.0) for name in ("sinks", "alibi_slopes", "k_scale", "v_scale")}
    sizes = {"num_heads": draw.heads, "num_kv_heads": draw.kv_heads, "head_size": draw.size, "head_size_v": draw.size_v}
    spec = ar.Spec(form=form, dtype=q.dtype, kv_dtype=k.dtype, needs=["sinks", "alibi"], **sizes, **draw.options)
    layer = ar.Attention(spec, "torch_sdpa", device)
    out = layer(q, k, v, layer.plan(**given, max_q_len=90, max_kv_len=800), **call)
    function = reference.varlen_attention if form == "varlen" else reference.paged_attention
    call = {name: each for name, each in call.items() if not isinstance(each, float) or spec.paged}
    assert_matches(out, function(q, k, v, *indices, **draw.options, **call), draw.dtype)


@pytest.mark.parametrize("fields", [{}, {"window": (20, 0), "needs": "cuda_graph"}, {"chunk": 24, "needs": "lse"}])
def test_torch_sdpa_decodes_without_host_lengths_as_on_a_gpu(fields):
    (declared,) = torch_sdpa.attention_backends()
    as_on_gpu = dataclasses.replace(declared.capabilities[-1], hardware=())
    made = registry(dataclasses.replace(declared, name="as_on_gpu", aliases=(), capabilities=[as_on_gpu]))
    layer = ar.Attention(small(form="decode", page_size=3, **fields), "as_on_gpu", "cpu", registry=made)
    layer._bound().chosen.kernel.captures = True
    check_call(layer, [1] * 4, [17, 0, 300, 1], device_plan=True)


@pytest.mark.parametrize("form", ["prefill", "decode"])
@pytest.mark.parametrize("page", [-1, 6])
def test_torch_sdpa_refuses_a_wild_page_on_a_cpu(form, page):
    layer, given = layer_on("torch_sdpa", form), step(form)
    given["page_table"][0, 1] = page
    given |= {"cu_seqlens_q": torch.tensor([0, 2, 2])} if form == "prefill" else {}
    with pytest.raises(ar.AttentionError, match=f"reads page {page} of page_table, but the cache has pages 0 to 5"):
        layer(Q, K, V, layer.plan(**given, max_q_len=2, max_kv_len=8))


class TestHostLengths:
    def test_lengths_on_the_host_serve_a_backend_that_needs_them(self):
        layer, table = layer_on("modern", can={"needs_host_lengths": True}), step()["page_table"].as_subclass(Elsewhere)
        layer(Q, K, V, layer.plan(page_table=table, kv_lens=[6, 3], **BOUNDS))
        batch = layer._bound().chosen.kernel.calls[-1].batch
        assert (batch.kv_lens, batch.host.cu_seqlens_k.tolist()) == ((6, 3), [0, 6, 9])
        assert batch.device.page_table is table

    @pytest.mark.parametrize(
        ("fields", "moved", "message"),
        [
            ({"can": {"needs_host_lengths": True}}, "kv_lens", "modern needs the lengths on the host.*'device_plan'"),
            ({"contract": 2}, "page_table", "written for contract 2, which has no device plans"),
        ],
    )
    def test_nothing_is_read_back_in_silence(self, fields, moved, message):
        layer, given = layer_on("modern", **fields), step()
        with pytest.raises(ar.AttentionError, match=message):
            layer(Q, K, V, layer.plan(**given | {moved: given[moved].as_subclass(Elsewhere)}, **BOUNDS))

    def test_the_need_rules_such_backends_out_at_start_up(self):
        spec = ar.Spec(form="prefill", num_heads=8, head_size=128, dtype="bfloat16", page_size=16)
        usual, strict = (ar.select(each, platform="a100") for each in (spec, spec.replace(needs="device_plan")))
        assert (usual.pin, "host_lengths" in [note.code for note in usual.notes]) == ("flashinfer", True)
        assert (strict.pin, codes(strict, "flashinfer"), codes(strict, "torch_sdpa")) == ("fa3", *[["device_plan"]] * 2)
        assert ar.select(spec.replace(needs="device_plan"), platform="cpu").pin == "torch_sdpa"

    def test_a_kernel_that_reads_them_undeclared_is_told(self):
        class Counting(Constant):
            def plan(self, batch):
                return sum(batch.kv_lens)

        with pytest.raises(ar.PluginError, match="needs_host_lengths=True"):
            layer_on("modern", build=Counting).plan(**step(), **BOUNDS)

    def test_a_call_limit_is_told_that_it_sees_bounds(self):
        seen = []
        layer = layer_on("modern", limits=lambda _: [ar.CallLimit("any", "takes any", seen.append)])
        layer.plan(**step(), **BOUNDS)
        assert (seen[0].kv_lens, seen[0].bounds_only) == ((8, 8), True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_kv_len": None}, "needs both max_q_len and max_kv_len"),
        ({"max_kv_len": torch.tensor(8)}, "max_kv_len must be a whole number"),
        ({"kv_lens": torch.tensor([6])}, "page_table has 2 rows, but kv_lens has 1"),
        ({"kv_lens": torch.tensor([6.0, 3.0])}, "kv_lens must be 1-D, of int32 or int64"),
        ({"cu_seqlens_q": torch.tensor([0, 1])}, "cu_seqlens_q describes 1 sequences"),
        ({"kv_lens": [9, 3]}, "max_kv_len is 8, but a sequence has 9"),
        ({"kv_lens": [13, 3], "max_kv_len": 16}, r"kv_lens\[0\] is 13, which takes 4 pages"),
        ({"page_table": [[0, 1], [-1]]}, r"page_table\[1, 0\] is -1"),
        ({"page_table": [[0], [1]], "kv_lens": torch.ones(2).int().as_subclass(Elsewhere)}, "lengths on the host"),
    ],
)
def test_what_the_host_can_see_is_still_checked(changes, message):
    with pytest.raises(ar.AttentionError, match=message):
        layer_on("modern").plan(**step() | BOUNDS | changes)


def test_a_compiled_layer_takes_a_device_plan():
    layer = layer_on("torch_sdpa")
    out = torch.compile(layer, backend="aot_eager", fullgraph=True)(Q, K, V, layer.plan(**step(), **BOUNDS))
    assert_matches(out, reference.paged_attention(Q, K, V, **step()), Q.dtype)


@pytest.mark.parametrize("graph", [False, True])
def test_a_host_plan_allocates_by_its_entries(graph):
    """The table has 33 million cells, and 135,100 entries."""
    lengths = [130_000] + [20] * 255
    given = {"page_table": [list(range(length)) for length in lengths], "kv_lens": lengths}
    layer = ar.Attention(small(form="decode", page_size=1), "torch_sdpa", "cpu")
    fixed = layer.graph_plan(256, 130_000) if graph else None
    with torch.profiler.profile(profile_memory=True) as profile, contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        plan = fixed.update(**given) or fixed if graph else layer.plan(**given)
        in_python = tracemalloc.get_traced_memory()[1]
    assert in_python + sum(max(0, each.self_cpu_memory_usage) for each in profile.events()) < 30e6
    q, k = torch.randn(256, 2, 8), torch.randn(130_000, 1, 2, 8)
    expected = reference.paged_attention(q[:2], k, k, given["page_table"][:2], lengths[:2])
    assert_matches(layer(q, k, k, plan)[:2], expected, q.dtype)


def test_a_sparse_table_is_scattered_on_the_device(monkeypatch):
    monkeypatch.setattr(pages, "_LARGE_TABLE", 0)
    monkeypatch.setattr(pages, "sent_to", lambda device, values: sent.append(values.numel()) or values)
    sent, rows = [], pages.read_rows([[7, 8, 9], [], [5]], [6, 0, 1], 2)
    host, device = pages.ReachedPages.of(rows, [1] * 3, [6, 0, 1], ar.Pattern(2, 0), None, 2).tables(
        9, torch.device("cuda")
    )
    assert host.tolist() == device.tolist() == [[0, 8, 9] + [0] * 6, [0] * 9, [5] + [0] * 8]
    assert sent == [6]
