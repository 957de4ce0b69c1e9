import pytest
import torch

import attn_registry as ar
from attn_registry import reference
from problems import assert_gradients_match, assert_matches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parts_merge_to_the_whole_with_gradients(dtype):
    q, k, v = (torch.randn(2, 9, 2, 8, dtype=dtype, requires_grad=True) for _ in range(3))
    mask = torch.rand(9, 9) < 0.3
    mask[0] = False
    cuts = (slice(0, 4), slice(4, 4), slice(4, 9))
    parts = [ar.attention(q, k[:, cut], v[:, cut], mask=mask[:, cut], return_lse=True) for cut in cuts]
    merged, whole = ar.merge_attention(*zip(*parts, strict=True)), reference.attention(q, k, v, mask=mask)
    assert_matches(merged, whole, dtype)
    assert_gradients_match(merged, whole, [q, k, v], dtype)


def test_a_part_without_keys_is_ignored_whatever_it_holds():
    out, lse = ar.merge_attention(torch.tensor([[[3.0]], [[torch.nan]]]), torch.tensor([[900.0], [-torch.inf]]))
    assert (out.item(), lse.item()) == (3.0, 900.0)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "outs must be a list with at least one"),
        ([torch.ones(2, 3), torch.ones(2, 4)], [torch.ones(2)] * 2, "outs must be floats of one shape"),
        ([torch.ones(2, 3)] * 2, [torch.ones(2)], "lses must hold one tensor for each"),
        ([torch.ones(2, 3)], [None], "Each of lses must be a torch.Tensor"),
    ],
)
def test_bad_parts(outs, lses, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.merge_attention(outs, lses)
