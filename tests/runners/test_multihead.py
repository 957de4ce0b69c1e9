"""`nn.MultiheadAttention` and torch's Transformer layers, held to what they give by themselves."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from plain import transformer_inputs
from tiny import without_masks

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")


class Subclass(nn.MultiheadAttention):
    """It reaches us through torch's function."""

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options)


def hidden(shape, kind):
    """The first key is never hidden."""
    mask = (torch.rand(shape) > 0.6) & (torch.arange(shape[-1]) > 0)
    blocked = torch.zeros(shape, dtype=torch.float64).masked_fill(mask, -torch.inf)
    return {"bool": mask, "blocked": blocked, "bias": blocked + torch.randn(shape)}[kind]


KINDS = st.sampled_from([None, "bool", "blocked", "bias"])


@settings(max_examples=200)
@given(
    st.sampled_from([nn.MultiheadAttention, Subclass]),
    st.fixed_dictionaries(dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], st.booleans())),
    st.sampled_from(["self", "memory", "apart", "other widths"]),
    st.sampled_from([(), (1,), (3,)]),
    KINDS,
    KINDS,
    st.sampled_from(["shared", "by head", "causal"]),
)
def test_outputs_and_gradients_are_torchs(kind, fields, sources, batch, padding, mask, mask_shape):
    widths = (6, 10) if sources == "other widths" else (8, 8)
    theirs = kind(8, 2, kdim=widths[0], vdim=widths[1], dtype=torch.float64, **fields)
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=0.5)
    lengths = (4, 4) if sources == "self" else (4, 5)

    def made(length, width):
        shape = (*batch, length) if fields["batch_first"] else (length, *batch)
        return torch.randn(*shape, width, dtype=torch.float64, requires_grad=True)

    query = made(4, 8)
    key = query if sources == "self" else made(5, widths[0])
    value = key if sources in ("self", "memory") else made(5, widths[1])
    options = {"need_weights": False, "key_padding_mask": padding and hidden((*batch, lengths[1]), padding)}
    if mask and mask_shape == "causal":
        options |= {"attn_mask": torch.ones(lengths, dtype=torch.bool).triu(1), "is_causal": True}
    elif mask:
        options["attn_mask"] = hidden((2 * (batch or (1,))[0],) * (mask_shape == "by head") + lengths, mask)

    with ar.enable(ours := copy.deepcopy(theirs)) as handle, handle.record():
        results = []
        for each in (ours, theirs):
            out, weights = each(query, key, value, **options)
            results.append((out, weights, torch.autograd.grad(loss_of(out), [query, key, value, *each.parameters()])))
        assert (bool(handle.usage), handle.unreached) == (True, [])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"attn_mask": torch.zeros(1, 4)},
        {"attn_mask": torch.zeros(2, 4, 4)},
        {"attn_mask": torch.zeros(4, 4, dtype=torch.int64)},
        {"key_padding_mask": torch.zeros(1, 4)},
    ],
)
def test_what_torch_refuses_gets_torchs_error(options):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(4, 3, 8)
    with pytest.raises((AssertionError, RuntimeError)) as before:
        layer(x, x, x, need_weights=False, **options)
    with ar.enable(layer) as handle:
        with pytest.raises(before.type) as after:
            layer(x, x, x, need_weights=False, **options)
        assert (str(after.value), handle.unreached) == (str(before.value), [])


@pytest.mark.parametrize("kind", [nn.MultiheadAttention, Subclass])
def test_a_call_that_wants_the_weights_runs_as_before_and_is_reported(kind):
    layer, x = kind(8, 2), torch.randn(4, 3, 8)
    expected, handle = layer(x, x, x), ar.enable(layer)
    assert handle.unreached == []
    torch.testing.assert_close(layer(x, x, x), expected)
    assert f"Not reached: {kind.__name__}: it asks for the attention weights" in str(handle)


def test_dropout_follows_training():
    ar.enable(layer := nn.MultiheadAttention(8, 2, dropout=0.5))
    x = torch.randn(4, 3, 8)
    for training in (True, False):
        first, second = (layer.train(training)(x, x, x, need_weights=False)[0] for _ in range(2))
        assert torch.equal(first, second) is not training


@pytest.mark.parametrize("registry", [None, without_masks()], ids=["torch_sdpa", "without masks"])
@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
def test_a_transformer_trains_as_before(batch_first, norm_first, registry):
    def run(own):
        out = own(
            **{
                name: each.to(next(own.parameters()).dtype) if each.is_floating_point() else each
                for name, each in inputs.items()
            }
        )
        return out, gradients(loss_of(out), own)

    model = nn.Transformer(16, 2, 2, 2, 16, 0.0, batch_first=batch_first, norm_first=norm_first)
    inputs = transformer_inputs([7, 4, 2], 5, 16, batch_first)
    inputs["tgt_key_padding_mask"] = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    own = Baseline(model, run)
    with ar.enable(model, registry=registry) as handle:
        own.check(model)
    found = {(each.component, each.role) for each in handle.selections}
    assert found == {("encoder", "self"), ("decoder", "self"), ("decoder", "cross")}


@pytest.mark.parametrize("lengths", [[7, 7], [7, 4, 2]])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_inference_fast_path_is_reached_and_padding_still_gives_zeros(lengths, mode):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()
    with mode():
        inputs = transformer_inputs(lengths, 1, 16)
        source, padding = inputs["src"], inputs["src_key_padding_mask"]
        with torch.profiler.profile() as profile:
            expected = model(source, src_key_padding_mask=padding)
        assert "aten::_transformer_encoder_layer_fwd" in {each.key for each in profile.key_averages()}
        with ar.enable(model, registry=without_masks()) as handle, handle.record():
            torch.testing.assert_close(model(source, src_key_padding_mask=padding), expected)
    assert [each.calls for each in handle.usage] == [2]
    assert [each.activation_relu_or_gelu for each in model.layers] == [1, 1]


@torch.no_grad()
def test_a_mask_that_is_changed_in_place_is_read_again():
    theirs, x, padding = nn.MultiheadAttention(8, 2), torch.randn(4, 2, 8), torch.zeros(2, 4)
    ar.enable(ours := copy.deepcopy(theirs))
    for value in (0, -torch.inf, -1):
        padding[0, 2] = value
        torch.testing.assert_close(*(each(x, x, x, padding, False) for each in (ours, theirs)))
