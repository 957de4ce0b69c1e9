"""The CUDA and MPS branches, run on CPU tensors that pose as theirs.

torch's CUDA ops get CPU kernels here, so calls pass through their real schemas and autograd formulas. The
kernels enforce the ops' documented input rules, and are spiteful where those promise nothing. They are our
reading of the ops, not the ops: test_cuda_gates.py asks torch itself, and only a GPU can show the rest.
"""

from collections import Counter

import pytest
import torch
from torch.nn.functional import pad

import attn_registry as ar
from attn_backends.torch_sdpa import dense, fused, paged
from attn_registry import reference
from problems import Draw, check

pytestmark = pytest.mark.slow

CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
#: How far the efficient kernel's offsets into one head's bias reach.
SCORES = [2**32]


class AsCuda(torch.Tensor):
    is_cuda, is_cpu = True, False


class AsMps(AsCuda):
    is_cuda, is_cpu = False, False


def attend(q, k, v, bias, causal, scale):
    for each in (q, k, v):
        assert each.stride(-1) == 1
        assert each.numel()
        assert len(each) <= 65_535, "the batch is an axis of the grid"
        assert not any(offset % 8 for offset in (*each.stride()[:-1], each.storage_offset(), each.shape[-1]))
    assert not causal or (q.shape[2] == k.shape[2] and bias is None)
    size = max(q.shape[3], v.shape[3])
    out, lse = CPU_FLASH(*widened(size, q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    if bias is not None:
        out = out.masked_fill(bias.eq(-torch.inf).all(-1, keepdim=True), torch.nan)
    return out[..., : v.shape[3]].contiguous(), lse


def differentiate(grad, q, k, v, bias, out, lse, causal, scale):
    assert lse.shape[2] >= q.shape[2], "the forward pass kept no LSE"
    size = max(q.shape[3], v.shape[3])
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *widened(size, grad, q, k, v, out), lse[..., : q.shape[2]], 0.0, causal, attn_mask=bias, scale=scale
    )
    return tuple(found[..., : like.shape[3]] for found, like in zip(grads, (q, k, v), strict=True))


def widened(size, *tensors):
    return [pad(each, (0, size - each.shape[3])).contiguous() for each in tensors]


@pytest.fixture
def calls(monkeypatch):
    seen, nothing = Counter(), torch.empty(0)

    def flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        seen["flash"] += 1
        assert q.element_size() == 2
        assert q.shape[3] == v.shape[3]
        return *attend(q, k, v, None, is_causal, scale), nothing, nothing, q.shape[2], k.shape[2], *[nothing] * 3

    def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, p, causal, seed, offset, *, scale=None):
        return differentiate(grad, q, k, v, None, out, lse, causal, scale)

    def efficient(q, k, v, bias, keep_lse, dropout_p=0.0, is_causal=False, *, scale=None):
        seen["efficient"] += 1
        assert q.shape[1] == k.shape[1]
        if bias is not None:
            assert (bias.shape, bias.dtype, bias.stride(3)) == ((*q.shape[:3], k.shape[2]), q.dtype, 1)
            assert bias.shape[2] * bias.stride(2) <= SCORES[0], "the offset into the bias overflows"
            assert k.shape[1] == 1 or (k.stride(1) and v.stride(1)), "it misreads expanded heads"
            assert not any(offset % 8 for offset in (*bias.stride()[:3], bias.storage_offset()))
        out, lse = attend(q, k, v, bias, is_causal, scale)
        return out, pad(lse, (0, -q.shape[2] % 32), value=torch.nan) if keep_lse else lse[..., :0], nothing, nothing

    def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale=None):
        return *differentiate(grad, q, k, v, bias, out, lse, causal, scale), None

    def public(q, k, v, bias, *arguments, **options):
        seen["public"] += 1
        assert len(q) <= 65_535
        seen["risky for cuDNN"] += bias is not None or q.shape[2] == 1
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, *arguments, **options)

    def flash_fits(params):
        return params.query.element_size() == 2 and params.query.shape[3] == params.value.shape[3]

    def efficient_fits(params):
        return params.query.element_size() <= 4 and params.query.shape[1] == params.key.shape[1]

    monkeypatch.setattr(fused, "scaled_dot_product_attention", public)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", flash_fits)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", efficient_fits)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(dense, "_GPU_ROWS", 100)
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in {
        "flash_attention": flash,
        "flash_attention_backward": flash_backward,
        "efficient_attention": efficient,
        "efficient_attention_backward": efficient_backward,
    }.items():
        library.impl(f"_scaled_dot_product_{name}", kernel, "CPU")
    yield seen
    library._destroy()


