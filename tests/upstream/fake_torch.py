"""CPU kernels for torch's FlashAttention operator, behind its real schema and autograd formula.

torch's host code is a copy of FlashAttention-2's, so the calls go on to that, and from there to fake_fa2.py.
"""

import torch


def install(sm):
    global host
    import flash_attn_2_cuda as host

    library = install.library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")


def window(window_size_left=None, window_size_right=None, **_):
    return [-1 if side is None else side for side in (window_size_left, window_size_right)]


def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **options):
    assert options.get("alibi_slopes") is None, "This flash attention build does not support alibi."
    assert (cu_q is None) == (cu_k is None)
    rules = (causal, *window(**options), 0.0, debug, None)
    if cu_q is None:
        out, lse, _, seed = host.fwd(q, k, v, None, None, dropout, scale, *rules)
    else:
        used, table = options.get("seqused_k"), options.get("block_table")
        assert (used is None) == (table is None)
        assert used is None or torch.equal(used, cu_k.diff())
        sequences = (cu_q, cu_k, None, None, table, None, max_q, max_k)
        out, lse, _, seed = host.varlen_fwd(q, k, v, None, *sequences, dropout, scale, False, *rules)
    return out, lse, seed, torch.empty(0), torch.empty(0)


def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, seed, unused, *, scale, **options):
    tensors = (grad.contiguous(), q, k, v, out.contiguous(), lse, None, None, None)
    rules = (causal, *window(**options), 0.0, False, None, seed)
    if cu_q is None:
        return tuple(host.bwd(*tensors, None, dropout, scale, *rules)[:3])
    return tuple(host.varlen_bwd(*tensors, cu_q, cu_k, None, max_q, max_k, dropout, scale, False, *rules)[:3])
