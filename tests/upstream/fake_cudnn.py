"""CPU kernels for torch's cuDNN operator, behind its real schema and autograd formula."""

import torch

from arithmetic import assert_aligned, attend


def install(sm):
    library = install.library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")


def compute(q, k, v, bias, dropout, causal, seed, scale):
    if bias is not None:
        assert (bias.ndim, bias.dtype, bias.shape[2:]) == (4, q.dtype, (q.shape[2], k.shape[2]))
        assert_aligned(bias)
    scores = (*q.shape[:3], k.shape[2])
    bias = torch.zeros(scores) if bias is None else bias.float().expand(scores)
    # Its causal rule is aligned top-left.
    bias = bias.masked_fill(torch.ones(scores[2:], dtype=torch.bool).triu(1), -torch.inf) if causal else bias
    kept = (torch.rand(scores, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)
    rows = zip(*(each.transpose(1, 2) for each in (q, k, v)), bias, kept, strict=True)
    out, lse = map(torch.stack, zip(*(attend(*qkv, scale, bias=b, dropout=d) for *qkv, b, d in rows), strict=True))
    # Nobody has established what it gives for a row without keys.
    spoilt = torch.where(lse == -torch.inf, torch.nan, 1)
    return (out * spoilt[..., None]).transpose(1, 2), (lse * spoilt).mT[..., None]


def forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    assert 1 not in (q.shape[2], k.shape[2])
    assert_aligned(q, k, v)
    seed = torch.randint(2**31, ())
    out, lse = compute(q, k, v, bias, dropout, causal, seed, scale)
    return out.to(q.dtype), lse if with_lse else None, None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def backward(grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert lse is not None
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        return torch.autograd.grad(compute(*leaves, bias, dropout, causal, seed, scale)[0], leaves, grad.float())
