import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from attn_registry.testing import assert_conforms


def test_every_claim_holds():
    assert_conforms("flex_attention")


def test_new_lengths_windows_caps_and_scales_compile_nothing():
    def attend(length, **options):
        q, k, v = torch.randn(3, 2, length, 4, 64)
        options |= {"causal": True}
        out = ar.attention(q, k[:, :, :2], v[:, :, :2], **options, backend="flex")
        expected, _ = reference.attention(q, k[:, :, :2], v[:, :, :2], **options)
        torch.testing.assert_close(out.double(), expected, atol=3e-5, rtol=3e-5)

    attend(200, window=(9, 0), softcap=5.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        attend(333, window=(140, 0), softcap=2.0, scale=0.2)
        attend(700, softcap=30.0)


@pytest.mark.parametrize(
    ("platform", "form", "wins"), [("cpu", "varlen", False), ("h100", "varlen", True), ("h100", "dense", False)]
)
def test_it_is_chosen_where_it_beats_the_fallback(platform, form, wins):
    spec = ar.Spec(num_heads=8, head_size=64, dtype="bfloat16", form=form)
    assert (ar.select(spec, allowed="flex/torch_sdpa", platform=platform).backend == "flex_attention") is wins
