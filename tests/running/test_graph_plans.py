"""Graph plans. A CPU cannot capture, so "replay" runs a recorded call or operator trace again."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attn_registry as ar
from attn_registry import reference
from attn_registry._run.calling import attend, dispatch
from attn_registry._run.planning import plan as plan_module
from imaginary import Compressed, Constant, backend, registry, small
from problems import assert_matches

Q, (K, V) = torch.randn(3, 2, 8), torch.randn(2, 200, 4, 2, 8)
STEPS = [
    {"page_table": [[1, 2], [3], [4, 5, 6]], "kv_lens": [6, 3, 12]},
    {"page_table": [list(range(1, 151))], "kv_lens": [599]},
    {"page_table": [[], [7]], "kv_lens": [0, 1]},
]
K[0] = V[0] = torch.nan


def capturable(form="decode", build=Compressed, **fields):
    made = registry(backend("capturable", {"features": ["causal", "cuda_graph"]}, build=build, **fields))
    return ar.Attention(small(form=form, page_size=4, needs="cuda_graph"), device="cpu", registry=made)


def assert_step(out, step, q=Q, **options):
    rows = step["cu_seqlens_q"][-1] if "cu_seqlens_q" in step else len(step["kv_lens"])
    assert_matches(out[:rows].cpu(), reference.paged_attention(q[:rows], K, V, **step, **options), q.dtype)
    assert not out[rows:].any()


def test_update_keeps_every_address_and_a_recorded_call_sees_the_new_step():
    layer = capturable()
    plan = layer.graph_plan(3, 600)
    layer(Q, K, V, plan)
    kernel = layer._bound().chosen.kernel
    recorded, addresses = kernel.last_call, [each.data_ptr() for each in vars(plan.indices).values()]
    for step in STEPS:
        plan.update(**step)
        assert_step(kernel.run(recorded)[0], step)
        assert [each.data_ptr() for each in vars(plan.indices).values()] == addresses
    assert (kernel.plans, recorded.batch.fixed, kernel.last_call.batch.max_kv_len) == (1, True, 600)


@pytest.mark.parametrize("options", [{}, {"window": (300, 0), "softcap": 4.0}])
def test_torch_sdpa_decodes_with_one_fixed_list_of_operators(options, monkeypatch):
    layer = ar.Attention(small(form="decode", page_size=4, needs="cuda_graph", **options), "torch_sdpa", "cpu")
    monkeypatch.setattr(layer._bound().chosen.kernel, "captures", True)
    plan = layer.graph_plan(3, 600)
    # The trace fails on any read of a tensor's value, and freezes whatever the host knew at the time.
    replay = make_fx(lambda q, k, v: layer(q, k, v, plan))(Q, K, V)
    for step in STEPS:
        plan.update(**step)
        assert_step(replay(Q, K, V), step, **options)


@pytest.mark.gpu
def test_a_real_capture(gpu):
    if gpu != "cuda":
        pytest.skip("graphs need CUDA or ROCm")
    layer = ar.Attention(small(form="decode", page_size=4, needs="cuda_graph"), "torch_sdpa", gpu)
    plan, tensors, graph = layer.graph_plan(3, 600), [each.to(gpu) for each in (Q, K, V)], torch.cuda.CUDAGraph()
    layer(*tensors, plan)
    with torch.cuda.graph(graph):
        out = layer(*tensors, plan)
    for step in STEPS:
        plan.update(**step)
        graph.replay()
        assert_step(out, step)


@pytest.mark.parametrize("layer", [capturable("prefill"), ar.Attention(small(form="prefill"), "torch_sdpa")])
def test_rows_past_the_batch_give_zeros_on_any_backend(layer):
    q, plan = torch.randn(10, 2, 8), layer.graph_plan(3, 600, max_tokens=10)
    for step, offsets in zip(STEPS, ([0, 4, 4, 10], [0, 2], [0, 0, 1]), strict=True):
        plan.update(**step, cu_seqlens_q=offsets)
        assert_step(layer(q, K, V, plan), step | {"cu_seqlens_q": offsets}, q)


def test_varlen():
    layer, q = ar.Attention(small(form="varlen", needs="lse"), "torch_sdpa"), torch.randn(10, 2, 8)
    plan = layer.graph_plan(3, 8, max_tokens=10)
    plan.update(cu_seqlens_q=[0, 2, 7], cu_seqlens_k=[0, 3, 9])
    out, lse = layer(q, q, q, plan, return_lse=True)
    assert_matches((out[:7], lse[:7]), reference.varlen_attention(q, q, q, [0, 2, 7], [0, 3, 9]), q.dtype)
    assert lse[7:].eq(-torch.inf).all()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"page_table": [[1]] * 4, "kv_lens": [1] * 4}, "needs batch_size=4, but the graph plan was made with 3"),
        ({"page_table": [[1] * 4], "kv_lens": [13]}, "needs max_kv_len=13"),
        ({"page_table": [[200]], "kv_lens": [1]}, "the cache has only 200 pages"),
        ({"page_table": [[1]], "kv_lens": [2]}, "cannot take two keys, and a graph plan cannot change its backend"),
    ],
)
def test_a_refused_update_leaves_the_last_step_in_place(step, message):
    layer = capturable(limits=lambda _: [ar.CallLimit("two", "cannot take two keys", lambda at: 2 in at.kv_lens)])
    with torch.inference_mode():
        plan = layer.graph_plan(3, 12)
    plan.update(**STEPS[0])
    layer(Q, K, V, plan)
    with pytest.raises(ar.AttentionError, match=message):
        plan.update(**step)
    assert_step(layer(Q, K, V, plan), STEPS[0])


def test_a_kernel_that_plans_but_cannot_update_is_caught():
    class Forgetful(Constant):
        def plan(self, batch):
            return batch.kv_lens

    with pytest.raises(ar.PluginError, match="needs update"):
        capturable(build=Forgetful).graph_plan(3, 12).update(**STEPS[0])


def test_wrong_uses():
    for make, message in [
        (lambda: ar.Attention(small()).graph_plan(1, 8), "dense form needs no graph plan"),
        (lambda: capturable("prefill").graph_plan(1, 8), "needs max_tokens"),
        (lambda: capturable().graph_plan(0, 8), "batch_size must be"),
        (lambda: capturable()(Q[:2], K, V, capturable().graph_plan(3, 8)), "always takes 3"),
    ]:
        with pytest.raises(ar.AttentionError, match=message):
            make()


def test_capturing_is_refused_for_an_ordinary_plan_and_for_a_backend_that_does_not_declare_it(monkeypatch):
    layer, plain = capturable(), ar.Attention(small(), registry=registry(backend("plain")))
    ordinary, fixed = layer.plan(**STEPS[0]), layer.graph_plan(3, 12)
    layer(Q, K, V, ordinary)
    for module in (plan_module, dispatch, attend):
        monkeypatch.setattr(module, "capturing", lambda device: True)
    assert not layer(Q, K, V, fixed).any()
    with pytest.raises(ar.AttentionError, match="An ordinary plan cannot be captured"):
        layer(Q, K, V, ordinary)
    with pytest.raises(ar.AttentionError, match="plain does not implement CUDA graph capture"):
        plain(K, K, V)
