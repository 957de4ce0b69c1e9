"""Others' hooks on a Diffusers model keep working, whether they come before `enable` or after it."""

import functools
import itertools

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, LayerSkipConfig, apply_layer_skip

import attn_registry as ar
from accuracy import Baseline
from imaginary import backend, registry
from test_diffusers import unet, wan

ORDERS = pytest.mark.parametrize("hook_first", [True, False])


def seven():
    """Its output is a constant, so a result shows whether it ran."""
    return {"backend": "seven", "registry": registry(backend("seven", {"features": ["mask"]}))}


def in_order(hook_first, hook, model, **request):
    if hook_first:
        hook(model)
    handle = ar.enable(model, **request)
    if not hook_first:
        hook(model)
    return handle


@ORDERS
@torch.no_grad()
def test_perturbed_attention_guidance_is_kept(hook_first):
    def perturb(own):
        skipped = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        apply_layer_skip(
            own, LayerSkipConfig(indices=[0], fqn="down_blocks.0.attentions.0.transformer_blocks", **skipped)
        )

    def perturbed(own):
        perturb(own)
        out = own(**inputs)[0]
        HookRegistry.check_if_exists_or_initialize(own).remove_hook("layer_skip_hook")
        return out

    model, inputs = unet()
    native = Baseline(model, perturbed)
    assert not torch.allclose(native.result, model(**inputs)[0], atol=1e-3)
    with in_order(hook_first, perturb, model):
        native.check_result(model(**inputs)[0])


def broadcast(clock):
    options = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: clock[0]}
    return diffusers.PyramidAttentionBroadcastConfig(**options)


def taylor(clock):
    options = {"cache_interval": 3, "disable_cache_before_step": 1, "taylor_factors_dtype": torch.float32}
    return diffusers.TaylorSeerCacheConfig(**options, cache_identifiers=[r"blocks\.\d+\.attn1"])


def denoise(model, inputs, clock):
    outs = []
    for clock[0] in (700, 600, 500, 400):
        with model.cache_context("cond"):
            outs.append(model(**inputs | {"timestep": torch.full((2,), clock[0])})[0])
    return torch.stack(outs)


@ORDERS
@pytest.mark.parametrize("cache", [broadcast, taylor])
@torch.no_grad()
def test_a_cache_may_skip_attention(cache, hook_first):
    def cached(own):
        own.enable_cache(cache(clock))
        outs = denoise(own, inputs, clock)
        own.disable_cache()
        return outs

    (model, inputs), clock = wan(), [0]
    native = Baseline(model, cached)
    assert not torch.equal(native.result, denoise(model, inputs, clock))
    with in_order(hook_first, lambda own: own.enable_cache(cache(clock)), model):
        native.check_result(denoise(model, inputs, clock))


@pytest.mark.parametrize(("hook_first", "hook_leaves_first"), list(itertools.product([True, False], repeat=2)))
@torch.no_grad()
def test_either_can_be_undone_while_the_other_stays(hook_first, hook_leaves_first):
    (model, inputs), clock = wan(), [0]
    plain = denoise(model, inputs, clock)
    with ar.enable(model, **seven()):
        routed = denoise(model, inputs, clock)
    model.enable_cache(broadcast(clock))
    cached = denoise(model, inputs, clock)
    model.disable_cache()

    handle = in_order(hook_first, lambda own: own.enable_cache(broadcast(clock)), model, **seven())
    steps = [(model.disable_cache, routed), (handle.disable, cached)]
    (first, expected), (second, _) = steps if hook_leaves_first else steps[::-1]
    first()
    assert torch.equal(denoise(model, inputs, clock), expected)
    assert not handle.unreached
    second()
    assert torch.equal(denoise(model, inputs, clock), plain)


def doubling(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *arguments, **options: 2 * inner(*arguments, **options))


@ORDERS
@torch.no_grad()
def test_a_hook_of_unknown_make_stays_through_enable_and_disable(hook_first):
    (model, inputs), (twin, _) = wan(), wan()
    twin.load_state_dict(model.state_dict())
    doubling(twin.blocks[0].attn1)
    handle = in_order(hook_first, lambda own: doubling(own.blocks[0].attn1), model, **seven())
    assert not torch.equal(model(**inputs)[0], twin(**inputs)[0])
    assert not handle.unreached
    handle.disable()
    assert torch.equal(model(**inputs)[0], twin(**inputs)[0])


def test_a_forward_that_is_replaced_outright_is_reported():
    model, _ = wan()
    handle, layer = ar.enable(model), model.blocks[0].attn1
    layer.forward = functools.partial(type(layer).forward, layer)
    assert handle.unreached == ["WanAttention: its forward has been replaced"]


@torch.no_grad()
def test_the_last_handle_counts_and_must_be_disabled_first():
    model, inputs = wan()
    first = ar.enable(model, **seven())
    constant = model(**inputs)[0]
    with ar.enable(model):
        assert not torch.equal(model(**inputs)[0], constant)
        with pytest.raises(ar.AttentionError, match="enabled again later"):
            first.disable()
    assert torch.equal(model(**inputs)[0], constant)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_tracing_is_refused_by_name():
    model, _ = unet()
    ar.enable(model.requires_grad_(False))
    with pytest.raises(ar.AttentionError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda image: model(image, 3, torch.ones(1, 6, 32))[0], torch.ones(1, 4, 8, 8))
