"""Stands in for the two operators below FlashAttention-3's Python layer. None of its C++ checks is reached."""

import inspect
import sys
import types

import torch

from arithmetic import assert_aligned, flash, flash_gradients


def install(sm):
    for name in ("fa3_fwd", "fa3_fwd._C"):
        sys.modules[name] = types.ModuleType(name)
    import fa3_fwd_interface as upstream

    for operator, kernel in ((upstream._flash_attn_forward, forward), (upstream._flash_attn_backward, backward)):
        operator.register_kernel("cpu")(by_name(operator._init_fn, kernel))


def by_name(original, kernel):
    def call(*values):
        arguments = inspect.signature(original).bind(*values)
        arguments.apply_defaults()
        return kernel(arguments.arguments)

    return call


def forward(arguments):
    q, k, v = (arguments[name] for name in "qkv")
    assert q.dtype == k.dtype == v.dtype
    assert_aligned(q, k, v)
    out, lse = flash(arguments)
    return (
        out.to(torch.bfloat16 if q.element_size() == 1 else q.dtype),
        lse.contiguous(),
        torch.empty(0),
        torch.empty(0),
    )


def backward(arguments):
    assert_aligned(arguments["dout"])
    found = flash_gradients(arguments | {"causal": arguments["is_causal"]}, arguments["dout"])
    for name, gradient in zip(("dq", "dk", "dv"), found, strict=True):
        arguments[name].copy_(gradient)
    return torch.empty(0)
