"""A call that looks like an earlier one goes a short way, and must lose nothing by it."""

import weakref

import numpy as np
import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from imaginary import Compressed, Constant, backend, registry, small
from problems import assert_matches


@pytest.fixture
def used():
    layer, q = ar.Attention(small(causal=True), device="cpu"), torch.randn(1, 5, 2, 8)
    for _ in range(2):
        assert_matches(layer(q, q, q), reference.attention(q, q, q, causal=True), q.dtype)
    assert layer._layer.kernels
    return layer, q


def test_hooks_still_run(used):
    layer, q = used
    plain = layer(q, q, q)
    layer.register_forward_hook(lambda module, arguments, out: out + 1)
    assert torch.equal(layer(q, q, q), plain + 1)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.double, lambda k: k[:, :4], lambda k: k[..., :4], lambda k: k.to("meta"), torch.Tensor.numpy]
)
def test_checks_still_run(used, spoil):
    layer, q = used
    with pytest.raises(ar.AttentionError):
        layer(q, spoil(q), q)


def test_autocast_and_gradients_are_still_noticed(used):
    layer, q = used
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(q, q, q).dtype == torch.bfloat16
    assert (layer(q, q, q).dtype, layer.selection.spec.dtype) == (torch.float32, "float32")
    forward_only = ar.Attention(small(), device="cpu", registry=registry(backend("seven")))
    forward_only(q, q, q)
    with pytest.raises(ar.AttentionError, match="grad"):
        forward_only(q.requires_grad_(), q, q)


def test_they_are_bounded(used):
    layer, q = used
    for length in range(1, 300):
        layer(q, *torch.randn(2, 1, length, 2, 8))
    assert len(layer._layer.kernels) <= 256


def test_a_one_off_call_follows_every_registration():
    backends, q = registry(), torch.randn(1, 5, 2, 8)
    with ar.use(registry=backends):
        for value in (1, 2, 3):
            backends.register(backend(f"b{value}", rank=20 + value, build=lambda setup, v=value: Constant(setup, v)))
            assert [ar.attention(q, q, q).mean() for _ in range(2)] == [value] * 2


STEPS = [{"page_table": [[1, 2], [3]], "kv_lens": [6, 3]}, {"page_table": [[4], [0, 5]], "kv_lens": [2, 8]}]


@pytest.mark.parametrize("options", [{}, {"sinks": torch.tensor([1.0, -1.0])}])
def test_each_layer_of_a_step_gets_its_own_cache_and_that_steps_pages(options):
    layer = ar.Attention(small(form="decode", needs=tuple(options)), device="cpu")
    plans = [layer.plan(**step) for step in STEPS]
    for _ in range(3):
        q, (k, v) = torch.randn(2, 2, 8), torch.randn(2, 6, 4, 2, 8)
        for plan, step in zip(plans, STEPS, strict=True):
            expected = reference.paged_attention(q, k, v, **step, **options)
            assert_matches(layer(q, k, v, plan, **options), expected, q.dtype)
    assert all(len(plan._kernels) == 1 for plan in plans)


def test_a_used_plan_still_checks_rows_pages_and_its_owner():
    layer, q, cache = ar.Attention(small(form="decode"), device="cpu"), torch.randn(2, 2, 8), torch.randn(6, 4, 2, 8)
    plan = layer.plan(**STEPS[0])
    layer(q, cache, cache, plan)
    with pytest.raises(ar.AttentionError, match="q has 1 rows"):
        layer(q[:1], cache, cache, plan)
    with pytest.raises(ar.AttentionError, match="page"):
        layer(q, cache[:3], cache[:3], plan)
    with pytest.raises(ar.AttentionError, match="another spec"):
        ar.Attention(small(form="decode", scale=1.0), device="cpu")(q, cache, cache, plan)
    gone = weakref.ref(plan)
    del plan
    assert gone() is None


def test_a_used_plan_still_checks_where_v_lies():
    layer = ar.Attention(small(form="decode", num_kv_heads=1, head_size_v=4, latent=True, scale=1.0), device="cpu")
    plan, q, (k, other) = layer.plan(**STEPS[0]), torch.randn(2, 2, 8), torch.randn(2, 6, 4, 1, 8)
    layer(q, k, k[..., :4], plan)
    with pytest.raises(ar.AttentionError, match="must be the view"):
        layer(q, k, other[..., :4], plan)

    stacked = registry(backend("stacked", {"cache_orders": ("stacked_nhd",)}))
    layer, (one, other) = ar.Attention(small(form="decode"), registry=stacked), torch.randn(2, 6, 2, 4, 2, 8)
    layer(q, one[:, 0], one[:, 1], plan := layer.plan(**STEPS[0]))
    with pytest.raises(ar.AttentionError, match="reads caches in the order"):
        layer(q, one[:, 0], other[:, 1], plan)


def test_a_kernel_may_change_its_call():
    class Wrapping(Compressed):
        def plan(self, batch):
            return [super().plan(batch)]

        def run(self, call):
            (call.state,) = call.state
            return super().run(call)

    layer = ar.Attention(small(form="decode"), device="cpu", registry=registry(backend("wrapping", build=Wrapping)))
    plan, q, (k, v) = layer.plan(**STEPS[0]), torch.randn(2, 2, 8), torch.randn(2, 6, 4, 2, 8)
    for _ in range(2):
        assert_matches(layer(q, k, v, plan), reference.paged_attention(q, k, v, **STEPS[0]), q.dtype)


def test_a_step_without_keys_never_reaches_the_kernel():
    layer = ar.Attention(small(form="decode"), device="cpu", registry=registry(backend("seven")))
    plan, q, cache = layer.plan(page_table=[[]], kv_lens=[0]), torch.randn(1, 2, 8), torch.randn(6, 4, 2, 8)
    assert not any(layer(q, cache, cache, plan).any() for _ in range(2))


def test_a_scale_of_any_type_reaches_every_layer_as_a_float():
    made = registry(backend("seven", {"kv_dtypes": ("fp8_e4m3",)}))
    layer = ar.Attention(small(form="decode", kv_dtype="fp8_e4m3"), "seven", "cpu", registry=made)
    plan, q, cache = layer.plan(**STEPS[0]), torch.randn(2, 2, 8), torch.zeros(6, 4, 2, 8, dtype=torch.float8_e4m3fn)
    for scale in (2.0, 2, np.float64(2), 2.0):
        layer(q, cache, cache, plan, k_scale=scale)
    assert [repr(call.k_scale) for call in layer._bound().chosen.kernel.calls] == ["2.0"] * 4
