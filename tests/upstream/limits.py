"""Calls at the edges of the vendor kernels: their grids, offsets, workspaces and buffers. They run under pretend.py."""

import math
import tempfile

import pytest
import torch

import arithmetic
import attn_registry as ar
import pretend
from attn_registry import reference, toolkit
from attn_registry.testing import check_call, sample_call
from pretend import layer

DEEPSEEK = {"latent": True, "num_kv_heads": 1, "head_size": 576, "head_size_v": 512, "scale": 0.07, "dtype": "bfloat16"}


def bound_kernel(attn):
    return attn._bound().chosen.kernel


def close(found, expected):
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=0)


def large_batches(name, forms, **fields):
    """With room for 8 blocks in place of 65,535, since the stand-ins take a millisecond for each sequence."""
    (most,) = defaults = toolkit.run_in_slices.__defaults__
    grid = arithmetic.GRID
    assert most <= grid
    arithmetic.GRID, toolkit.run_in_slices.__defaults__ = 8, (8,)
    for form in forms.split():
        paged = form in ("prefill", "decode")
        needs = [each for each in fields.get("needs", ()) if each != "grad" or not paged]
        attn = layer(name, **fields | {"form": form, "causal": True, "needs": needs})
        if hasattr(kernel := bound_kernel(attn), "most_requests"):
            kernel.most_requests = math.floor(kernel.most_requests / grid * 8.5)
        q_lens = [3] * 19 if form == "dense" else [1] * 19 if form == "decode" else [at % 4 for at in range(19)]
        check_call(attn, q_lens, [5] * 19 if form == "dense" else [at * 3 % 7 for at in range(19)])
    arithmetic.GRID, toolkit.run_in_slices.__defaults__ = grid, defaults


def wide_views(name, bits, **fields):
    """q, k and v from one buffer, whose three tokens lie further apart than the offsets reach. Its file is sparse."""
    with tempfile.NamedTemporaryFile() as file:
        buffer = torch.from_file(file.name, shared=True, size=2**bits + 768, dtype=torch.float16)
        fused = buffer.as_strided((3, 12, 64), (2 ** (bits - 1), 64, 1)).normal_()
        q, k, v = fused.split(4, 1)
        expected = reference.attention(q[None], k[None], v[None])[0]
        close(layer(name, num_kv_heads=4, **fields)(q[None], k[None], v[None]), expected)
        attn = layer(name, form="varlen", num_kv_heads=4, **fields)
        close(attn(q, k, v, attn.plan(cu_seqlens_q=[0, 3], cu_seqlens_k=[0, 3])), expected[0])


def padding_of_a_varlen_graph(name):
    attn = layer(name, form="varlen", needs="cuda_graph")
    sample, plan = sample_call(attn, [4, 5], [4, 5]), attn.graph_plan(2, 16, 16)
    plan.update(**sample.step)
    padded = (torch.cat([each, each[:7] * torch.nan]) for each in (sample.q, sample.k, sample.v))
    close(attn(*padded, plan)[:9], reference.varlen_attention(sample.q, sample.k, sample.v, **sample.step)[0])


def fa2_rows_without_keys(name):
    prefill = layer(name, form="prefill", page_size=256, needs=["lse", "cuda_graph"])
    check_call(prefill, [90, 2, 70], [100, 0, 3])
    check_call(layer(name, form="prefill", page_size=256), [90, 2], [100, 0], device_plan=True)
    check_call(layer(name, form="decode", page_size=256, needs=["lse", "cuda_graph"]), [1] * 4, [300, 0, 4, 0])


def fa2_after_2_8_3():
    """Its kvcache call then reads a length back, so a graph takes the varlen call."""
    later = pretend.platform.replace(packages={"flash-attn": "2.8.4"})
    pretend.shared.device_platform = lambda _: later
    from flash_attn import flash_attn_interface

    del flash_attn_interface.flash_attn_with_kvcache
    attn = layer("fa2", form="decode", page_size=256, needs=["cuda_graph", "lse"], scale=0.1)
    sample, plan = sample_call(attn, [1] * 4, [300, 0, 4, 0]), attn.graph_plan(4, 512)
    plan.update(**sample.step)
    expected = reference.paged_attention(sample.q, sample.k, sample.v, **sample.step, scale=0.1)
    for pair in zip(attn(sample.q, sample.k, sample.v, plan, return_lse=True), expected, strict=True):
        close(*pair)


def fa3_splits_within_what_warmup_shows():
    attn = layer("fa3", form="decode", page_size=64, num_heads=128, num_kv_heads=1, head_size=256, needs="cuda_graph")
    with torch.profiler.profile(profile_memory=True) as profile:
        attn.warmup()
    shown = max(event.cpu_memory_usage for event in profile.events())
    sample, plan = sample_call(attn, [1] * 32, [2] * 32), attn.graph_plan(32, 32_768)
    plan.update(**sample.step)
    attn(sample.q, sample.k, sample.v, plan)
    assert shown / 2 < pretend.fake.allocated[-1] <= shown


