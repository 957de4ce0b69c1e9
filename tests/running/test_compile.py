import gc
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right

import attn_registry as ar
from attn_registry import reference
from attn_registry.testing import sample_call
from imaginary import backend, registry, small
from problems import assert_gradients_match, assert_matches
from sandbox import run


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, **{"fullgraph": True} | options), counter


class TwoLayers(torch.nn.Module):
    def __init__(self, **request):
        super().__init__()
        self.layers = torch.nn.ModuleList(ar.Attention(small(causal=True), **request) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, x, x)
        return x


def test_a_model_is_one_graph_and_another_backend_gets_its_own():
    made, x = registry(backend("seven")), torch.randn(2, 5, 2, 8)
    for name in ("torch_sdpa", "seven", "torch_sdpa"):
        model = TwoLayers(backend=name, registry=made)
        ar.bind(model, "cpu")
        out = compiled(model)[0](x)
        assert torch.equal(out, model(x))
        assert bool(out.eq(7).all()) is (name == "seven")


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_a_dozen_lengths_make_at_most_three_graphs(form):
    layer = ar.Attention(small(form=form, causal=True, window=(40, 0), needs="lse"))
    run, counter = compiled(lambda *arguments: layer(*arguments, return_lse=True))
    k, v = torch.randn(2, 40, 16, 2, 8)
    for step, length in enumerate(range(10, 370, 30)):
        q = torch.randn(step + 2 if form == "decode" else length, 2, 8)
        pages = {"page_table": torch.randint(40, (len(q) if form == "decode" else 2, 40))}
        if form == "dense":
            arguments = (q[None], q[None] + 1, q[None] + 2)
        elif form == "varlen":
            arguments = (q, q + 1, q + 2, layer.plan(cu_seqlens_q=[0, 3, length], cu_seqlens_k=[0, 5, length]))
        elif form == "prefill":
            arguments = (q, k, v, layer.plan(**pages, kv_lens=[9, length], cu_seqlens_q=[0, 3, length]))
        else:
            arguments = (q, k, v, layer.plan(**pages, kv_lens=[length] * len(q)))
        torch.testing.assert_close(run(*arguments), layer(*arguments, return_lse=True), atol=0, rtol=0)
    assert counter.frame_count <= 3


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_gradients_of_every_input(compiler):
    layer = ar.Attention(small(softcap=3, needs=("mask", "sinks", "lse", "bias_grad")), device="cpu")
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 150, 2, 8)] * 3 + [(150, 150), (2,)]]
    q, k, v, mask, sinks = leaves
    run = torch.compile(
        lambda: layer(q * 2, k, v, mask=mask, sinks=sinks, return_lse=True), backend=compiler, fullgraph=True
    )
    result, expected = run(), reference.attention(q * 2, k, v, mask=mask, sinks=sinks, softcap=3)
    assert_matches(result, expected, q.dtype)
    assert_gradients_match(result, expected, leaves, q.dtype)


def test_backward_outlives_the_plan():
    layer, q = ar.Attention(small(form="varlen"), device="cpu"), torch.randn(9, 2, 8, requires_grad=True)
    out = compiled(layer)[0](q, q * 2, q * 3, layer.plan(cu_seqlens_q=[0, 4, 9], cu_seqlens_k=[0, 2, 9]))
    gc.collect()
    assert_gradients_match(out, reference.varlen_attention(q, q * 2, q * 3, [0, 4, 9], [0, 2, 9]), [q], q.dtype)


def test_backward_drops_the_same_weights_and_two_calls_differ():
    layer, q = ar.Attention(small(dropout=0.5), device="cpu"), torch.randn(1, 8, 2, 8)
    v = torch.eye(8)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    first, second = compiled(lambda: (layer(q, q, v), layer(q, q, v)))[0]()
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), v)[0][..., 0], first.sum(1).mT)


