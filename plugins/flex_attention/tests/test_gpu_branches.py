"""What only a GPU compiles, checked as far as a CPU allows: through FlexAttention's own unfused implementation."""

import pytest
import torch
from attn_flex.kernel import Flex
from attn_flex.layout import lay_out
from torch.nn.attention import flex_attention as upstream

import attn_registry as ar
from attn_registry.testing import check_call


@pytest.mark.parametrize("reach", [(None, None), (None, 0), (200, 0), (5, 300), (None, 0, 256), (None, None, 150)])
def test_the_block_tables_are_those_of_create_block_mask(reach):
    layout = lay_out([300, 0, 500], [400, 130, 500], ar.Pattern(*reach), torch.device("cpu"))
    theirs = upstream.create_block_mask(
        lambda b, h, q, k: (layout.first[q] <= k) & (k <= layout.last[q]), 1, 1, 800, 1030, "cpu"
    )

    def dense(counts, blocks):
        return [set(row[:count].tolist()) for count, row in zip(counts[0, 0], blocks[0, 0], strict=True)]

    partial, full, partial_by_key, full_by_key = (dense(*layout.tables[at : at + 2]) for at in range(0, 8, 2))
    their_full = dense(theirs.full_kv_num_blocks, theirs.full_kv_indices)
    their_partial = dense(theirs.kv_num_blocks, theirs.kv_indices)
    assert list(map(set.union, partial, full)) == list(map(set.union, their_partial, their_full))
    # torch counts the last, short block of queries as partial.
    assert full[:-1] == their_full[:-1]
    for by_query, by_key in ((partial, partial_by_key), (full, full_by_key)):
        assert by_key == [{at for at, row in enumerate(by_query) if key in row} for key in range(9)]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("form", ["dense", "varlen"])
@pytest.mark.parametrize("chunk", [None, 6])
@pytest.mark.parametrize("needs", [("lse", "grad"), ("sinks", "alibi", "lse", "grad")])
def test_batches_lse_sinks_and_gradients(form, chunk, needs, monkeypatch):
    class AsOnGpu(Flex):
        def __init__(self, setup):
            super().__init__(setup)
            self.packs = form == "varlen"

    (declared,) = (each for each in ar.Registry().backends if each.name == "flex_attention")
    claims = ar.Capability(
        forms=form, dtypes="float32", features=declared.capabilities[1].features, needs_host_lengths=True
    )
    registry = ar.Registry(installed=False)
    registry.register(ar.Backend(name="as_on_gpu", contract=3, hardware="cpu", capabilities=[claims], build=AsOnGpu))
    monkeypatch.setattr(upstream, "_validate_device", lambda *tensors: None)

    options = {"causal": True, "window": (9, 0), "chunk": chunk, "softcap": 2.0, "needs": needs}
    spec = ar.Spec(form=form, num_heads=4, num_kv_heads=2, head_size=16, dtype="float32", **options)
    with torch.compiler.set_stance("force_eager"):
        check_call(ar.Attention(spec, "as_on_gpu", "cpu", registry=registry), [20, 20], [15, 15])