@pytest.fixture
def gpu_blocks(monkeypatch):
    """Plans that pad as a GPU's do, with whole blocks of padding."""
    block_shape, locate = paged._block_shape, paged.PagedPlan._locate
    monkeypatch.setattr(paged, "_block_shape", lambda keys, on_cpu: block_shape(keys, False))
    monkeypatch.setattr(
        paged.PagedPlan, "_locate", lambda plan, ids, shape: locate(plan, ids.as_subclass(AsCuda), shape)
    )


def run(form, disguise, seeds):
    for seed in seeds:
        draw = Draw(seed, sizes=(8, 16, 16, 12))
        # Mostly problems that a fused kernel can take.
        draw.options |= {"softcap": None, "alibi_slopes": None} if seed % 4 else {}
        try:
            check(draw, form, grad=form in ("dense", "varlen") and seed % 2, disguise=lambda x: x.as_subclass(disguise))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_cuda_branches(form, calls, gpu_blocks):
    switches = torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.cudnn_sdp_enabled
    before = [switch() for switch in switches]
    run(form, AsCuda, range(200))
    assert calls["efficient"] > 10
    assert calls["flash"] or form == "decode"
    assert (calls["public"] > 0, calls["risky for cuDNN"]) == (form == "dense", 0)
    assert [switch() for switch in switches] == before


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_mps_branches(form, calls, gpu_blocks):
    run(form, AsMps, range(100))
    assert (calls["public"] > 5, calls["flash"], calls["efficient"]) == (True, 0, 0)


def test_grouped_heads_with_a_float_mask_stay_off_the_math_kernel(calls):
    q, k = (torch.randn(1, 64, heads, 8).bfloat16().as_subclass(AsCuda) for heads in (32, 8))
    ar.attention(q, k, k, mask=torch.randn(64, 64))
    assert calls == {"efficient": 1}


def agrees(q, k, v, **options):
    found = ar.attention(*(each.as_subclass(AsCuda) for each in (q, k, v)), **options)
    expected, _ = reference.attention(q, k, v, **options)
    torch.testing.assert_close(found.as_subclass(torch.Tensor).double(), expected, atol=0.01, rtol=0)


def test_a_mask_past_32_bit_offsets_goes_in_rows(calls, monkeypatch):
    assert SCORES[0] >= fused._MOST_SCORES
    monkeypatch.setattr(fused, "_MOST_SCORES", 1000)
    monkeypatch.setitem(globals(), "SCORES", [1000])
    agrees(*torch.randn(3, 2, 40, 2, 8).half(), mask=torch.rand(40, 40) < 0.7)
    assert calls == {"efficient": 2}


def test_expanded_heads_are_copied_under_a_mask(calls):
    q, k = torch.randn(1, 33, 4, 8).half(), torch.randn(1, 33, 1, 8).half().expand(-1, -1, 4, -1)
    agrees(q, k, k, mask=torch.rand(33, 33) < 0.7)
    assert calls == {"efficient": 1}


@pytest.mark.parametrize(
    ("kv_len", "masked", "kernel"), [(2, False, "public"), (3, False, "flash"), (2, True, "efficient")]
)
def test_a_batch_past_the_grid_takes_two_launches(calls, kv_len, masked, kernel):
    q, k = (torch.randn(65_600, length, 1, 8).half() for length in (2, kv_len))
    agrees(q, k, k, mask=torch.rand(65_600, 1, 2, 2) < 0.7 if masked else None)
    assert calls[kernel] == 2