def sinks_of_a_fork(name):
    """The kernel takes them in bfloat16. Any others, and those of too many heads, go in through the LSE."""
    for heads, dtype, in_kernel in [(4, torch.bfloat16, True), (4, torch.float32, False), (96, torch.bfloat16, False)]:
        attn = layer(name, form="prefill", page_size=16, num_heads=heads, dtype="bfloat16", needs="sinks")
        sample = sample_call(attn, [5, 3], [9, 1])
        sinks = sample.options["sinks"].to(dtype)
        found = attn(sample.q, sample.k, sample.v, attn.plan(**sample.step), sinks=sinks)
        close(found, reference.paged_attention(sample.q, sample.k, sample.v, **sample.step, sinks=sinks)[0])
        assert (pretend.fake.sinks_given[-1] is not None) is in_kernel


def gradient_through_the_lse_alone():
    attn = layer("fa4", needs=["grad", "lse"])
    sample = sample_call(attn, [9], [20])
    (found,) = torch.autograd.grad(attn(sample.q, sample.k, sample.v, return_lse=True)[1].sum(), sample.q)
    (expected,) = torch.autograd.grad(reference.attention(sample.q, sample.k, sample.v)[1].sum(), sample.q)
    close(found, expected.double())


def fa4_warms_up_other_lengths():
    fake = pretend.fake
    fake.computing = False
    for fields, shapes in [
        ({"needs": "grad"}, [(1, 1, 900), (2, 50, 438), (4, 700, 700)]),
        ({"form": "prefill", "page_size": 128}, [(1, 1, 9000), (200, 1, 300), (3, 50, 438), (2, 700, 3000)]),
    ]:
        attn = layer("fa4", num_heads=8, head_size=128, dtype="bfloat16", causal=True, **fields)
        attn.warmup()
        warm = set(fake.wanted)
        for size, q_len, kv_len in shapes:
            sample = sample_call(attn, [q_len] * size, [kv_len] * size)
            out = attn(sample.q, sample.k, sample.v, attn.plan(**sample.step))
            if out.requires_grad:
                out.backward(torch.zeros_like(out))
        assert fake.wanted == warm
    fake.computing = True


def flashinfer_plans_in_a_row():
    """The device never catches up here, so each plan that does not wait overwrites the one before."""
    for fields in ({}, DEEPSEEK):
        attn = layer("flashinfer", form="decode", page_size=16, needs="cuda_graph", **fields)
        step, graph = sample_call(attn, [1, 1], [40, 7]).step, attn.graph_plan(2, 64)
        for _ in range(3):
            attn.plan(**step)
            graph.update(**step)


def flashinfer_workspace():
    """Graph plans, against upstream's own scheduler. The default would not hold the first."""
    import scheduler

    taken, real = [], scheduler.build()
    pretend.fake.scheduler = lambda arguments: taken.append(real(arguments)) or taken[-1]
    heads = {"num_heads": 32, "num_kv_heads": 32, "head_size": 128, "page_size": 16, "needs": "cuda_graph"}
    layer("flashinfer", form="prefill", **heads).graph_plan(256, 4096, 2048)
    assert 384 << 20 < taken[-1] < 768 << 20

    small = {"flashinfer": {"workspace_mib": 32}}
    for kv_heads, size, batch, tokens in [(8, 128, 200, 900), (1, 256, 3, 1500), (32, 64, 64, 10), (4, 512, 9, 600)]:
        fields = heads | {"num_kv_heads": kv_heads, "head_size": size}
        layer("flashinfer", small, form="prefill", **fields).graph_plan(batch, 4096, tokens)
        layer("flashinfer", small, form="decode", **fields).graph_plan(batch, 4096)
        layer("flashinfer", small, form="prefill", **fields).plan(page_table=[[0] * 4096], kv_lens=[65_536])
    pretend.fake.scheduler = None


def flashinfer_on_hopper():
    """Long 16-bit queries go to its FlashAttention-3 kernels, which warmup() has built."""
    called = pretend.fake.last_call

    def ran(attn, *lengths):
        called.clear()
        check_call(attn, *lengths)
        return any("SM90Run" in name for name in called)

    prefill = layer("flashinfer", form="prefill", page_size=16)
    called.clear()
    prefill.warmup()
    assert {"BatchPrefillWithKVCacheSM90Plan", "BatchPrefillWithKVCachePlan"} <= called.keys()
    assert (ran(prefill, [70, 1], [90, 5]), ran(prefill, [64, 1], [90, 5])) == (True, False)
    assert ran(layer("flashinfer", form="varlen", head_size=192, head_size_v=128), [70], [90])
    assert not ran(layer("flashinfer", form="prefill", page_size=16, kv_dtype="fp8_e4m3"), [70], [90])

    sample = sample_call(prefill, [70], [90])
    v = sample.v.transpose(1, 2).contiguous().transpose(1, 2)
    expected, _ = reference.paged_attention(sample.q, sample.k, v, **sample.step)
    close(prefill(sample.q, sample.k, v, prefill.plan(**sample.step)), expected)


def one_gpu_in_a_process(name, **fields):
    layer(name, form="decode", **fields)
    pretend.shared.device_platform = lambda _: pretend.platform.replace(index=1)
    with pytest.raises(ar.AttentionError, match="Start a process for each GPU"):
        layer(name, form="decode", scale=0.3, **fields)
    pretend.shared.device_platform = lambda _: pretend.platform
