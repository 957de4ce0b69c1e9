"""A dense call that looks like an earlier one goes a short way, and must lose nothing by it."""

import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from imaginary import Constant, backend, registry, small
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
