"""Memory grows with length, not length squared."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_registry as ar
from attn_backends.torch_sdpa import dense

pytestmark = pytest.mark.slow


class Peak(TorchDispatchMode):
    """The most bytes that operators' results hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        for storage in ((each.values() if each.is_sparse_csr else each).untyped_storage() for each in tensors):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.most = max(self.most, sum(self.live.values()))
        return result


def dense_call(extra_keys=0, size_v=8, **options):
    def call(length, grad):
        q, k, v = (
            torch.randn(1, length + extra, 2, size, requires_grad=grad)
            for extra, size in ((0, 8), (extra_keys, 8), (extra_keys, size_v))
        )
        given = {name: value(length) if callable(value) else value for name, value in options.items()}
        result = ar.attention(q, k, v, **given)
        return result[0] if isinstance(result, tuple) else result

    return call


def varlen_call(length, grad):
    q = torch.randn(length, 2, 8, requires_grad=grad)
    return ar.varlen_attention(q, q, q, [0, 9, length], [0, 5, length], causal=True)


def prefill_call(length, grad):
    cache = torch.randn(length // 8, 16, 2, 8)
    return ar.paged_attention(
        torch.randn(length, 2, 8), cache, cache, [[*range(len(cache))]], [2 * length], [0, length]
    )


def decode_call(length, grad):
    cache = torch.randn(length // 4, 16, 2, 8)
    return ar.paged_attention(torch.randn(4, 4, 8), cache, cache, torch.arange(len(cache)).view(4, -1), [length] * 4)


CALLS = {
    "causal": dense_call(causal=True),
    "prefix": dense_call(extra_keys=5, causal=True),
    "wide window": dense_call(window=lambda length: (length // 2, None)),
    "soft cap": dense_call(softcap=5.0),
    "alibi": dense_call(alibi_slopes=torch.ones(2) / 100),
    "sinks and lse": dense_call(causal=True, sinks=torch.ones(2), return_lse=True),
    "dropout": dense_call(dropout=0.1),
    "V size": dense_call(size_v=4),
    "padding": dense_call(causal=True, mask=lambda length: torch.arange(length) > 3),
    "expanded padding": dense_call(mask=lambda length: (torch.arange(length) > 3).expand(1, 2, length, length)),
    "query mask": dense_call(mask=lambda length: (torch.arange(length) > 3)[:, None]),
    "spans": dense_call(causal=True, window=(99, 0), spans=lambda length: [[(9, length // 2)]]),
    "selected keys": dense_call(key_indices=lambda length: torch.arange(16).expand(1, length, -1)),
    "varlen": varlen_call,
    "prefill": prefill_call,
    "decode": decode_call,
    "narrow window": dense_call(window=(31, 0)),
}


def growth(call, grad):
    peaks = []
    for length in (512, 5120):
        with Peak() as peak:
            out = call(length, grad)
            if out.requires_grad:
                out.sum().backward()
        peaks.append(peak.most)
    return peaks[1] / peaks[0]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_ten_times_the_length_takes_about_ten_times_the_memory(name, grad, monkeypatch):
    # The fixed budget is far above these sizes, and would hide how memory grows beyond it.
    monkeypatch.setattr(dense, "_CPU_SCORES", 1 << 15)
    assert growth(CALLS[name], grad) < 11


def test_the_measure_sees_a_square():
    assert growth(dense_call(mask=lambda length: torch.rand(length, length)), grad=False) > 50
