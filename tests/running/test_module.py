"""Binding, and the checks around a bound call."""

import copy
import logging
import pickle

import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from imaginary import Constant, backend, registry, small
from problems import assert_matches


def qkv(**options):
    return torch.randn(3, 2, 5, 2, 8, **options).unbind()


class Recorder:
    """A constructor that keeps what it built."""

    def __init__(self):
        self.kernels = []

    def __call__(self, setup):
        self.kernels.append(Constant(setup))
        return self.kernels[-1]


def test_a_layer_captures_its_request_when_built_and_selects_at_its_first_call():
    with ar.use(registry=registry(backend("seven", rank=None))):
        with ar.use(components="vae=seven"), ar.component("vae"):
            pinned = ar.Attention(small())
        free = ar.Attention(small(needs="mask"))
    assert pinned.selection is None
    assert pinned(*qkv()).eq(7).all()
    assert (pinned.selection.component, pinned.selection.source) == ("vae", "use[vae]")
    ar.bind(torch.nn.ModuleList([free]), "cpu")
    assert free.selection.backend == "torch_sdpa"
    assert not pinned.state_dict()


def test_it_selects_again_only_for_another_dtype():
    built = Recorder()
    layer = ar.Attention(small(), device="cpu", registry=registry(backend("wide", {"dtypes": ["fp32"]}, build=built)))
    assert layer.half().selection.backend == "torch_sdpa"
    for dtype, name in [(torch.float32, "wide"), (torch.bfloat16, "torch_sdpa")] * 2:
        assert layer(*qkv(dtype=dtype)).dtype == dtype
        assert layer.selection.backend == name
    assert len(built.kernels) == 1


def test_a_model_built_on_meta_works_after_it_is_moved(device):
    with torch.device("meta"):
        layer = ar.Attention(small(causal=True), "torch_sdpa", device="meta")
        assert layer(*qkv()).shape == (2, 5, 2, 8)
    assert layer.selection is None
    inputs = qkv(device=device)
    assert_matches(layer.to_empty(device=device)(*inputs), reference.attention(*inputs, causal=True), torch.float32)
    assert layer.selection.platform.device.startswith(device)


def test_a_device_that_is_not_here_is_named():
    with pytest.raises(ar.AttentionError, match="no device 'cuda:63' here"):
        ar.Attention(small(), device="cuda:63")
    with pytest.raises(ar.AttentionError, match="device must be as in"):
        ar.Attention(small(), device="gpu")


def test_a_thousand_calls_make_one_decision_and_never_touch_the_rejected_kernel(caplog):
    built = Recorder()
    q = torch.randn(1, 2, 1, 72)
    with caplog.at_level(logging.INFO), ar.use(registry=registry(backend("fa", {"head_sizes": [64]}, build=built))):
        for _ in range(1000):
            ar.attention(q, q, q)
    assert (len(caplog.records), built.kernels) == (1, [])


def test_one_off_calls_follow_every_change_of_settings(monkeypatch):
    made, inputs = registry(backend("seven", rank=None)), qkv()
    with ar.use(registry=made):
        assert not ar.attention(*inputs).eq(7).all()
        assert ar.attention(*inputs, backend=["seven"]).eq(7).all()
        with ar.use("seven"):
            assert ar.attention(*inputs).eq(7).all()
        monkeypatch.setenv("ATTN_REGISTRY_BACKEND", "seven")
        assert ar.attention(*inputs).eq(7).all()
        monkeypatch.delenv("ATTN_REGISTRY_BACKEND")
        made.register(backend("eight", build=lambda setup: Constant(setup, 8.0)))
        assert ar.attention(*inputs).eq(8).all()


def test_dropout_follows_training():
    layer, inputs = ar.Attention(small(dropout=0.5)), qkv()
    assert not torch.equal(layer(*inputs), layer(*inputs))
    assert_matches(layer.eval()(*inputs), reference.attention(*inputs), torch.float32)


def test_gradients_raise_on_a_backend_that_cannot_give_them():
    made, inputs = registry(backend("forward_only"), backend("no_bias", {"features": ["grad", "mask"]}, rank=40)), qkv()
    inputs[1].requires_grad_()
    with pytest.raises(ar.AttentionError, match="k requires gradients, but forward_only does not implement"):
        ar.Attention(small(), registry=made)(*inputs)
    with torch.no_grad():
        assert ar.Attention(small(), registry=made)(*inputs).eq(7).all()
    bias = torch.zeros(5, 5, requires_grad=True)
    with pytest.raises(ar.AttentionError, match=r"mask requires gradients.*Add 'bias_grad'"):
        ar.Attention(small(needs="mask"), registry=made)(*inputs, mask=bias)
    with ar.use(registry=made):
        assert ar.attention(*inputs, mask=bias).requires_grad
    assert ar.Attention(small())(*inputs).requires_grad


def test_autocast_is_as_in_sdpa_and_does_not_reach_inside():
    q, k, v = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        out = ar.attention(q, k.half(), v, softcap=9.0)
        assert ar.attention(*qkv(dtype=torch.float64)).dtype == torch.float64
    assert torch.equal(out, ar.attention(q.bfloat16(), k.half().bfloat16(), v.bfloat16(), softcap=9.0))


def test_autocast_never_casts_a_cache():
    built, cache = Recorder(), torch.randn(2, 4, 2, 8)
    layer = ar.Attention(small(form="decode"), device="cpu", registry=registry(backend("seven", build=built)))
    plan = layer.plan(page_table=[[1]], kv_lens=[2])
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(1, 2, 8).bfloat16(), cache, cache, plan).dtype == torch.bfloat16
    assert built.kernels[0].calls[0].k is cache