def test_autocast_a_buffer_and_our_errors_work_inside_a_graph():
    layer, q, buffer = ar.Attention(small()), torch.randn(1, 8, 2, 8), torch.empty(1, 8, 2, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        compiled(layer)[0](q, q, q, out=buffer)
        assert torch.equal(buffer, layer(q, q, q))
    with pytest.raises(ar.AttentionError, match="k has dtype"):
        compiled(layer)[0](q, q.half(), q)


def test_fully_dynamic_shapes():
    model, x = TwoLayers(), torch.randn(2, 5, 2, 8)
    assert torch.equal(compiled(model, dynamic=True)[0](x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_an_exported_layer_takes_other_lengths(form, strict):
    def arguments(q_lens, kv_lens):
        sample = sample_call(layer, [1] * len(q_lens) if form == "decode" else q_lens, kv_lens)
        return sample.q, sample.k, sample.v, *([layer.plan(**sample.step)] if sample.step else [])

    layer = ar.Attention(small(form=form, causal=True), device="cpu")
    first, second = arguments([3, 3], [20, 20]), arguments([9, 9, 9], [40, 40, 40])
    # A plan is seen as one tensor, whose length follows the batch.
    shapes = [dict.fromkeys(range(each.ndim - 2), torch.export.Dim.AUTO) for each in first[:3]]
    shapes += [[{0: torch.export.Dim.AUTO}]] * (form != "dense")
    program = torch.export.export(layer, first, dynamic_shapes=shapes, strict=strict)
    assert torch.equal(program.module()(*second), layer(*second))


@pytest.mark.slow
def test_an_exported_program_runs_in_another_process(tmp_path):
    model, x = TwoLayers(backend="torch_sdpa", device="cpu"), torch.randn(2, 5, 2, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "values.pt")
    program = (
        "import torch; from attn_registry import Attention; x, out = torch.load('values.pt');"
        "assert torch.equal(torch.export.load('model.pt2').module()(x), out)"
    )
    run(sys.executable, "-c", program, cwd=tmp_path)


@pytest.mark.parametrize("function", [ar.attention, ar.scaled_dot_product_attention])
def test_a_one_off_call_is_one_graph_that_follows_use(function):
    (run, counter), q = compiled(lambda x: function(x, x, x) + 1), torch.randn(1, 8, 2, 8)
    assert torch.equal(run(q), function(q, q, q) + 1)
    with ar.use("seven", registry=registry(backend("seven"))):
        assert run(q).eq(8).all()
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_one_off_calls_backward_pass_has_the_backend_of_its_forward_pass(compiler):
    def call(attention, **options):
        return attention(q * 2, k, v, mask=mask, window=[9, None], softcap=2.5, **options)

    q, k, v, mask = leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 20, 2, 8)] * 3 + [(20, 20)]]
    run = torch.compile(lambda: call(ar.attention, return_lse=True), backend=compiler, fullgraph=True)
    result, expected = run(), call(reference.attention)
    assert_matches(result, expected, q.dtype)
    with ar.use("fa"):
        assert_gradients_match(result, expected, leaves, q.dtype)


@pytest.mark.parametrize("as_offsets", [list, torch.tensor])
def test_one_off_varlen_calls_of_many_lengths_share_a_graph(as_offsets):
    def call(q, offsets):
        return ar.varlen_attention(q, q * 2, q * 3, offsets, offsets, causal=True, backend=["torch_sdpa", "auto"])

    run, counter = compiled(call)
    for length in range(6, 18):
        q, offsets = torch.randn(length, 2, 8, requires_grad=True), [0, length - 4, length]
        expected = reference.varlen_attention(q, q * 2, q * 3, offsets, offsets, causal=True)
        assert_gradients_match(run(q, as_offsets(offsets)), expected, [q], q.dtype)
    assert counter.frame_count <= 2


def test_a_one_off_paged_call_keeps_its_options_and_its_errors():
    def call(table):
        step = {"cu_seqlens_q": [0, 3, 4], "tree": [[-1, 0, 0], None], "spans": [[(0, 2)], []]}
        return ar.paged_attention(q, cache, cache[..., :4], table, [7, 2], **step, k_scale=0.5, scale=0.3)

    q, cache, run = torch.randn(4, 2, 8), torch.randn(3, 4, 1, 8).to(torch.float8_e4m3fn), compiled(call)[0]
    assert torch.equal(run([[2, 0], [1]]), call([[2, 0], [1]]))
    with pytest.raises(ar.AttentionError, match="has only 3 pages"):
        run([[2, 5], [1]])


def test_a_one_off_call_under_autocast_and_with_dropout():
    q, v = torch.randn(1, 8, 2, 8), torch.eye(8)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    with torch.autocast("cpu"):
        out = compiled(lambda: ar.attention(q, q, v, dropout=0.5))[0]()
    assert out.dtype == torch.bfloat16
    found = torch.autograd.grad(out.sum(), v)[0][..., 0]
    torch.testing.assert_close(found, out.float().sum(1).mT, atol=0.05, rtol=0.02)


@pytest.mark.slow
def test_the_drop_in_compiles_with_dynamic_shapes_broadcasting_and_a_causal_bias():
    def call(attention, q, k, bias):
        return (
            attention(q, k, k, is_causal=True, enable_gqa=True, scale=q.shape[-1] ** -0.4),
            attention(q[0], k[0, :1], k[0, :1], q[0, :, :, :1] > -1),
            attention(q, k, k, bias, enable_gqa=True),
        )

    run, name = compiled(call, dynamic=True)[0], ar.AttentionBackendEnum.TORCH_SDPA
    for q_len, kv_len in ((5, 7), (6, 9)):
        inputs = torch.randn(3, 4, q_len, 8), torch.randn(1, 2, kv_len, 8), causal_lower_right(q_len, kv_len)
        expected = call(torch.nn.functional.scaled_dot_product_attention, *inputs)
        torch.testing.assert_close(run(ar.scaled_dot_product_attention, *inputs), expected)
    q = inputs[0]
    assert torch.equal(compiled(lambda: ar.attention(q, q, q, backend=name))[0](), ar.attention(q, q, q))
