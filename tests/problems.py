"""Random attention problems, and their comparison with the float64 reference."""

import itertools
import random

import torch

import attn_registry as ar
from attn_registry import reference

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_matches(result, expected, dtype):
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert out.dtype == dtype
    torch.testing.assert_close(out.cpu().double(), expected[0], atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    if lse is not None:
        assert lse.dtype == torch.float32
        tolerance = max(TOLERANCE[dtype], TOLERANCE[torch.float32])
        torch.testing.assert_close(lse.cpu().double(), expected[1], atol=tolerance, rtol=tolerance)


def assert_gradients_match(result, expected, leaves, dtype):
    """One random weighting of the output, and of the LSE where it is finite."""
    results = result if isinstance(result, tuple) else (result,)
    weights = [torch.randn(each.shape).to(dtype).double() for each in results]

    def gradients(values):
        total = sum((v.cpu().double().nan_to_num(neginf=0) * w).sum() for v, w in zip(values, weights, strict=False))
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    tolerance = max(TOLERANCE[dtype], 1e-6)
    for found, wanted in zip(gradients(results), gradients(expected), strict=True):
        # Gradients are sums over whole rows, so their error follows the largest of them.
        size = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
        torch.testing.assert_close(found, wanted, atol=tolerance * size, rtol=tolerance)


def offsets(lengths):
    return [0, *itertools.accumulate(lengths)]


class Draw:
    """Everything about one problem follows from its seed."""

    def __init__(
        self, seed, device="cpu", lengths=(0, 1, 2, 7, 16, 17, 70, 150, 300), sizes=(1, 8, 12, 16), chunks=True
    ):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.device, self.lengths = device, lengths
        dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float16]
        self.dtype = self.pick(*dtypes, *([] if device == "mps" else [torch.float64]))
        self.kv_heads = self.pick(1, 2, 3)
        self.heads = self.kv_heads * self.pick(1, 1, 2, 4)
        self.size = self.pick(*sizes)
        self.size_v = self.maybe(self.pick(*sizes), 0.15) or self.size
        self.return_lse = self.chance(0.4)
        self.options = {
            "causal": self.pick(None, True, True, False),
            "window": self.maybe((self.pick(None, 0, 3, 40, 1100), self.pick(None, 0, 2, 90)), 0.45),
            "scale": self.maybe(self.pick(0.1, 0.4, 0.4, 0.0, -0.3), 0.3),
            "softcap": self.maybe(self.pick(1.5, 30.0), 0.2),
            "sinks": self.maybe(torch.randn(self.heads, device=device), 0.25),
            "alibi_slopes": self.maybe(torch.rand(self.heads, device=device) / 16, 0.2),
        }
        # From a generator of its own, so that each seed keeps the rest of its problem.
        if chunks and (chunk := random.Random(~seed).choice([None] * 12 + [1, 3, 16, 64, 130])):
            self.options["chunk"] = chunk

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, value, probability):
        return value if self.chance(probability) else None

    def tensor(self, *shape):
        """Contiguous, with two axes swapped in memory, or a slice that skips elements."""
        layout = self.pick("plain", "plain", "swapped", "sliced", "offset")
        options = {"dtype": self.dtype, "device": self.device}
        if layout == "swapped":
            return torch.randn(*shape[:-3], shape[-2], shape[-3], shape[-1], **options).transpose(-2, -3)
        wide = torch.randn(*shape[:-1], 2 * shape[-1] + 1, **options)
        if layout == "offset":
            return wide[..., 1 : shape[-1] + 1]
        return wide[..., 1::2] if layout == "sliced" else wide[..., 1::2].contiguous()

    def qkv(self, q_axes, kv_axes):
        return (
            self.tensor(*q_axes, self.heads, self.size),
            self.tensor(*kv_axes, self.kv_heads, self.size),
            self.tensor(*kv_axes, self.kv_heads, self.size_v),
        )

    def dense(self):
        batch, q_len = self.pick(1, 2, 3), self.pick(*self.lengths)
        kv_len = self.pick(q_len, *self.random.sample(self.lengths, 2))
        if self.chance(0.4):
            full = (batch, self.heads, q_len, kv_len)
            shape = [self.pick(1, size) for size in full[:3]] + [self.pick(1, *[kv_len] * 5)]
            keep = torch.rand(shape[self.pick(0, 0, 2) :], device=self.device) < self.pick(0.1, 0.8)
            additive = torch.randn(keep.shape, device=self.device).to(self.dtype).masked_fill(~keep, -torch.inf)
            wide = additive.to(torch.promote_types(self.dtype, torch.float32))
            self.options["mask"] = self.pick(keep, keep.expand(full), additive, wide)
        return self.qkv((batch, q_len), (batch, kv_len))

    def varlen(self):
        pairs = [(self.pick(*self.lengths), self.pick(*self.lengths)) for _ in range(self.pick(1, 2, 3))]
        pairs = [pair for q, k in pairs for pair in [(q, self.pick(q, k))] * self.pick(1, 1, 2)]
        cu_q, cu_k = (offsets(lengths) for lengths in zip(*pairs, strict=True))
        return *self.qkv((cu_q[-1],), (cu_k[-1],)), self.indices(cu_q), self.indices(cu_k)

    def paged(self, decode):
        """The unused slots and pages hold NaN, and the unused table entries -1."""
        size = self.pick(1, 3, 16, 64)
        kv_lens = [self.pick(*self.lengths, 700) for _ in range(self.pick(1, 3, 5))]
        q_lens = [1 if decode else self.pick(0, 1, 1, 5, min(length, 80)) for length in kv_lens]
        counts = [-(-length // size) for length in kv_lens]
        ids = iter(torch.randperm(sum(counts) + 2).tolist())
        table = [[next(ids) if at < count else -1 for at in range(max(counts) + 1)] for count in counts]
        q, k, v = self.qkv((sum(q_lens),), (sum(counts) + 2, size))
        used = torch.zeros(k.shape[:2], dtype=torch.bool)
        for row, length in zip(table, kv_lens, strict=True):
            tokens = torch.arange(length)
            used[torch.tensor(row)[tokens // size], tokens % size] = True
        k[~used] = v[~used] = torch.nan
        if self.device != "mps" and self.chance(0.25):
            fp8 = self.pick(torch.float8_e4m3fn, torch.float8_e5m2)
            k, v = k.to(fp8), v.to(fp8)
            self.options |= {"k_scale": 0.7, "v_scale": 1.3}
        return q, k, v, self.indices(table), self.indices(kv_lens), None if decode else self.indices(offsets(q_lens))

    def indices(self, values):
        return self.pick(values, torch.tensor(values), torch.tensor(values, dtype=torch.int32, device=self.device))

    def arguments(self, form):
        return self.dense() if form == "dense" else self.varlen() if form == "varlen" else self.paged(form == "decode")


def check(draw, form, grad=False, disguise=lambda tensor: tensor, backend="torch_sdpa", bias_grad=True):
    """Runs one random problem through a backend and the reference."""
    name = {"dense": "attention", "varlen": "varlen_attention"}.get(form, "paged_attention")
    arguments = draw.arguments(form)
    extras = [each for each in draw.options.values() if torch.is_tensor(each) and each.is_floating_point()]
    extras = [each for each in extras if bias_grad or each is draw.options["sinks"]]
    leaves = [each for each in (*arguments[:3], *extras) if grad and (each is arguments[2] or draw.chance(0.7))]
    for leaf in leaves:
        leaf.requires_grad_()
    before = [each.detach().double().cpu().clone() for each in arguments[:3]] if draw.device != "mps" else None

    given = (*map(disguise, arguments[:3]), *arguments[3:])
    result = getattr(ar, name)(*given, **draw.options, return_lse=draw.return_lse, backend=backend)
    expected = getattr(reference, name)(*arguments, **draw.options)
    assert_matches(result, expected, draw.dtype)
    if grad:
        assert_gradients_match(result, expected, leaves, draw.dtype)
    for old, new in zip(before or (), arguments, strict=False):
        torch.testing.assert_close(new.detach().double().cpu(), old, atol=0, rtol=0, equal_nan=True)
