"""The checks of a spec's options, and of whether the rest of a spec allows a need."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

from .errors import AttentionError
from .pattern import Window
from .text import fold, shown
from .values import INT32_MAX, finite, whole

if TYPE_CHECKING:
    from .spec import Spec


def check_causal(value: object) -> bool:
    if not isinstance(value, bool):
        raise AttentionError(f"causal must be True, False or None, not {shown(value)}.")
    return value


def check_window(window: object) -> Window | None:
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


def parse_window(text: str) -> Window:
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


def check_softcap(value: object) -> float:
    if (cap := finite("softcap", value)) <= 0:
        raise AttentionError(f"softcap must be above 0, not {cap}. For no cap, pass None.")
    return cap


def check_dropout(value: object) -> float:
    if not 0 <= (share := finite("dropout", value)) < 1:
        raise AttentionError(f"dropout must be at least 0 and below 1, not {share}.")
    return share


def check_latent_switch(value: object) -> bool:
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


def require_fp8_cache(spec: Spec) -> None:
    if spec.kv_dtype is None:
        raise AttentionError("Only an fp8 cache has scales ('tensor_scales'). Set kv_dtype, or leave the scales out.")


def require_causal_prefill(need: str, spec: Spec) -> None:
    if spec.form != "prefill" or not spec.causal:
        raise AttentionError(f"The need '{need}' takes the causal prefill form. Pass form='prefill'.")


def allow_multi_item(spec: Spec) -> None:
    require_causal_prefill("multi_item", spec)
    for other in sorted({"spans", "tree", "selected_keys"} & {*spec.needs}):
        raise AttentionError(f"The needs 'multi_item' and '{other}' do not combine. Build a layer for each.")


def allow_spans(spec: Spec) -> None:
    if spec.form == "decode":
        raise AttentionError("The need 'spans' is for several queries at once. Pass form='prefill', or leave it out.")
    if spec.form == "dense" and "cuda_graph" in spec.needs:
        raise AttentionError("In a CUDA graph, spans take a graph plan, and the dense form has none. Use 'varlen'.")


def allow_selected_keys(spec: Spec) -> None:
    if spec.form == "varlen":
        raise AttentionError("The need 'selected_keys' takes the dense form or a paged one, not 'varlen'.")