def test_a_kernel_is_offered_the_buffer_only_where_that_is_safe():
    built = Recorder()
    layer, (q, k, v) = ar.Attention(small(), registry=registry(backend("seven", build=built))), qkv()
    for buffer, offered in [(torch.empty_like(q), True), (q, False), (torch.empty(2, 5, 2, 16)[..., ::2], False)]:
        assert layer(q, k, v, out=buffer) is buffer
        assert buffer.eq(7).all()
        assert (built.kernels[0].calls[-1].out is buffer) is offered


def test_calls_without_queries_or_keys_reach_no_kernel():
    built = Recorder()
    layer, (q, k, v) = ar.Attention(small(), registry=registry(backend("seven", build=built))), qkv()
    assert not layer(q, k[:, :0], v[:, :0]).any()
    assert layer(q[:0], k[:0], v[:0]).shape == (0, 5, 2, 8)
    assert built.kernels[0].calls == []


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_warmup_runs_the_kernel_with_what_the_spec_needs(form):
    built, needs = Recorder(), ("sinks", "alibi", "lse", *(["mask"] if form == "dense" else []))
    made = registry(backend("seven", {"features": ("causal", *needs), "page_sizes": [64]}, build=built))
    ar.Attention(small(form=form, needs=needs), device="cpu", registry=made).warmup()
    ar.Attention(small(form=form, needs=needs), "torch_sdpa", "cpu").warmup()
    (call,) = built.kernels[0].calls
    assert (call.return_lse, call.sinks.shape, call.alibi_slopes.shape) == (True, (2,), (2,))
    with pytest.raises(ar.AttentionError, match="no device yet"):
        ar.Attention(small(form=form)).warmup()


def test_copies_keep_their_request():
    with ar.use("torch_sdpa"):
        layer, inputs = ar.Attention(small(causal=True), device="cpu"), qkv()
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.selection.source == "use"
        assert torch.equal(twin(*inputs), layer(*inputs))
    assert repr(layer) == "Attention(dense float32, 2 heads of 8, causal; torch_sdpa)"


def test_get_attn_backend():
    made = registry(backend("fa", {"head_sizes": [64]}))
    assert ar.get_attn_backend(64, torch.float16, set(), registry=made).get_enum() is made.enum.FA
    assert ar.get_attn_backend(72, torch.float16, registry=made).name == "torch_sdpa"
    only = ar.get_attn_backend(64, torch.float16, {ar.AttentionBackendEnum.TORCH_SDPA}, registry=made)
    assert (only.name, only.selection.reason) == ("torch_sdpa", "component constraint")
    with pytest.raises(ar.NoBackendError, match="does not implement head size 72"):
        ar.get_attn_backend(72, torch.float16, selected_attention_backend="fa", registry=made)


Q, K, V = qkv()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": Q[0]}, r"q must have the axes \(batch, length, heads, head size\)"),
        ({"k": K.tolist()}, "k must be a torch.Tensor"),
        ({"q": Q.transpose(1, 2)}, "q must be .*2 heads.*transpose"),
        ({"v": V[..., :4]}, "v must be .*head size 8"),
        ({"v": V[:, :4]}, "k and v may differ only"),
        ({"q": Q[:1]}, "q has a batch of 1, and k of 2"),
        ({"k": K.half()}, "k has dtype torch.float16, but q has torch.float32"),
        ({"q": Q.int()}, "q has dtype torch.int32"),
        ({"v": V.to("meta")}, "v is on meta, but q is on cpu"),
        ({"mask": torch.ones(2, 5).bool()}, r"mask has shape \(2, 5\).*padding mask"),
        ({"mask": torch.ones(5, 5).long()}, "mask must be boolean"),
        ({"mask": torch.ones(5, 5, device="meta")}, "mask is on meta"),
        ({"sinks": torch.ones(3)}, "sinks must hold one float for each query head"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes was passed, but .* does not need 'alibi'"),
        ({"return_lse": True}, "does not need 'lse'"),
        ({"k_scale": 0.5}, "only an fp8 cache has scales"),
        ({"v_scale": torch.ones(1)}, "v_scale is a tensor, but only an fp8 cache has scales"),
        ({"v_scale": "1"}, "v_scale must be a finite Python number"),
        ({"out": torch.empty(2, 5, 2, 8).half()}, "out must have shape"),
        ({"plan": torch.ones(5, 5)}, "A mask is mask="),
    ],
)
def test_a_wrong_argument_is_named_before_any_kernel_runs(arguments, message):
    built = Recorder()
    made = registry(backend("seven", {"features": ["mask", "sinks"]}, build=built))
    layer = ar.Attention(small(needs=["mask", "sinks"]), device="cpu", registry=made)
    with pytest.raises(ar.AttentionError, match=message):
        layer(**{"q": Q, "k": K, "v": V} | arguments)
    assert built.kernels[0].calls == []


def test_one_off_calls_refuse_what_they_do_not_know():
    with pytest.raises(TypeError, match="is_causal"):
        ar.attention(Q, K, V, is_causal=True)
    with pytest.raises(ar.AttentionError, match="q's heads must be a multiple of k's"):
        ar.attention(Q, K.transpose(1, 2), V.transpose(1, 2))
    with pytest.raises(ar.AttentionError, match=r"window=\(2, 0\)"):
        ar.attention(Q, K, V, window=3)
    with pytest.raises(ar.AttentionError, match="must be a string"):
        ar.attention(Q, K, V, backend={"fa"})
