"""What the conformance kit does not reach. test_kernels.py runs this file, with the interpreter on or off."""

import dataclasses
import itertools
import json
import os

import pytest
import torch
from triton.runtime.errors import OutOfResources

import attn_registry as ar
from attn_backends.triton import launch, sharing, tiles
from attn_registry import reference
from attn_registry.testing import check_call
from attn_registry.toolkit import Call
from problems import Draw, assert_gradients_match, assert_matches, check, offsets
from test_spans_trees_keys import CALLS, draw_patterns
from watching import Watch

DEVICE = os.environ["KERNEL_DEVICE"]
CACHED = ("prefill", "decode")
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="is about the interpreter")


def layer(options=None, **fields):
    spec = ar.Spec(**{"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "dtype": "float32"} | fields)
    # A registry of its own, so that no kernel remembers the tiles of another test.
    return ar.Attention(spec, "triton", DEVICE, backend_options={"triton": options or {}}, registry=ar.Registry())


def all_tiles(rows, keys):
    return dict.fromkeys(tiles.ROLES, (rows, keys, 4, 1))


@pytest.fixture
def eager_splits(monkeypatch):
    """As on a card far larger than the problem."""
    monkeypatch.setattr(sharing.Sharing, "of", lambda spec, tile, _: sharing.Sharing(spec, tile.rows, 48, 20))


@pytest.fixture
def watch(monkeypatch):
    if DEVICE != "cpu":
        pytest.skip("only the interpreter shows its addresses")
    return Watch(monkeypatch)


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
@pytest.mark.parametrize("seed", range(20))
def test_random_problems(form, seed):
    draw = Draw(seed, DEVICE, lengths=(0, 1, 2, 7, 17, 70, 150), sizes=(1, 8, 12, 16, 40))
    draw.dtype = draw.pick(torch.float32, torch.float16, torch.float16 if DEVICE == "cpu" else torch.bfloat16)
    check(draw, form, grad=form in ("dense", "varlen"), backend="triton", bias_grad=False)


@pytest.mark.parametrize(("rows", "keys"), [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize("window", [(70, 0), (50, 45), (None, 3), (0, 0)])
def test_inner_blocks_between_two_edges(rows, keys, window):
    attn = layer(
        all_tiles(rows, keys), form="varlen", num_heads=3, num_kv_heads=1, window=window, needs=["grad", "lse"]
    )
    check_call(attn, [45, 0, 70], [140, 3, 50])


@pytest.mark.parametrize(("rows", "keys"), [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize(("chunk", "causal"), [(64, True), (50, False)])
def test_inner_blocks_of_chunks(rows, keys, chunk, causal):
    attn = layer(
        all_tiles(rows, keys),
        form="varlen",
        num_heads=3,
        num_kv_heads=1,
        chunk=chunk,
        causal=causal,
        needs=["grad", "lse"],
    )
    check_call(attn, [75, 0, 70], [140, 3, 50])


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize("seed", range(12))
def test_random_patterns_in_small_tiles_and_many_splits(form, seed, eager_splits):
    draw = Draw(seed, DEVICE, lengths=(0, 1, 2, 7, 17, 40, 70))
    draw.dtype = draw.pick(torch.float32, torch.float16)
    draw.kv_heads, draw.heads = draw.pick((1, 1), (1, 3), (2, 2))
    for name in ("sinks", "alibi_slopes"):
        draw.options[name] = draw.maybe(torch.rand(draw.heads, device=DEVICE) / 4, 0.3)
    arguments = draw.arguments(form)
    options = draw.options | draw_patterns(draw, form, arguments)
    trains = form in ("dense", "varlen") and "key_indices" not in options
    leaves = [each.requires_grad_() for each in arguments[:3] if trains]
    with ar.use(backend_options={"triton": all_tiles(16, 16)}, registry=ar.Registry()):
        result = getattr(ar, CALLS[form])(*arguments, **options, return_lse=True, backend="triton")
    expected = getattr(reference, CALLS[form])(*arguments, **options)
    assert_matches(result, expected, draw.dtype)
    if leaves:
        assert_gradients_match(result, expected, leaves, draw.dtype)


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_short_queries_split_their_keys(form, watch):
    attn = layer(form=form, causal=True, needs=["lse", "sinks"], **{"page_size": 16} if form in CACHED else {})
    check_call(attn, [1 if form == "decode" else 3], [700])
    assert [name for name, _ in watch.launches] == ["attend", "merge"]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_graph_plan_shares_out_each_step_anew(on_device):
    attn = layer(form="prefill", page_size=64, needs="cuda_graph")
    q, (k, v) = torch.randn(8, 4, 16, device=DEVICE), torch.randn(2, 16, 64, 2, 16, device=DEVICE)
    plan, table = attn.graph_plan(3, 1024, 8), torch.stack([torch.randperm(16) for _ in range(3)])
    for kv_lens, q_lens, splits in [([9, 1000, 0], [2, 3, 0], [1, 7, 1]), ([520, 5, 300], [1, 5, 2], [4, 1, 2])]:
        step = {"page_table": table, "kv_lens": torch.tensor(kv_lens), "cu_seqlens_q": torch.tensor(offsets(q_lens))}
        bounds = {"max_q_len": 6, "max_kv_len": 1024} if on_device else {}
        plan.update(**{name: each.to(DEVICE if on_device else "cpu") for name, each in step.items()}, **bounds)
        used = sum(q_lens)
        assert_matches(attn(q, k, v, plan)[:used], reference.paged_attention(q[:used], k, v, **step), torch.float32)
        ((shares, _),) = next(iter(plan._steps.values())).state.shares._tables.values()
        assert DEVICE != "cpu" or shares[:-1, -1].tolist() == splits


@pytest.mark.parametrize("form", ["dense", "varlen"])
def test_a_grid_that_is_folded_into_rows(form, monkeypatch, eager_splits):
    monkeypatch.setattr(launch, "GRID_WIDTH", 5)
    check_call(layer(all_tiles(16, 16), form=form, num_heads=3, num_kv_heads=3, needs="grad"), [17] * 3, [50] * 3)


@pytest.mark.parametrize("together", [1, 2, 4])
def test_any_number_of_heads_may_take_turns(together):
    attn = layer(all_tiles(16, 16), num_heads=5, num_kv_heads=5, causal=True, needs="grad")
    attn._bound().chosen.kernel._card.l2_bytes = together * 2 * (33 * 32 * 2)
    check_call(attn, [33], [33])


@pytest.mark.parametrize(
    ("form", "size", "described"), [("dense", 24, 1), ("varlen", 16, 1), ("prefill", 16, 1), ("dense", 12, 0)]
)
def test_descriptors_keep_out_what_lies_beside_the_keys(form, size, described, watch):
    """The kit's strided inputs and unused slots hold NaN. Rows of 24 bytes cannot be described."""
    paged = {"page_size": 128} if form == "prefill" else {}
    attn = layer(form=form, dtype="float16", head_size=size, window=(150, 0), **paged)
    check_call(attn, [40, 40], [230, 230 if form == "dense" else 70])
    assert (watch.launches[0][1][-2] is not None) == described


def test_each_latent_row_is_read_once_for_all_heads(watch):
    attn = layer(form="decode", latent=True, num_heads=64, num_kv_heads=1, head_size=576, head_size_v=512, scale=0.05)
    q, cache, table = torch.randn(1, 64, 576), torch.randn(8, 64, 1, 576), [list(range(8))]
    out = attn(q, cache, cache[..., :512], attn.plan(page_table=table, kv_lens=[512]))
    assert_matches(out, reference.paged_attention(q, cache, cache[..., :512], table, [512], scale=0.05), torch.float32)
    assert watch.reads_of(cache).eq(1).all()


@pytest.mark.parametrize(("size", "size_v"), [(288, 256), (512, 512), (40, 8)])
def test_other_latent_shapes(size, size_v):
    fields = {"latent": True, "head_size": size, "head_size_v": size_v, "scale": 0.05, "kv_dtype": "fp8_e4m3"}
    check_call(layer(form="prefill", page_size=3, needs="tensor_scales", **fields), [20, 1], [70, 9], strided=True)


def test_only_the_selected_keys_are_read(watch):
    q, (k, v), indices = torch.randn(1, 1, 4, 16), torch.randn(2, 1, 5000, 2, 16), torch.tensor([[[4321, -1, 7]]])
    ar.attention(q, k, v, key_indices=indices, backend="triton")
    assert watch.reads_of(k)[0, :, 0, 0].nonzero().flatten().tolist() == [7, 4321]


def test_spans_skip_the_blocks_that_they_leave_hidden(watch):
    attn = layer(all_tiles(16, 16), num_heads=1, num_kv_heads=1, causal=True, window=(0, 0), needs="spans")
    q, k, v = torch.randn(3, 1, 128, 1, 16)
    attn(q, k, v, attn.plan(spans=[[(32, 80)]]))
    assert watch.reads_of(k)[0, ::16, 0, 0].tolist() == [1, 1, 3, 3, 3, 1, 1, 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["varlen", "prefill", "decode"])
@pytest.mark.parametrize("seed", range(12))
def test_wild_values_on_the_device_cause_no_stray_access(form, seed, watch, eager_splits):
    draw = Draw(seed)
    needs = {"varlen": ["grad", "spans"], "prefill": ["spans", "tree"], "decode": []}[form]
    needs += ["selected_keys"] * (form != "varlen" and seed % 3 == 0)
    attn = layer(form=form, causal=True, window=draw.maybe((9, 0), 0.3), needs=needs, dtype="float16")
    kernel = attn._bound().chosen.kernel
    q, (k, v) = torch.randn(3 if form == "decode" else 12, 4, 16), torch.randn(2, 3, 64, 2, 16)
    q, k, v = q.half(), *(each.half().flatten(0, int(form == "varlen")) for each in (k, v))

    def wild(*shape):
        values = [draw.pick(-(2**31), -1, 0, 2, 4, 9, 150, 2**31 - 1) for _ in range(torch.Size(shape).numel())]
        return torch.tensor(values, dtype=torch.int32).view(shape)

    step = (
        {"cu_seqlens_k": [0, 60, 120, 192]}
        if form == "varlen"
        else {"page_table": [[0, 1, 2]] * 3, "kv_lens": [150] * 3}
    )
    step |= {} if form == "decode" else {"cu_seqlens_q": [0, 4, 8, 12], "spans": [[(3, 58)], [], []]}
    step |= {"tree": [None, [-1, 0, 0, 1], None]} if form == "prefill" else {}
    plan, options = (
        attn.plan(**step),
        {"key_indices": torch.arange(50).repeat(len(q), 1)} if "selected_keys" in needs else {},
    )
    attn(q, k, v, plan, **options)
    # The host would refuse these on a CPU, so they go to the kernel as they would arrive from a device plan.
    batch = next(iter(plan._steps.values())).batch
    spoilt = {name: wild(*each.shape) for name, each in vars(batch.device).items() if draw.chance(0.7)}
    batch = dataclasses.replace(batch, device=dataclasses.replace(batch.device, **spoilt), fixed=True)
    options = {name: wild(*each.shape) for name, each in options.items()}
    out, _ = kernel.run(
        Call(q.requires_grad_(form == "varlen"), k, v, **options, batch=batch, state=kernel.plan(batch))
    )
    if out.requires_grad:
        out.sum().backward()
    assert len(watch.launches) >= 2


def weights_with_dropout(q, k, share, **options):
    """With V the identity, the output is the weights."""
    v = torch.eye(k.shape[1], device=DEVICE)[None, :, None].expand(len(k), -1, k.shape[2], -1)
    return ar.attention(q, k, v, dropout=share, backend="triton", **options).transpose(1, 2)


def test_dropout_is_independent_across_keys_rows_and_calls():
    torch.manual_seed(0)
    q = torch.zeros(2, 128, 2, 16, device=DEVICE)
    kept = torch.stack([weights_with_dropout(q, q, 0.3) for _ in range(2)]).cpu() * 128 * 0.7
    torch.testing.assert_close(kept, kept.round())
    centred = (kept - 0.7) / (0.3 * 0.7) ** 0.5
    shifts = [(1, axis) for axis in range(5)] + [(step, 4) for step in (2, 3, 4, 8, 16, 32, 64)]
    for products in (centred, *(centred * centred.roll(*each) for each in shifts)):
        assert abs(products.mean()) < 5 * (2 / kept.numel()) ** 0.5
    # The counts that each row keeps spread as a binomial's do.
    assert 0.85 < centred.sum(-1).var() / 128 < 1.15


def test_gradients_with_dropout_are_those_of_the_weights_that_were_kept(eager_splits):
    q, k, v = (
        torch.randn(2, length, heads, 16, device=DEVICE, requires_grad=True)
        for length, heads in ((20, 4), (70, 2), (70, 2))
    )
    options = {"causal": True, "sinks": torch.randn(4, device=DEVICE, requires_grad=True)}
    torch.manual_seed(1)
    kept = weights_with_dropout(q, k, 0.4, **options).detach().cpu() != 0
    torch.manual_seed(1)
    result = ar.attention(q, k, v, dropout=0.4, return_lse=True, backend="triton", **options)
    weights, lse = reference.attention(q, k, torch.eye(70)[None, :, None].expand(2, -1, 2, -1), **options)
    out = torch.einsum(
        "bqhk,bhqk,bkhd->bqhd", weights, kept / torch.tensor(0.6).double(), v.cpu().double().repeat_interleave(2, 2)
    )
    assert_matches(result, (out, lse), torch.float32)
    assert_gradients_match(result, (out, lse), [q, k, v, options["sinks"]], torch.float32)


def test_tune_searches_tiles_and_a_layer_gets_the_winners(tmp_path):
    spec = ar.Spec(form="decode", num_heads=1, head_size=16, dtype="float16", page_size=16)
    with ar.use(measurements=tmp_path / "m.json"):
        (run,) = ar.tune(spec, 1, 40, backend="triton", device=DEVICE, rounds=3, search=True).measurements
        options = ar.Attention(spec, "triton", DEVICE)._bound().chosen.kernel.setup.options
    (timing,) = run.timings
    assert (timing.status, timing.searched) == ("ok", ("short_tile", "interleave_heads"))
    assert all(json.dumps(options[name]) == timing.software[f"option {name}"] for name in timing.searched)


def test_hidden_blocks_are_skipped():
    """NaN in keys that a whole tile cannot see would spoil it, if they were loaded and masked."""
    q, k, v = (torch.randn(1, length, 1, 16, device=DEVICE) for length in (8, 600, 600))
    expected = reference.attention(q, k, v, causal=True, window=(40, 0))
    k[:, : 600 - 8 - 40] = v[:, : 600 - 8 - 40] = torch.nan
    assert_matches(ar.attention(q, k, v, causal=True, window=(40, 0), backend="triton"), expected, torch.float32)


@pytest.mark.parametrize("window", [None, (1000, 0)])
def test_decode_over_many_splits_with_a_group_of_two_tiles(window):
    attn = layer(form="decode", num_heads=35, num_kv_heads=1, page_size=7, window=window, needs=["sinks", "lse"])
    attn._bound().chosen.kernel._card.processors = 64
    check_call(attn, [1, 1, 1], [2500, 0, 130])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("native", [False, True])
def test_every_finite_fp8_value_is_read_exactly(dtype, native):
    v = torch.arange(256, dtype=torch.uint8).view(dtype)
    v = v.float().nan_to_num(0, 0, 0).to(DEVICE, dtype).view(1, 1, 1, 256)
    attn = layer(form="decode", num_heads=1, num_kv_heads=1, head_size=256, kv_dtype=dtype)
    arguments = attn._bound().chosen.kernel._arguments
    if native and DEVICE == "cpu":
        arguments.static = arguments.static._replace(e4m3_bytes=False)
    out = attn(torch.zeros(1, 1, 256, device=DEVICE), v, v, attn.plan(page_table=[[0]], kv_lens=[1]))
    assert torch.equal(out, v[0].float())


@pytest.mark.parametrize("form", ["prefill", "decode"])
@pytest.mark.parametrize("stride", [2**30 + 8, 2**31 + 1], ids=["aligned", "odd"])
def test_offsets_past_two_to_the_31(form, stride):
    # Memory that is never touched is never committed, so on a CPU this costs a few pages.
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    pages = 1 + (len(memory) - 1024) // stride
    k, v = (memory.as_strided((pages, 4, 2, 16), (stride, 32, 16, 1), at).normal_() for at in (0, 512))
    q = torch.randn(1, 4, 16, dtype=torch.float16, device=DEVICE)
    step = ([[pages - 1, 0]], [7], [0, 1] if form == "prefill" else None)
    expected = reference.paged_attention(q, k, v, *step)
    assert_matches(ar.paged_attention(q, k, v, *step, backend="triton"), expected, torch.float16)


def test_a_dense_batch_past_two_to_the_31():
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    q, k, v = (memory.as_strided((2, 5, 2, 16), (2**31, 32, 16, 1), at).normal_() for at in (0, 512, 1024))
    assert_matches(ar.attention(q, k, v, backend="triton"), reference.attention(q, k, v), torch.float16)


def test_a_mask_of_the_lowest_float_gives_finite_results():
    q, k, v = (torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True) for _ in range(3))
    mask = torch.zeros(5, 5, device=DEVICE)
    mask[0], mask[1, 2:] = torch.finfo().min, torch.finfo().min
    out = ar.attention(q, k, v, mask=mask, backend="triton")
    assert_matches(out, reference.attention(q, k, v, mask=mask), torch.float32)
    assert all(each.isfinite().all() for each in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e5])
def test_a_soft_cap_is_exact_whatever_its_size(softcap):
    check_call(layer(softcap=softcap, scale=1.0, needs="lse"), [9], [40])


def test_a_graph_plans_padding_gets_no_gradient():
    attn = layer(form="varlen", causal=True, needs=["grad", "sinks", "cuda_graph"])
    q, k, v = (torch.randn(12, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2))
    sinks = torch.randn(4, device=DEVICE, requires_grad=True)
    plan = attn.graph_plan(3, 12, 12)
    plan.update(cu_seqlens_q=[0, 5], cu_seqlens_k=[0, 7])
    found = torch.autograd.grad(attn(q, k, v, plan, sinks=sinks).sum(), (q, k, v, sinks))
    expected, _ = reference.varlen_attention(q[:5], k[:7], v[:7], [0, 5], [0, 7], causal=True, sinks=sinks)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), (q, k, v, sinks)))


def test_it_compiles_as_one_graph_forward_and_backward():
    attn = layer(causal=True, softcap=2.0, needs="grad")
    compiled = torch.compile(attn, fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (5, 9):
        inputs = [torch.randn(2, length, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
        results = [(out, *torch.autograd.grad(out.sum(), inputs)) for out in (attn(*inputs), compiled(*inputs))]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("selects", [False, True])
def test_a_latent_step_with_spans_and_a_tree_compiles_as_one_graph(selects):
    torch._dynamo.reset()
    fields = {"form": "prefill", "num_kv_heads": 1, "head_size": 48, "head_size_v": 32, "latent": True, "scale": 0.2}
    attn = layer(**fields, needs=["spans", "tree"] + ["selected_keys"] * selects)
    compiled = torch.compile(attn, fullgraph=True, backend="aot_eager")
    q, k = torch.randn(7, 4, 48, device=DEVICE), torch.randn(6, 4, 1, 48, device=DEVICE)
    indices = torch.rand(7, 9, device=DEVICE).argsort()[:, :5] if selects else None
    for tree in ([-1, 0, 0], [-1, -1, 1]):
        step = {"page_table": [[4, 1, 0], [2, 5, 3]], "kv_lens": [9, 11], "cu_seqlens_q": [0, 4, 7]}
        step |= {"spans": [[(4, 8)], None], "tree": [None, tree]}
        expected = reference.paged_attention(q, k, k[..., :32], **step, key_indices=indices, scale=0.2)
        assert_matches(compiled(q, k, k[..., :32], attn.plan(**step), key_indices=indices), expected, torch.float32)


def test_a_tile_that_the_card_cannot_hold_gives_way(monkeypatch):
    real, tried = launch.Launch.through_triton, []

    def on_a_small_card(self, arguments, only_compile):
        tried.append(arguments[-1].rows * arguments[-1].keys * self._options["num_stages"])
        if tried[-1] > 512:
            raise OutOfResources(tried[-1], 512, "shared memory")
        real(self, arguments, only_compile)

    monkeypatch.setattr(launch.Launch, "through_triton", on_a_small_card)
    attn = layer(form="prefill", dtype="float16", page_size=16)
    check_call(attn, [40], [40])
    assert len(tried) > 1
    assert all(larger > smaller for larger, smaller in itertools.pairwise(tried))
    del tried[:]
    check_call(attn, [40], [40])
    assert len(tried) == 1


def test_a_second_derivative_raises():
    x = torch.randn(1, 5, 2, 16, device=DEVICE, requires_grad=True)
    (grad,) = torch.autograd.grad((x * x + ar.attention(x, x, x, backend="triton")).sum(), x, create_graph=True)
    with pytest.raises(ar.AttentionError, match="no second derivative"):
        torch.autograd.grad(grad.square().sum(), x)


def test_a_sequence_past_the_limit_is_refused():
    q = torch.zeros(1, 1, 1, 16, device=DEVICE)
    k = q.expand(1, 2**29, 1, 16)
    with pytest.raises(ar.AttentionError, match="536,870,912 keys, and triton takes 536,870,911"):
        ar.attention(q, k, k, backend="triton")


@interpreted
def test_the_interpreter_runs_only_by_name_and_not_in_bfloat16():
    spec = ar.Spec(num_heads=2, head_size=16, dtype="float16", softcap=2.0)
    assert [each.code for each in ar.select(spec, platform=None).rejected["triton"]] == ["by_name_only"]
    with pytest.raises(ar.NoBackendError, match="bfloat16 in Triton's interpreter"):
        ar.select(spec.replace(dtype="bfloat16"), "triton")
