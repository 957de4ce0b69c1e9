"""Stands in for the two operators below FlashAttention-3's Python layer.

Its C++ is in no package, so the checks and faults here are our reading of it.
"""

import inspect
import sys
import types

import torch

from arithmetic import assert_aligned, flash, flash_gradients

#: The bytes that each call has allocated for its splits.
allocated = []


def install(sm):
    install.sm = sm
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


def check(q, k, v, qv, page_table, k_descale, v_descale, **_):
    size, size_v = q.shape[-1], v.shape[-1]
    assert q.dtype == k.dtype == v.dtype
    assert_aligned(q, k, v, *([] if qv is None else [qv]))
    assert size <= 256, "upstream has no such head size"
    assert size == size_v or (128 < size <= 192 and 96 < size_v <= 128) or (size <= 64 and size_v <= 512)
    if qv is not None:
        assert (size <= 64, size_v >= 256, q.element_size()) == (True, True, 2), "upstream takes no such qv"
        assert qv.shape == (*q.shape[:-1], size_v)
    for scales in (k_descale, v_descale):
        assert scales is None or (scales.shape, scales.dtype) == ((len(page_table), k.shape[2]), torch.float32)


def most_splits(q, k, page_table, max_seqlen_q, num_splits, **_):
    """Left to itself, it fills 132 SMs as if one sequence had the whole table's keys."""
    if num_splits or page_table is None:
        return num_splits or 1
    tiles = k.shape[2] * -(-max_seqlen_q * (q.shape[1] // k.shape[2]) // 64)
    return max(1, min(132 // tiles, page_table.shape[1] * k.shape[1] // 128))


def forward(arguments, sinks=None):
    q, k, v = (arguments[name] for name in "qkv")
    check(**arguments)
    out, lse = flash(arguments, sinks)
    splits = most_splits(**arguments)
    allocated.append(4 * splits * (out.numel() + lse.numel()) if splits > 1 else 0)
    # The host takes this kernel's tiles for 128 keys, and so loads such pages whole. They are of 96.
    by_page = arguments["page_table"] is not None and k.shape[1] % 128 == 0
    if by_page and q.shape[-1] <= 64 < v.shape[-1] <= 192 and arguments["max_seqlen_q"] * q.shape[1] > 192 * k.shape[2]:
        out += torch.nan
    return (
        out.to(torch.bfloat16 if q.element_size() == 1 else q.dtype),
        lse.contiguous(),
        torch.empty(0),
        torch.empty(0),
    )


def backward(arguments):
    assert_aligned(arguments["dout"])
    found = flash_gradients(arguments | {"causal": arguments["is_causal"]}, arguments["dout"])
    if not (arguments["deterministic"] and install.sm == 90):
        # dQ is summed by atomic adds, and only Hopper's kernel can order them.
        found[0] *= 1 + 2e-3 * torch.rand(found[0].shape)
    for name, gradient in zip(("dq", "dk", "dv"), found, strict=True):
        arguments[name].copy_(gradient)
    return torch.empty(0)


def forward_of_fork(arguments, sinks):
    """vLLM's and SGLang's, which take sinks."""
    if sinks is None:
        return forward(arguments)
    q, v = arguments["q"], arguments["v"]
    assert (sinks.dtype, sinks.shape, sinks.is_contiguous()) == (torch.bfloat16, q.shape[1:2], True)
    assert (len(sinks) <= 64, q.shape[-1]) == (True, v.shape[-1]), "upstream takes no sinks for these heads"
    out, lse, *rest = forward(arguments, sinks.float())
    # A tile without keys leaves the sink out.
    return out, lse.masked_fill(forward(arguments)[1] == -torch.inf, -torch.inf), *rest
