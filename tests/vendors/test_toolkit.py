"""What keeps a vendor kernel within its grid, its offsets and its workspace."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

import attn_registry as ar
from attn_registry._machine import detect, nvidia, software
from attn_registry._machine.gpus import Gpu
from attn_registry.toolkit import Call, addressable, dense_batch, run_in_slices
from attn_registry.toolkit._vendor import StreamLock
from imaginary import backend, registry, small


@pytest.mark.parametrize("form", ["dense", "varlen", "decode"])
@pytest.mark.parametrize(("size", "launches"), [(65_535, 1), (65_536, 2), (140_000, 3)])
def test_no_launch_is_larger_than_the_grid(form, size, launches):
    sizes = []

    def one_key_each(call):
        if form == "dense":
            sizes.append(len(call.q))
            return call.q + call.v, None
        sizes.append(call.batch.size)
        rows, keys = call.batch.device.cu_seqlens_q[:-1], call.batch.device.cu_seqlens_k[:-1]
        return torch.full_like(call.q, torch.nan).index_put((rows,), call.q[rows] + call.v[keys]), None

    q, v = torch.randn(2, size, 1, 1)
    call = Call(q, v, v, batch=None if form == "dense" else dense_batch(size, 1, 1, q.device))
    assert torch.equal(run_in_slices(one_key_each, call, form)[0], q + v)
    assert (len(sizes), sum(sizes), max(sizes) <= 65_535) == (launches, size, True)


def test_a_view_is_compacted_only_where_its_strides_pass_the_limit():
    def query(tokens):
        return torch.empty(tokens, 3, 40, 128, device="meta")[:, 0]

    assert not addressable("it", query(139_810), 2**31 - 1).is_contiguous()
    assert addressable("it", query(139_811), 2**31 - 1).is_contiguous()
    with pytest.raises(ar.AttentionError, match="it addresses at most 2,147,483,647 elements"):
        addressable("it", query(419_431), 2**31 - 1)


@pytest.mark.parametrize(("card", "name", "tokens"), [("mi300x", "fa", 419_431), ("a100", "flashinfer", 838_861)])
def test_a_call_past_the_offsets_goes_to_another_backend(card, name, tokens):
    spec = ar.Spec(num_heads=40, head_size=128, dtype="bf16")
    (declared,) = (each for each in ar.Registry().backends if each.name == name)
    platform = ar.load_platform(card)
    part = declared.variants[0] if declared.variants else declared
    setup = ar.Setup(spec=spec, platform=platform.filled({}, {each.name: each.assumed for each in part.facts}))
    (limit,) = (each for each in part.limits(setup) if isinstance(each, ar.CallLimit))
    assert [limit.exceeded(ar.Extent(q_lens=(n,), kv_lens=(9,))) for n in (tokens - 1, tokens)] == [False, True]


def test_a_limit_sees_the_strides_of_a_dense_call():
    limit = ar.CallLimit("offsets", "addresses 100 elements", lambda extent: (extent.max_offset or 0) >= 100)
    attn = ar.Attention(
        small(), "narrow/torch_sdpa", "cpu", registry=registry(backend("narrow", limits=lambda _: [limit]))
    )
    q = torch.zeros(1, 4, 3, 2, 8)[:, :, 0]
    compact = q.contiguous()
    assert [attn(compact, compact, v).unique().item() for v in (compact, q)] == [7, 0]


def test_a_workspace_makes_one_stream_wait_for_another(monkeypatch):
    waits, now = [], SimpleNamespace()
    first, second, side = (
        SimpleNamespace(name=name, wait_stream=lambda other, name=name: waits.append(name + other.name))
        for name in "abc"
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: now.stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: now.stream is side)
    now.stream = first
    lock = StreamLock(torch.device("cuda", 0))
    for now.stream in (first, second, second, side, first):
        with lock:
            assert not lock.acquire(blocking=False)
    assert (waits, lock.locked()) == (["ba", "ab"], False)


@pytest.mark.parametrize(("loaded", "usable"), [(13_000, True), (12_080, False)])
def test_forward_compatibility_libraries_count_as_the_driver(monkeypatch, loaded, usable):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
    def version(result):
        result[0] = loaded
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=version))
    monkeypatch.setattr(nvidia, "survey", lambda: nvidia.Survey([Gpu(name="H100", sm=90)], "12.8"))
    monkeypatch.setattr(detect, "torch_build", lambda: software.TorchBuild("2.13.0", "13.0"))
    *gpus, cpu = detect._detect.__wrapped__(False, ())
    assert [each.driver_cuda for each in gpus] == ["13.0"] * usable
    assert any("stops at 12.8" in each for each in cpu.remarks) is not usable
