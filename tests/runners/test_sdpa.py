"""The drop-in, held to torch's own function."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torchs

import attn_registry as ar
from imaginary import backend, registry
from tiny import without_masks

ours = ar.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


@st.composite
def calls(draw, faulty):
    """Shapes and options. Unless `faulty`, nearly all are legal."""
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    gqa = draw(st.booleans()) and (faulty or bool(batch))
    if gqa and batch:
        batch[-1] *= 2
    lengths, sizes = draw(st.tuples(*[st.integers(1, 6)] * 2)), draw(st.sampled_from([(4, 4), (4, 4), (4, 2)]))

    def broadcast(shape, grouped=False):
        if draw(st.booleans()):
            return list(shape)
        found = [draw(st.sampled_from([each, each, 1, *[each + 1] * faulty])) for each in shape]
        if grouped and shape:
            found[-1] = draw(st.sampled_from([shape[-1], shape[-1] // 2, 1]))
        return found[draw(st.integers(0, max(0, len(shape) - (gqa and not faulty)))) :]

    of_q = batch if gqa and not faulty else broadcast(batch)
    shapes = [
        (*of_q, lengths[0], sizes[0]),
        (*broadcast(batch, gqa), lengths[1], sizes[0] + (faulty and draw(st.integers(0, 9)) == 0)),
        (*broadcast(batch, gqa), lengths[1], sizes[1]),
    ]
    kinds = [None, "causal", "causal", torch.bool, torch.float64, torch.float32, causal_lower_right, causal_upper_left]
    kind = draw(st.sampled_from(kinds + [torch.int64, torch.float16] * faulty))
    mask_shape = broadcast((*(batch if faulty else of_q), *lengths))
    options = {"is_causal": kind == "causal", "enable_gqa": gqa, "scale": draw(st.sampled_from([None, 0.3, -1, 0]))}
    return shapes, kind, mask_shape, options, draw(st.booleans())


def arguments_of(shapes, kind, mask_shape, transposed):
    def made(shape):
        swapped = transposed and len(shape) > 2
        found = torch.randn(*shape[:-3], shape[-2], shape[-3], shape[-1]) if swapped else torch.randn(shape)
        return (found.double().transpose(-2, -3) if swapped else found.double()).requires_grad_()

    mask = None
    if callable(kind):
        mask = kind(shapes[0][-2], shapes[1][-2])
    elif isinstance(kind, torch.dtype):
        mask = torch.randn(mask_shape)
        mask = mask > -0.5 if kind == torch.bool else mask.to(kind).requires_grad_(kind == torch.float64)
    return [*map(made, shapes), mask]


def compare(call):
    *description, options, transposed = call
    arguments = arguments_of(*description, transposed)
    try:
        # The plain kernel is the definition. The fused one gives NaN for a causal call with a negative scale.
        with sdpa_kernel(SDPBackend.MATH):
            expected = torchs(*arguments, **options)
    except (RuntimeError, IndexError):
        with pytest.raises(ar.AttentionError) as caught:
            ours(*arguments, **options)
        assert isinstance(caught.value, RuntimeError)
        return
    found = ours(*arguments, **options)
    torch.testing.assert_close(found, expected)
    leaves = [each for each in arguments if type(each) is torch.Tensor and each.requires_grad]
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (found, expected)))


@settings(max_examples=300)
@given(calls(faulty=False))
def test_outputs_and_gradients_are_torchs(call):
    compare(call)


@settings(max_examples=300)
@given(calls(faulty=True))
def test_it_refuses_what_torch_refuses(call):
    compare(call)


Q, K = torch.randn(2, 4, 3, 8), torch.randn(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((Q[0, 0, 0],) * 3, {}, r"query must be \(..., length, size\)"),
        ((Q, None, K), {}, "key must be a tensor"),
        ((Q, K.half(), K), {}, "one floating dtype"),
        ((Q.int(), K.int(), K.int()), {}, "one floating dtype"),
        ((Q, K.to("meta"), K), {}, "one device"),
        ((Q, K, K[:, :, :4]), {}, "S, Dv"),
        ((Q, K[:, :2], K[:, :2]), {}, "pass enable_gqa=True"),
        ((Q, K[:, :3], K[:, :3]), {"enable_gqa": True}, "must divide"),
        ((Q, K, K, torch.ones(2, 5)), {}, "does not broadcast"),
        ((Q, K, K, None, 1.5), {}, "from 0 to 1"),
        ((Q, K, K), {"is_causal": None}, "True or False"),
        ((Q, K, K, causal_upper_left(3, 5)), {"is_causal": True}, "Leave is_causal False"),
        ((Q, K, K, causal_lower_right(3, 6)), {}, "does not broadcast"),
        ((Q, K, K[..., :4], torch.ones(3, 5)), {"is_causal": True}, "together with is_causal"),
    ],
)
def test_a_refusal_names_its_cause(arguments, options, words):
    with pytest.raises((RuntimeError, TypeError, ValueError)), sdpa_kernel(SDPBackend.MATH):
        torchs(*arguments, **options)
    with pytest.raises(ar.AttentionError, match=words):
        ours(*arguments, **options)


@pytest.mark.parametrize(("q", "k"), [(Q, K), (K, Q), (Q, Q)])
def test_a_mask_with_is_causal_is_taken_where_torch_takes_it(q, k):
    mask = torch.randn(q.shape[2], k.shape[2])
    try:
        expected = torchs(q, k, k, mask, is_causal=True)
    except RuntimeError:
        pytest.skip("this torch refuses the pair in every kernel")
    torch.testing.assert_close(ours(q, k, k, mask, is_causal=True), expected)


@pytest.mark.parametrize(
    "arguments",
    [(Q[:0], K[:0], K[:0]), (Q[:, :0], K[:, :0], K[:, :0]), (Q, K[:, :, :0], K[:, :, :0]), (Q, K, K, None, 1.0)],
)
def test_calls_in_which_no_score_counts(arguments):
    assert torch.equal(ours(*arguments), torchs(*arguments))


def test_dropout_drops_and_rescales():
    found = ours(torch.zeros(1, 1, 64, 8), torch.zeros(1, 1, 64, 8), torch.eye(64)[None, None], dropout_p=0.5)
    assert (found * 32).round(decimals=4).unique().tolist() == [0, 1]


def test_autocast_takes_mixed_dtypes():
    with torch.autocast("cpu"):
        arguments = Q, K.half(), K, torch.randn(3, 5).half()
        torch.testing.assert_close(ours(*arguments), torchs(*arguments), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("name", ["torch_sdpa", "seven"])
@pytest.mark.parametrize("q", [Q, Q.transpose(1, 2).contiguous().transpose(1, 2)])
def test_the_output_lies_in_memory_as_torchs_does(q, name):
    with ar.use(name, registry=registry(backend("seven"))):
        assert ours(q, K, K).stride() == torchs(q, K, K).stride()


@pytest.mark.parametrize("bias", [None, causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("q", "k"), [(Q, K), (K, Q)])
def test_no_causal_rule_needs_a_mask(q, k, bias):
    arguments = q, k, k, bias and bias(q.shape[2], k.shape[2]), 0.0, bias is None
    with ar.use(registry=without_masks()):
        torch.testing.assert_close(ours(*arguments), torchs(*arguments))


def test_it_follows_the_config_file(tmp_path, monkeypatch):
    (tmp_path / "attention.yaml").write_text("backend: seven")
    monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(tmp_path / "attention.yaml"))
    with ar.use(registry=registry(backend("seven", rank=None))):
        assert ours(Q, K, K).eq(7).all()
        with ar.use("torch_sdpa"):
            torch.testing.assert_close(ours(Q, K, K), torchs(Q, K, K))


def test_what_no_kernel_can_take_goes_to_torch_with_a_warning():
    with pytest.warns(ar.AttentionWarning, match="torch.func"), sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(torch.vmap(ours)(Q, K, K), torchs(Q, K, K))


def test_the_signature_is_torchs():
    written = "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False"
    found = [each.replace(annotation=each.empty) for each in inspect.signature(ours).parameters.values()]
    assert ", ".join(map(str, found)) == written
    assert written in " ".join(torchs.__doc__.split())
