"""torch's fused kernels behind one signature, and which of them may take a problem.

They are called as ops, not through `sdpa_kernel`, whose switches are shared by the whole process.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from attn_registry.toolkit import Result

from .problem import Inputs, Rules

#: Takes q, k, v, an additive bias, the causal flag (square problems only) and the rules.
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, Rules], Result]

# The batch is an axis of the CUDA kernels' grids.
_MOST_BATCH = 65_535
# The efficient kernel counts one head's scores in 32 bits, for the bias and for dropout.
_MOST_SCORES = 2**32 - 1


class Fused(NamedTuple):
    run: Run
    #: It reads fewer KV heads than query heads without their being repeated.
    groups: bool
    #: It builds the whole score matrix, so its tiles must stay small.
    quadratic: bool = False
    #: It reads a float32 bias beside 16-bit inputs, and gives 0 for a row without keys (but not its LSE).
    lenient: bool = False


def pick_fused(inputs: Inputs, rules: Rules, biased: bool) -> Fused | None:
    """None where only the explicit formula will do. `biased` says that the kernel will be given a bias."""
    q, k, v, mask, slopes = inputs
    # The CPU kernel hides causal scores before it scales them, and so gives NaN for a scale of 0 or less.
    if rules.softcap is not None or slopes is not None or rules.scale <= 0:
        return None
    if rules.wide_bias and not q.is_cpu:
        return None
    grad = inputs.needs_grad
    if grad and (rules.want_lse or (mask is not None and mask.requires_grad)):
        return None
    if mask is not None and mask.shape[3] != k.shape[2]:
        return None
    if q.is_cuda:
        return None if grad and rules.deterministic else _pick_cuda(inputs, rules, biased)
    if rules.dropout or q.shape[3] != v.shape[3]:
        return None
    if q.is_cpu:
        return _CPU_FLASH
    return None if rules.want_lse or grad else _MPS


def usable_view(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if a fused kernel would misread its strides. The ops do not check."""
    *outer, row, last = tensor.stride()
    fine = last == 1 and row >= tensor.shape[3]
    if fine and not tensor.is_cpu and tensor.shape[3] % 8 == 0:
        fine = all(offset % 8 == 0 for offset in (*outer, row, tensor.storage_offset()))
    return tensor if fine else tensor.clone(memory_format=torch.contiguous_format)


def _pick_cuda(inputs: Inputs, rules: Rules, biased: bool) -> Fused | None:
    q, k, v, _, _ = inputs
    # ROCm's kernels have returned the LSE in base 2 in some releases.
    if q.shape[3] % 8 or v.shape[3] % 8 or (rules.want_lse and torch.version.hip):
        return None
    flash = not biased and cuda.can_use_flash_attention(
        cuda.SDPAParams(q, k, v, None, rules.dropout, False, inputs.group > 1)
    )
    if flash:
        # torch's own choice may be cuDNN, which is the fastest on a plain square problem, but plans anew for
        # each shape and has failed for one query, with a mask, with dropout, and in old versions.
        plain = q.shape[2] == k.shape[2] > 1 and not (rules.want_lse or rules.ragged or rules.deterministic)
        return _TORCHS_CHOICE if plain and not rules.dropout and _cudnn_is_sound() else _FLASH
    if rules.dropout and q.shape[2] * k.shape[2] > _MOST_SCORES:
        return None
    # Asked about one head for each group, because it will get the heads folded or repeated.
    ungrouped = cuda.SDPAParams(q[:, :: inputs.group], k, v, None, rules.dropout, False, False)
    return _EFFICIENT if cuda.can_use_efficient_attention(ungrouped) else None


@cache
def _cudnn_is_sound() -> bool:
    """Up to 9.15.0 it faults on lengths that are no multiple of 128."""
    try:
        version: int | None = torch.backends.cudnn.version()
    except RuntimeError:
        return False
    return version is None or version > 91500


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=rules.scale)


def _flash(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, rules.dropout, causal, scale=rules.scale)
    return out, lse


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
    if bias is not None:
        # Each row of the bias must start on a 16-byte boundary.
        keys, stride = bias.shape[3], -(-bias.shape[3] // 16) * 16
        # Under a bias it has misread heads that are one head expanded.
        k, v = (each if each.stride(1) else each.contiguous() for each in (k, v))
        if bias.shape[2] > (rows := max(1, _MOST_SCORES // stride)):
            parts = zip(q.split(rows, 2), bias.split(rows, 2), strict=True)
            return _joined([_efficient(own, k, v, own_bias, causal, rules) for own, own_bias in parts], 2)
        bias = bias.new_zeros((*bias.shape[:3], stride))[..., :keys].copy_(bias).expand(*q.shape[:3], keys)
    keep_lse = rules.want_lse or Inputs(q, k, v).needs_grad
    out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, keep_lse, rules.dropout, causal, scale=rules.scale
    )
    return out, lse[..., : q.shape[2]] if rules.want_lse else None


def _public(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
    grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(
        q, k, v, bias, rules.dropout, causal, scale=rules.scale, enable_gqa=grouped
    ), None


def _mps(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
    # The Metal kernels have misread strided views.
    return _public(q.contiguous(), k.contiguous(), v.contiguous(), bias, causal, rules)


def _within_the_grid(run: Run) -> Run:
    def sliced(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, rules: Rules) -> Result:
        if len(q) <= _MOST_BATCH:
            return run(q, k, v, bias, causal, rules)
        parts = []
        for at in (slice(start, start + _MOST_BATCH) for start in range(0, len(q), _MOST_BATCH)):
            parts.append(run(q[at], k[at], v[at], bias if bias is None or len(bias) == 1 else bias[at], causal, rules))
        return _joined(parts, 0)

    return sliced


def _joined(parts: list[Result], dim: int) -> Result:
    lses = [lse for _, lse in parts if lse is not None]
    return torch.cat([out for out, _ in parts], dim), torch.cat(lses, dim) if lses else None


_CPU_FLASH = Fused(_cpu_flash, groups=True, lenient=True)
_FLASH = Fused(_within_the_grid(_flash), groups=True)
_EFFICIENT = Fused(_within_the_grid(_efficient), groups=False)
_TORCHS_CHOICE = Fused(_within_the_grid(_public), groups=True)
_MPS = Fused(_mps, groups=False, quadratic=True)
