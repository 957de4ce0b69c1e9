"""torch's own kernels, which the backends are timed beside. All take and give (batch, length, heads, size)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .problems import Problem

_SDPA = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
}
FLEX = "FlexAttention"


def peers_for(problem: Problem, device: str) -> list[str]:
    """The first that works is the one that ratios refer to. In decode they read a cache without pages."""
    if not device.startswith("cuda"):
        return ["SDPA flash"]
    return [*_SDPA, *([] if problem.spec.paged else [FLEX])]


def peer_call(name: str, problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    heads_first = [each.transpose(1, 2) for each in (q, k, v)]
    if name == FLEX:
        return _flex(problem, heads_first)
    if problem.spec.paged:
        # A group's heads as the queries of its KV head, which every kernel takes and which reads each key once.
        grouped = q.view(problem.batch, problem.spec.num_kv_heads, problem.spec.group_size, -1)
        return lambda: _sdpa(name, False, grouped, *heads_first[1:]).reshape(q.shape)
    call = partial(_sdpa, name, problem.spec.causal, *heads_first)
    return lambda: call().transpose(1, 2)


def _sdpa(name: str, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(_SDPA[name]):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def _flex(problem: Problem, heads_first: list[Tensor]) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, blocks = problem.length, None
    if problem.spec.causal:
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, heads_first[0].device)
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(*heads_first, block_mask=blocks).transpose(1, 2)
