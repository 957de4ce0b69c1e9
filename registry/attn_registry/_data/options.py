"""Every attention option, described once.

Validation, rejections, the command line's flags, cache keys, the compiled op, the conformance kit's cases and the
support table all follow from `DESCRIPTIONS`. CONTRIBUTING.md walks through adding an entry.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from . import plan_options
from .errors import AttentionError
from .option_kinds import CallOption, Derived, Description, Flag, Need, PlanOption, Sampler, SpecOption, Table
from .pattern import Window
from .text import fold, shown
from .values import DTYPES, FP8_DTYPES, INT32_MAX, PAGED_FORMS, finite, whole

if TYPE_CHECKING:
    from torch import Tensor

    from .spec import Spec

_FLOATS = {f"torch.{name}" for name in DTYPES}
# More than one tile of a small kernel, and no multiple of one.
_SAMPLE_KEYS = 37
#: A graph plan has room for this many spans for each request, and one more for each token.
SPANS_PER_REQUEST = 64
DEEPSEEK_LATENT = {
    "latent": True,
    "num_heads": 16,
    "num_kv_heads": 1,
    "head_size": 576,
    "head_size_v": 512,
    "scale": 192**-0.5,
}


def _causal(value: object) -> bool:
    if not isinstance(value, bool):
        raise AttentionError(f"causal must be True, False or None, not {shown(value)}.")
    return value


def _window(window: object) -> Window | None:
    if isinstance(window, numbers.Integral) and not isinstance(window, bool) and int(window) > 0:
        # Libraries disagree on whether a bare N counts the current token, so we do not guess.
        side = int(window) - 1
        raise AttentionError(
            f"window must be a pair (left, right), not {window}. For the last {window} tokens, the current "
            f"one included, write window=({side}, 0); for {window} tokens on each side, ({window}, {window})."
        )
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise AttentionError(f"window must be a pair (left, right) such as (255, 0), or None, not {shown(window)}.")
    left, right = (
        None if side is None else whole("Each side of window that is not None (unbounded)", side, least=0)
        for side in window
    )
    # No step has that many tokens, and such a side would overflow a kernel's integers.
    left, right = (None if side is not None and side >= INT32_MAX else side for side in (left, right))
    return None if left is None and right is None else (left, right)


def _window_flag(text: str) -> Window:
    try:
        left, right = (
            None if fold(side) in ("", "none", "null") else int(side) for side in text.strip("()[] ").split(",")
        )
    except ValueError:
        size = int(text) if text.isdecimal() and int(text) else 256
        raise AttentionError(
            f"must be a pair LEFT,RIGHT, not {shown(text)}. For the last {size} tokens, the current one included, "
            f"write --window {size - 1},0"
        ) from None
    return left, right


def _softcap(value: object) -> float:
    if (cap := finite("softcap", value)) <= 0:
        raise AttentionError(f"softcap must be above 0, not {cap}. For no cap, pass None.")
    return cap


def _dropout(value: object) -> float:
    if not 0 <= (share := finite("dropout", value)) < 1:
        raise AttentionError(f"dropout must be at least 0 and below 1, not {share}.")
    return share


def _mask(name: str, mask: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    """Also gives the mask its four axes."""
    if spec.form != "dense":
        raise AttentionError(f"mask is for the dense form, and this layer's is {spec.form}.")
    if str(mask.dtype) not in (*_FLOATS, "torch.bool"):
        raise AttentionError(
            f"mask must be boolean (True attends) or floating (added to the scores), not {mask.dtype}. "
            "For ones and zeros, pass mask.bool()."
        )
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > 4 or any(size not in (1, whole) for size, whole in pairs):
        raise AttentionError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to (batch, heads, queries, keys) = {full}. "
            "For a (batch, keys) padding mask, pass mask[:, None, None, :]."
        )
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]


def sample_mask_shape(spec: Spec, q_lens: Sequence[int], kv_lens: Sequence[int], additive: bool) -> tuple[int, ...]:
    return len(q_lens), spec.num_heads if additive else 1, q_lens[0], kv_lens[0]


def _sample_mask(sampler: Sampler) -> Tensor:
    keep = sampler.normal(*sample_mask_shape(sampler.spec, sampler.q_lens, sampler.kv_lens, sampler.additive_mask))
    keep = keep > -0.5
    keep[:, :, 1:2] = False
    bias = sampler.tensor(sampler.normal(*keep.shape).masked_fill(~keep, -math.inf), sampler.spec.dtype)
    return bias if sampler.additive_mask else keep


def _one_for_each_head(name: str, values: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    if values.shape != (spec.num_heads,) or str(values.dtype) not in _FLOATS:
        raise AttentionError(
            f"{name} must hold one float for each query head, shape ({spec.num_heads},), "
            f"but is {tuple(values.shape)} of {values.dtype}."
        )
    return values


def _sample_slopes(sampler: Sampler) -> Tensor:
    """Those of the ALiBi paper, which are the only ones that some kernels have."""
    heads = sampler.spec.num_heads
    return sampler.tensor([2 ** (-8 * head / heads) for head in range(1, heads + 1)], "float32")


def cache_scale(name: str, value: object, fp8: bool) -> float:
    if (scale := finite(name, value)) <= 0:
        raise AttentionError(f"{name} must be above 0, not {scale}.")
    if scale != 1 and not fp8:
        raise AttentionError(f"{name} is {scale}, but only an fp8 cache has scales. Leave it at 1.0.")
    return scale


def cache_scales(name: str, values: Tensor, fp8: bool, kv_heads: int) -> Tensor:
    """As (kv_heads,) float32."""
    if not fp8:
        raise AttentionError(f"{name} is a tensor, but only an fp8 cache has scales. Leave it at 1.0.")
    if values.shape not in ((), (1,), (kv_heads,)) or str(values.dtype) not in _FLOATS:
        raise AttentionError(
            f"{name} must hold one float, or one for each KV head, shape ({kv_heads},), "
            f"but is {tuple(values.shape)} of {values.dtype}."
        )
    return values.detach().float().expand(kv_heads)


def _cache_scale(name: str, value: object, spec: Spec, q: Tensor, k: Tensor) -> float:
    return cache_scale(name, value, spec.kv_dtype is not None)


def _cache_scales(name: str, values: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    return cache_scales(name, values, spec.kv_dtype is not None, spec.num_kv_heads)


def _scales_option(keyword: str, lowest: float) -> CallOption:
    return CallOption(
        name=f"{keyword}s",
        given_as=keyword,
        feature="tensor_scales",
        words="fp8 scales that are tensors",
        since=3,
        forms=PAGED_FORMS,
        check_spec=_fp8_cache,
        check=_cache_scales,
        sample=lambda each: each.tensor([lowest + head % 3 / 2 for head in range(each.spec.num_kv_heads)], "float32"),
        cases=[{"needs": ["tensor_scales"], "kv_dtype": dtype} for dtype in FP8_DTYPES],
    )


def _key_indices(name: str, indices: Tensor, spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    if indices.shape[:-1] != q.shape[:-2] or str(indices.dtype) not in ("torch.int32", "torch.int64"):
        raise AttentionError(
            f"key_indices must have a row of int32 or int64 positions for each query, shape "
            f"({', '.join(map(str, q.shape[:-2]))}, n), but is {tuple(indices.shape)} of {indices.dtype}."
        )
    return indices


def _sample_key_indices(sampler: Sampler) -> Tensor:
    """Shuffled, with padding in between. Keys near the query are the likelier, so that a small window keeps some."""
    q_lens, kv_lens, width = sampler.q_lens, sampler.kv_lens, _SAMPLE_KEYS
    rows = [(kv_len - q_len + at, kv_len) for q_len, kv_len in zip(q_lens, kv_lens, strict=True) for at in range(q_len)]
    position, kv_len = sampler.tensor([each for row in rows for each in row], "float64").view(-1, 2, 1).unbind(1)
    keys = sampler.tensor(range(max(width, *kv_lens)), "float64")
    luck = sampler.normal(len(rows), len(keys)) + ((keys - position).abs() < 4)
    best, chosen = luck.masked_fill(keys >= kv_len, -math.inf).topk(width)
    chosen = chosen.masked_fill(best < 0, -1).gather(1, sampler.normal(len(rows), width).argsort()).int()
    chosen[2::7] = -1
    return chosen.view(len(q_lens), q_lens[0], width) if sampler.spec.form == "dense" else chosen


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise AttentionError(f"latent must be True or False, not {shown(value)}.")
    return value


def check_latent(spec: Spec) -> None:
    if not spec.paged:
        raise AttentionError(f"latent describes a paged cache, and the {spec.form} form has none. Leave it out.")
    if spec.head_size_v > spec.head_size:
        raise AttentionError(
            f"In a latent cache V is the first columns of K, so head_size_v ({spec.head_size_v}) cannot be above "
            f"head_size ({spec.head_size}). DeepSeek has head_size=576 and head_size_v=512."
        )
    if spec.scale is None:
        raise AttentionError(
            "A latent layer needs a scale, because its head size is not the one that the model was trained with. "
            "Pass the model's own: for DeepSeek, 192 ** -0.5 times its RoPE correction."
        )


def _fp8_cache(spec: Spec) -> None:
    if spec.kv_dtype is None:
        raise AttentionError("Only an fp8 cache has scales ('tensor_scales'). Set kv_dtype, or leave the scales out.")


def _causal_prefill(need: str, spec: Spec) -> None:
    if spec.form != "prefill" or not spec.causal:
        raise AttentionError(f"The need '{need}' takes the causal prefill form. Pass form='prefill'.")


def _multi_item(spec: Spec) -> None:
    _causal_prefill("multi_item", spec)
    for other in sorted({"spans", "tree", "selected_keys"} & {*spec.needs}):
        raise AttentionError(f"The needs 'multi_item' and '{other}' do not combine. Build a layer for each.")


def _takes_spans(spec: Spec) -> None:
    if spec.form == "decode":
        raise AttentionError("The need 'spans' is for several queries at once. Pass form='prefill', or leave it out.")
    if spec.form == "dense" and "cuda_graph" in spec.needs:
        raise AttentionError("In a CUDA graph, spans take a graph plan, and the dense form has none. Use 'varlen'.")


def _takes_key_indices(spec: Spec) -> None:
    if spec.form == "varlen":
        raise AttentionError("The need 'selected_keys' takes the dense form or a paged one, not 'varlen'.")


DESCRIPTIONS: tuple[Description, ...] = (
    CallOption(
        name="mask",
        feature="mask",
        words="a mask",
        forms=["dense"],
        check=_mask,
        gradient="bias_grad",
        sample=_sample_mask,
        cases=[{"needs": ["mask"]}, {"needs": ["mask"], ".additive_mask": True}],
    ),
    CallOption(
        name="sinks",
        feature="sinks",
        words="attention sinks",
        check=_one_for_each_head,
        gradient="grad",
        sample=lambda sampler: sampler.normal(sampler.spec.num_heads) + 2,
    ),
    CallOption(
        name="alibi_slopes",
        feature="alibi",
        words="ALiBi",
        check=_one_for_each_head,
        gradient="bias_grad",
        sample=_sample_slopes,
    ),
    CallOption(
        name="return_lse",
        off=False,
        feature="lse",
        words="the log-sum-exp",
        check=lambda name, value, *_: bool(value),
        sample=lambda sampler: True,
    ),
    Need(feature="grad", words="gradients"),
    Need(
        feature="bias_grad",
        words="gradients for an additive mask or ALiBi slopes",
        cases=[{"needs": ["bias_grad", "mask"]}, {"needs": ["bias_grad", "alibi"]}],
    ),
    Need(feature="deterministic", words="deterministic results"),
    Need(feature="cuda_graph", words="CUDA graph capture"),
    PlanOption(
        name="delimiters",
        feature="multi_item",
        words="multi-item scoring",
        since=2,
        forms=["prefill"],
        check_spec=_multi_item,
        check=plan_options.check_delimiters,
        sample=plan_options.sample_delimiters,
        cases=[{"needs": ["multi_item"], "causal": True}],
    ),
    PlanOption(
        name="spans",
        feature="spans",
        words="spans whose tokens see each other",
        since=3,
        forms=["dense", "varlen", "prefill"],
        check_spec=_takes_spans,
        check=plan_options.check_spans,
        table=Table("span_table", 2, tuple, lambda size, tokens: size * SPANS_PER_REQUEST + tokens),
        sample=plan_options.sample_spans,
        cases=[{"needs": ["spans"], "causal": True}, {"needs": ["spans"], "causal": False, "window": (3, 2)}],
    ),
    PlanOption(
        name="tree",
        feature="tree",
        words="trees of new tokens",
        since=3,
        forms=["prefill"],
        check_spec=partial(_causal_prefill, "tree"),
        check=plan_options.check_tree,
        table=Table("tree_table", 3, plan_options.tree_rows, lambda size, tokens: tokens),
        sample=plan_options.sample_tree,
        cases=[{"needs": ["tree"], "causal": True}],
    ),
    CallOption(
        name="key_indices",
        feature="selected_keys",
        words="keys selected for each query",
        since=3,
        forms=["dense", *PAGED_FORMS],
        check_spec=_takes_key_indices,
        check=_key_indices,
        sample=_sample_key_indices,
    ),
    Need(feature="exact_query", words="queries at full precision", declared=False),
    Need(feature="device_plan", words="plans whose lengths stay on the device", since=3, declared=False),
    Need(feature="any_cache_order", words="a cache in any order", since=3, declared=False),
    SpecOption(
        name="causal",
        off=False,
        feature="causal",
        words="causal attention",
        check=_causal,
        label="causal",
        flag=Flag(None, None, "(default: causal on the paged forms only)"),
        cases=[{"causal": True}],
    ),
    Derived(feature="gqa", words="grouped KV heads", when=lambda spec: spec.group_size > 1),
    Derived(
        feature="head_size_v",
        words="a V head size that differs from K's",
        when=lambda spec: spec.head_size_v != spec.head_size,
    ),
    SpecOption(
        name="scale",
        feature="nonpositive_scale",
        words="a scale of zero or less",
        when=lambda spec: spec.softmax_scale <= 0,
        check=lambda value: finite("scale", value),
        label="scale {:g}",
        flag=Flag(float, "X", "(default: 1 / sqrt(head size))"),
        cases=[{"scale": -0.1}, {"scale": 0.0}],
    ),
    SpecOption(
        name="window",
        feature="window",
        words="a sliding window",
        check=_window,
        label="window {}",
        flag=Flag(_window_flag, "LEFT,RIGHT", "keys seen on each side; none is unbounded"),
        cases=[{"causal": True, "window": (3, 0)}, {"causal": True, "window": (40, 0)}],
    ),
    Derived(
        feature="noncausal_window",
        words="a window without the causal rule",
        when=lambda spec: spec.window is not None and not spec.causal,
        cases=[{"causal": False, "window": window} for window in ((3, 2), (None, 1), (2, None))],
    ),
    SpecOption(
        name="chunk",
        feature="chunk",
        words="chunked attention",
        since=3,
        # No step has more tokens, and a larger number would overflow a kernel's integers.
        check=lambda value: min(whole("chunk", value), INT32_MAX),
        label="chunks of {}",
        flag=Flag(int, "N", "a query sees only the keys in its own run of N positions"),
        cases=[{"chunk": 7}, {"chunk": 48, "causal": True}],
    ),
    SpecOption(
        name="latent",
        off=False,
        feature="latent",
        words="a latent cache",
        since=3,
        forms=PAGED_FORMS,
        check=_switch,
        label="latent cache",
        flag=Flag(None, None, "V is the first columns of K; it takes --scale"),
        cases=[
            {"latent": True, "num_kv_heads": 1, "head_size": 80, "head_size_v": 64, "scale": 0.15},
            DEEPSEEK_LATENT,
        ],
    ),
    SpecOption(
        name="softcap",
        feature="softcap",
        words="a soft cap",
        check=_softcap,
        label="soft cap {:g}",
        flag=Flag(float, "X", "the bound of X * tanh(score / X)"),
        cases=[{"softcap": 1.0}],
    ),
    SpecOption(
        name="dropout",
        off=0.0,
        feature="dropout",
        words="dropout",
        check=_dropout,
        label="dropout {:g}",
        flag=Flag(float, "P", "the share of weights dropped in training"),
        training_only=True,
        cases=[{"dropout": 0.25}],
    ),
    Derived(
        feature="lse_grad",
        words="gradients through the log-sum-exp",
        when=lambda spec: "lse" in spec.needs and "grad" in spec.needs,
        cases=[{"needs": ["lse", "grad"]}],
    ),
    CallOption(name="k_scale", off=1.0, check=_cache_scale, sample=lambda each: 0.5 if each.spec.kv_dtype else 1.0),
    CallOption(name="v_scale", off=1.0, check=_cache_scale, sample=lambda each: 1.5 if each.spec.kv_dtype else 1.0),
    _scales_option("k_scale", 0.25),
    _scales_option("v_scale", 0.75),
)

SPEC_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, SpecOption))
PLAN_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, PlanOption))
CALL_OPTIONS = tuple(each for each in DESCRIPTIONS if isinstance(each, CallOption))
TENSOR_OPTIONS = tuple(each for each in CALL_OPTIONS if each.off is None)
#: The numbers and switches that each `Call` carries.
SCALAR_OPTIONS: tuple[CallOption | SpecOption, ...] = tuple(
    each
    for each in DESCRIPTIONS
    if (isinstance(each, CallOption) and each.off is not None) or (isinstance(each, SpecOption) and each.training_only)
)

#: What a spec can ask for in `needs`.
NEEDS = {each.feature: each for each in DESCRIPTIONS if isinstance(each, Need) and each.feature}
#: What a backend can declare.
FEATURES = {each.feature: each for each in DESCRIPTIONS if each.feature and getattr(each, "declared", True)}
