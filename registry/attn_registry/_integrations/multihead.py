"""`nn.MultiheadAttention` and torch's function beneath it, with the attention itself on a backend.

Each returns a string for a call that torch has to take: the cause, which is empty if torch will refuse the call.
"""

from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..toolkit import Call
from .component import Component
from .padding import attend_dense
from .sdpa import sdpa, why_only_torch_can
from .structure import Structure
from .structured import attend_structured

Outcome: TypeAlias = tuple[Tensor, None] | str

_WANTS_WEIGHTS = "it asks for the attention weights, which no backend gives (pass need_weights=False)"


class _Layer(NamedTuple):
    heads: int
    #: The weights of the three input projections, as one or each by itself.
    weight: Tensor | tuple[Tensor, ...]
    bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    dropout: float
    out_weight: Tensor
    out_bias: Tensor | None


def module_forward(
    component: Component,
    module: Any,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Outcome:
    """For `nn.MultiheadAttention.forward`."""
    if need_weights:
        return _WANTS_WEIGHTS
    weight = module.in_proj_weight
    layer = _Layer(
        module.num_heads,
        (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if weight is None else weight,
        module.in_proj_bias,
        module.bias_k,
        module.bias_v,
        module.add_zero_attn,
        module.dropout if module.training else 0.0,
        module.out_proj.weight,
        module.out_proj.bias,
    )
    alone = query is key and key is value and key_padding_mask is None and attn_mask is None and not is_causal
    plain = module.batch_first and layer.bias_k is None and not layer.add_zero_attn
    if query.is_nested and query.layout == torch.strided and alone and plain and not module.training:
        return _attend_nested(component, layer, query), None
    return _attend(component, layer, (query, key, value), key_padding_mask, attn_mask, is_causal, module.batch_first)


def function_forward(
    component: Component,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Outcome:
    """For `multi_head_attention_forward`."""
    if need_weights:
        return _WANTS_WEIGHTS
    if static_k is not None or static_v is not None:
        return "it passes static_k or static_v"
    if query.shape[-1] != embed_dim_to_check:
        return ""
    weight = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight
    dropout = dropout_p if training else 0.0
    layer = _Layer(
        num_heads, weight, in_proj_bias, bias_k, bias_v, add_zero_attn, dropout, out_proj_weight, out_proj_bias
    )
    return _attend(component, layer, (query, key, value), key_padding_mask, attn_mask, is_causal, False)


def _attend(
    component: Component,
    layer: _Layer,
    inputs: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    batch_first: bool,
) -> Outcome:
    if cause := why_only_torch_can(*inputs):
        return cause
    if not _is_valid(layer, inputs, padding, mask, is_causal, batch_first):
        return ""
    batched = inputs[0].ndim == 3
    # (batch, heads, length, size)
    q, k, v = (
        each.transpose(0, 1)[None] if not batched else each.transpose(1, 2) if batch_first else each.permute(1, 2, 0, 3)
        for each in _project(layer, *inputs)
    )
    k, v, added = _with_added_keys(layer, k, v)
    # is_causal is a promise about the mask, and torch too takes its word unless there is padding.
    causal = is_causal and (padding is None or (not added and q.shape[2] == k.shape[2]))
    merged = _merged_mask(None if causal else mask, padding, q, added)
    out = sdpa(partial(attend_dense, component), q, k, v, merged, layer.dropout, causal)
    out = out[0].transpose(0, 1) if not batched else out.transpose(1, 2) if batch_first else out.permute(2, 0, 1, 3)
    return linear(out.flatten(-2), layer.out_weight, layer.out_bias), None


def _is_valid(
    layer: _Layer,
    inputs: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    batch_first: bool,
) -> bool:
    query, key, value = inputs
    if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
        return False
    if query.shape[-1] % layer.heads or (layer.bias_k is None) != (layer.bias_v is None):
        return False
    if any(each is not None and each.dtype != torch.bool and not each.is_floating_point() for each in (padding, mask)):
        return False
    length = int(batch_first and query.ndim == 3)
    batch, of_keys = ((each.shape[1 - length],) if each.ndim == 3 else () for each in (query, key))
    scores = query.shape[length], key.shape[length]
    if batch != of_keys or (padding is not None and padding.shape != (*batch, scores[1])):
        return False
    if mask is None:
        return not is_causal
    unread = is_causal and padding is None
    return unread or mask.shape == (scores if mask.ndim == 2 else ((batch[0] if batch else 1) * layer.heads, *scores))


def _project(layer: _Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each is (..., heads, size). Inputs that are one tensor share a matmul."""
    weight, bias, width = layer.weight, layer.bias, query.shape[-1]
    if isinstance(weight, Tensor) and key is value and query is key:
        found = linear(query, weight, bias).chunk(3, -1)
    elif isinstance(weight, Tensor) and key is value:
        of_q, of_kv = weight.split([width, 2 * width])
        bias_q, bias_kv = (None, None) if bias is None else bias.split([width, 2 * width])
        found = (linear(query, of_q, bias_q), *linear(key, of_kv, bias_kv).chunk(2, -1))
    else:
        weights = weight.chunk(3) if isinstance(weight, Tensor) else weight
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        found = tuple(linear(*each) for each in zip((query, key, value), weights, biases, strict=True))
    return [each.view(*each.shape[:-1], layer.heads, width // layer.heads) for each in found]


def _with_added_keys(layer: _Layer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """The learnt key and the key of zeros, which no mask hides; and how many there are."""
    if layer.bias_k is not None and layer.bias_v is not None:
        k, v = (
            torch.cat([each, bias.view(1, layer.heads, 1, -1).expand(each.shape[0], -1, -1, -1)], 2)
            for each, bias in ((k, layer.bias_k), (v, layer.bias_v))
        )
    if layer.add_zero_attn:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    return k, v, int(layer.bias_k is not None) + int(layer.add_zero_attn)


def _merged_mask(mask: Tensor | None, padding: Tensor | None, q: Tensor, added: int) -> Tensor | None:
    """As SDPA takes it. In these two, True hides a key."""
    if mask is not None and mask.ndim == 3:
        mask = mask.view(*q.shape[:2], *mask.shape[1:])
    if padding is not None:
        padding = padding.view(q.shape[0], 1, 1, padding.shape[-1])
    given = [pad(each, (0, added)) if added else each for each in (mask, padding) if each is not None]
    if not given:
        return None
    if all(each.dtype == torch.bool for each in given):
        return ~(given[0] if len(given) == 1 else given[0] | given[1])
    biases = [torch.where(each, -torch.inf, 0.0).to(q.dtype) if each.dtype == torch.bool else each for each in given]
    return biases[0] if len(biases) == 1 else biases[0] + biases[1]


def _attend_nested(component: Component, layer: _Layer, nested: Tensor) -> Tensor:
    """For inference, `nn.TransformerEncoder` drops the padding and hands its layers a nested tensor."""
    nested = nested.contiguous()
    sizes = nested._nested_tensor_size()
    lengths = tuple(sizes[:, 0].tolist())
    tokens = nested.values().view(1, sum(lengths), nested.size(-1))
    q, k, v = _project(layer, tokens, tokens, tokens)
    out = attend_structured(component, Call(q, k, v), _packed(lengths, q.device), {"scale": None})
    out = linear(out.flatten(-2), layer.out_weight, layer.out_bias)
    layout = nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(out.flatten(), sizes, *layout)


@lru_cache(maxsize=4)
def _packed(lengths: tuple[int, ...], device: torch.device) -> Structure:
    """All layers share it, and so its plan."""
    offsets = torch.tensor([0, *accumulate(lengths)], device=device)
    return Structure(False, None, sum(lengths), sum(lengths), sequences=(offsets, offsets))
