"""torch_sdpa against the float64 reference, on seeded random problems and on each special path."""

import pytest
import torch

import attn_registry as ar
from attn_backends.torch_sdpa import dense, gather, in_place
from attn_registry import reference
from problems import Draw, assert_gradients_match, assert_matches, check


def each_seed(count, run):
    for seed in range(count):
        try:
            run(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(name) or real(*arguments))
    return calls


@pytest.mark.parametrize("form", ["dense", "varlen", "prefill", "decode"])
def test_random_problems(form, device):
    each_seed(300, lambda seed: check(Draw(seed, device), form))


@pytest.mark.parametrize("form", ["dense", "varlen"])
def test_random_gradients(form, device):
    each_seed(250, lambda seed: check(Draw(seed, device), form, grad=True))


@pytest.mark.parametrize("form", ["dense", "prefill", "decode"])
def test_budgets_so_small_that_heads_batches_and_blocks_are_all_cut(form, monkeypatch):
    monkeypatch.setattr(dense, "_CPU_SCORES", 3000)
    monkeypatch.setattr(gather, "_CPU_BYTES", 1)
    each_seed(80, lambda seed: check(Draw(1000 + seed), form, grad=form == "dense"))


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(("kv_len", "window"), [(1024, None), (1100, None), (2000, (900, 0))])
@pytest.mark.parametrize("masked", [False, True])
def test_one_query_over_keys_that_stream_from_memory(heads_first, kv_len, window, masked):
    q, k, v = torch.randn(2, 1, 16, 128), torch.randn(2, kv_len, 8, 128), torch.randn(2, kv_len, 8, 128)
    if heads_first:
        k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (k, v))
    options = {"causal": True, "window": window, "mask": torch.rand(2, 1, 1, kv_len) < 0.7 if masked else None}
    result = ar.attention(q, k, v, **options, return_lse=True)
    assert_matches(result, reference.attention(q, k, v, **options), q.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("q_len", "kv_len"), [(700, 700), (450, 900), (900, 600)])
@pytest.mark.parametrize("window", [(0, 0), (37, 0), (20, 45), (0, 70)])
def test_a_window_that_is_short_beside_its_sequence(window, q_len, kv_len, dtype, monkeypatch):
    taken = spy(monkeypatch, dense, "attend_regular")
    q, (k, v) = torch.randn(2, q_len, 4, 8, dtype=dtype), torch.randn(2, 2, kv_len, 2, 8, dtype=dtype)
    options = {"window": window, "sinks": torch.randn(4)}
    assert_matches(ar.attention(q, k, v, **options, return_lse=True), reference.attention(q, k, v, **options), dtype)
    assert_matches(ar.attention(q, k, v, window=window), reference.attention(q, k, v, window=window), dtype)
    assert taken


@pytest.mark.parametrize("window", [None, (150, 0)])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 2.0}, {"sinks": torch.ones(4), "alibi_slopes": torch.arange(4) / 9}]
)
def test_decode_reads_a_large_cache_in_place(window, options, monkeypatch):
    monkeypatch.setattr(in_place, "_LEAST_BYTES", 0)
    taken = spy(monkeypatch, in_place, "attend_in_place")
    lengths, table = [700, 3, 0, 64, 257, 690], torch.randperm(6 * 100).view(6, 100)
    q, k, v = torch.randn(6, 4, 16), torch.randn(600, 7, 2, 16), torch.randn(600, 7, 2, 24)
    for pages, length in zip(table, lengths, strict=True):
        unused = torch.arange(length, 700)
        k[pages[unused // 7], unused % 7] = v[pages[unused // 7], unused % 7] = torch.nan
    result = ar.paged_attention(q, k, v, table, lengths, window=window, return_lse=True, **options)
    assert_matches(result, reference.paged_attention(q, k, v, table, lengths, window=window, **options), q.dtype)
    assert taken


def test_a_long_paged_request_beside_a_short_one():
    q, k, v = torch.randn(2, 4, 16), torch.randn(400, 16, 2, 16), torch.randn(400, 16, 2, 16)
    arguments = (q, k, v, torch.randperm(800).view(2, 400) % 400, [6001, 3])
    slopes = torch.rand(4) / 1000
    result = ar.paged_attention(*arguments, alibi_slopes=slopes, return_lse=True)
    assert_matches(result, reference.paged_attention(*arguments, alibi_slopes=slopes), q.dtype)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_inputs_expanded_along_an_axis(axis, device):
    q, k, v = (torch.randn(2, 40, 4, 8, device=device).narrow(axis, 0, 1).expand(2, 40, 4, 8) for _ in range(3))
    assert_matches(ar.attention(q, k, v, causal=True), reference.attention(q, k, v, causal=True), q.dtype)


def test_a_float32_mask_keeps_its_precision_beside_bfloat16_inputs():
    q, k, v = torch.randn(3, 1, 8, 1, 8).bfloat16()
    mask = 1000 + torch.randn(8, 8)
    assert_matches(ar.attention(q, k, v, mask=mask), reference.attention(q, k, v, mask=mask), q.dtype)


def test_a_sink_of_minus_infinity_is_no_sink():
    q, k, v = torch.randn(1, 5, 2, 8), torch.randn(1, 2, 2, 8), torch.randn(1, 2, 2, 8)
    options = {"causal": True, "sinks": torch.tensor([-torch.inf, 0.5]), "mask": torch.rand(5, 2) < 0.5}
    assert_matches(ar.attention(q, k, v, **options, return_lse=True), reference.attention(q, k, v, **options), q.dtype)


def test_the_output_of_a_tiled_call_can_be_changed_in_place_while_training():
    q, k, v = (torch.randn(1, 200, 2, 8, requires_grad=True) for _ in range(3))
    out = ar.attention(q, k, v, softcap=5.0).mul_(2)
    assert_gradients_match(out, [2 * reference.attention(q, k, v, softcap=5.0)[0]], [q, k, v], q.dtype)


class TestDropout:
    """With V as the identity, the output shows the weights themselves."""

    def weights(self, device, dropout, **options):
        torch.manual_seed(1)
        q, k = torch.randn(2, 1, 200, 2, 200, device=device)
        v = torch.eye(200, device=device)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
        return ar.attention(q, k, v, dropout=dropout, **options), v

    @pytest.mark.parametrize("options", [{}, {"causal": True, "window": (50, 0)}, {"softcap": 5.0}])
    def test_drops_its_share_and_scales_the_rest(self, device, options):
        plain, dropped = (self.weights(device, dropout, **options)[0] for dropout in (0.0, 0.25))
        kept = dropped != 0
        assert kept.sum() / (plain != 0).sum() == pytest.approx(0.75, abs=0.02)
        torch.testing.assert_close(dropped[kept], plain[kept] / 0.75)

    def test_backward_drops_the_same_weights(self, device):
        out, v = self.weights(device, 0.5, causal=True, window=(50, 0))
        upstream = torch.randn_like(out)
        (grad,) = torch.autograd.grad(out, v, upstream)
        torch.testing.assert_close(grad, torch.einsum("bihj,bihd->bjhd", out, upstream), atol=1e-4, rtol=1e-4)

    def test_follows_the_seed_and_differs_between_calls(self, device):
        q = torch.randn(1, 20, 2, 8, device=device)
        torch.manual_seed(3)
        first, second = ar.attention(q, q, q, dropout=0.5), ar.attention(q, q, q, dropout=0.5)
        torch.manual_seed(3)
        assert torch.equal(ar.attention(q, q, q, dropout=0.5), first)
        assert not torch.equal(first, second)
