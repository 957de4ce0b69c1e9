"""What one attention layer needs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .errors import AttentionError
from .frozen import set_fields
from .text import fold, one_of

if TYPE_CHECKING:
    import torch

Window = tuple[int | None, int | None]

INT32_MAX = 2**31 - 1

FORMS = ("dense", "varlen", "prefill", "decode")
PAGED_FORMS = ("prefill", "decode")
DTYPES = ("float16", "bfloat16", "float32", "float64")
FP8_DTYPES = ("fp8_e4m3", "fp8_e5m2")
DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "fp8_e4m3": 1, "fp8_e5m2": 1}
TORCH_DTYPE_NAMES = {name: name for name in DTYPES} | {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}

_DTYPE_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    **{torch_name: name for name, torch_name in TORCH_DTYPE_NAMES.items()},
}

#: What a spec can ask for in `needs`, each with the words that a rejection uses.
NEEDS = {
    "mask": "a mask",
    "sinks": "attention sinks",
    "alibi": "ALiBi",
    "lse": "the log-sum-exp",
    "grad": "gradients",
    "bias_grad": "gradients for an additive mask or ALiBi slopes",
    "deterministic": "deterministic results",
    "cuda_graph": "CUDA graph capture",
    "multi_item": "multi-item scoring",
    "exact_query": "queries at full precision",
}

#: What a backend can declare: the needs, and what follows from a spec's other fields.
FEATURES = {need: words for need, words in NEEDS.items() if need != "exact_query"} | {
    "causal": "causal attention",
    "gqa": "grouped KV heads",
    "head_size_v": "a V head size that differs from K's",
    "window": "a sliding window",
    "noncausal_window": "a window without the causal rule",
    "softcap": "a soft cap",
    "dropout": "dropout",
    "lse_grad": "gradients through the log-sum-exp",
    "nonpositive_scale": "a scale of zero or less",
}


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """What one layer needs. Values are normalised, so two spellings of one layer are equal.

    Causal attention is aligned bottom-right: query `i` sits at `p = i + Lk - Lq`. A window
    `(left, right)` keeps keys `p - left` to `p + right`, both included; `None` is unbounded.
    """

    num_heads: int
    head_size: int
    dtype: str
    form: str
    num_kv_heads: int
    head_size_v: int
    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    dropout: float
    page_size: int | None
    kv_dtype: str | None
    needs: tuple[str, ...]

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        dtype: str | torch.dtype,
        form: str = "dense",
        num_kv_heads: int | None = None,
        head_size_v: int | None = None,
        causal: bool | None = None,
        scale: float | None = None,
        window: Sequence[int | None] | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
        page_size: int | None = None,
        kv_dtype: str | torch.dtype | None = None,
        needs: str | Iterable[str] = (),
    ) -> None:
        form = one_of("form", form, FORMS)
        dtype = dtype_name("dtype", dtype, DTYPES)
        if causal is not None and not isinstance(causal, bool):
            raise AttentionError(f"causal must be True, False or None, not {causal!r}.")
        set_fields(
            self,
            num_heads=whole("num_heads", num_heads),
            head_size=whole("head_size", head_size),
            dtype=dtype,
            form=form,
            num_kv_heads=whole("num_kv_heads", num_heads if num_kv_heads is None else num_kv_heads),
            head_size_v=whole("head_size_v", head_size if head_size_v is None else head_size_v),
            causal=form in PAGED_FORMS if causal is None else causal,
            scale=None if scale is None else finite("scale", scale),
            window=_window(window),
            softcap=None if softcap is None else finite("softcap", softcap),
            dropout=finite("dropout", dropout),
            page_size=None if page_size is None else whole("page_size", page_size),
            kv_dtype=_kv_dtype(kv_dtype, dtype),
            needs=_needs(needs),
        )
        self._check_fields_agree()

    def _check_fields_agree(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise AttentionError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({self.num_kv_heads})."
            )
        if self.softcap is not None and self.softcap <= 0:
            raise AttentionError(f"softcap must be above 0, not {self.softcap}. For no cap, pass None.")
        if not 0 <= self.dropout < 1:
            raise AttentionError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        if "multi_item" in self.needs and (self.form != "prefill" or not self.causal):
            raise AttentionError("The need 'multi_item' takes the causal prefill form. Pass form='prefill'.")
        for name in ("page_size", "kv_dtype"):
            if getattr(self, name) is not None and not self.paged:
                raise AttentionError(
                    f"{name} describes a paged cache, and the {self.form} form has none. "
                    "Use the form 'prefill' or 'decode', or leave it out."
                )

    @property
    def paged(self) -> bool:
        return self.form in PAGED_FORMS

    @property
    def group_size(self) -> int:
        """Query head `h` reads KV head `h // group_size`."""
        return self.num_heads // self.num_kv_heads

    @property
    def softmax_scale(self) -> float:
        """`scale`, or its default."""
        return 1 / math.sqrt(self.head_size) if self.scale is None else self.scale

    @property
    def cache_dtype(self) -> str:
        """`kv_dtype`, or its default."""
        return self.kv_dtype or self.dtype

    @property
    def reach(self) -> Window:
        """How far a query sees to its left and right, under the window and the causal rule together."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    @cached_property
    def features(self) -> frozenset[str]:
        """Everything that a backend must declare to serve this spec."""
        implied = {
            "causal": self.causal,
            "gqa": self.group_size > 1,
            "head_size_v": self.head_size_v != self.head_size,
            "window": self.window is not None,
            "noncausal_window": self.window is not None and not self.causal,
            "softcap": self.softcap is not None,
            "dropout": self.dropout > 0,
            "lse_grad": "lse" in self.needs and "grad" in self.needs,
            "nonpositive_scale": self.softmax_scale <= 0,
        }
        return frozenset(name for name in FEATURES if name in self.needs or implied.get(name))

    def replace(self, **changes: Any) -> Spec:
        """A copy with changes. KV heads and the V size follow the query's where they were equal to it."""
        values = self.to_dict()
        for follower, leader in (("num_kv_heads", "num_heads"), ("head_size_v", "head_size")):
            if values[follower] == values[leader]:
                values[follower] = None
        return Spec(**values | changes)

    def to_dict(self) -> dict[str, Any]:
        """JSON values from which `Spec(**values)` builds this spec again."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"window": self.window and list(self.window), "needs": list(self.needs)}

    def __repr__(self) -> str:
        plain = Spec(num_heads=self.num_heads, head_size=self.head_size, dtype=self.dtype, form=self.form)
        shown = [
            f"{name}={getattr(self, name)!r}"
            for name in self.to_dict()
            if name in ("num_heads", "head_size", "dtype", "form") or getattr(self, name) != getattr(plain, name)
        ]
        return f"Spec({', '.join(shown)})"

    def __str__(self) -> str:
        over = f" over {self.num_kv_heads}" if self.group_size > 1 else ""
        parts = [
            f"{self.form} {self.dtype}",
            f"{self.num_heads}{over} heads of {self.head_size}",
            self.head_size_v != self.head_size and f"V size {self.head_size_v}",
            self.causal and "causal",
            self.scale is not None and f"scale {self.scale:g}",
            self.window and f"window {self.window}",
            self.softcap and f"soft cap {self.softcap:g}",
            self.dropout and f"dropout {self.dropout:g}",
            self.page_size and f"pages of {self.page_size}",
            self.kv_dtype and f"{self.kv_dtype} cache",
            self.needs and f"needs {' + '.join(self.needs)}",
        ]
        return ", ".join(str(part) for part in parts if part)


def require_spec(spec: object) -> Spec:
    if not isinstance(spec, Spec):
        raise AttentionError(
            f"spec must be a Spec, not {type(spec).__name__}. "
            "Build one with Spec(num_heads=..., head_size=..., dtype=...)."
        )
    return spec


def dtype_name(what: str, value: object, options: Sequence[str]) -> str:
    name = fold(str(value)).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    return one_of(what, name if name in options else value, options)


def whole(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise AttentionError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def finite(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise AttentionError(f"{what} must be a finite Python number, not {value!r}.")
    return float(value)


def _window(window: object) -> Window | None:
    if window is None:
        return None
    if isinstance(window, numbers.Integral) and not isinstance(window, bool) and int(window) > 0:
        # Libraries disagree on whether a bare N counts the current token, so we do not guess.
        side = int(window) - 1
        raise AttentionError(
            f"window must be a pair (left, right), not {window}. For the last {window} tokens, the current "
            f"one included, write window=({side}, 0); for {window} tokens on each side, ({window}, {window})."
        )
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise AttentionError(f"window must be a pair (left, right) such as (255, 0), or None, not {window!r}.")
    left, right = (
        None if side is None else whole("Each side of window that is not None (unbounded)", side, least=0)
        for side in window
    )
    # No step has that many tokens, and such a side would overflow a kernel's integers.
    left, right = (None if side is not None and side >= INT32_MAX else side for side in (left, right))
    return None if left is None and right is None else (left, right)


def _kv_dtype(value: object, dtype: str) -> str | None:
    name = dtype if value is None else dtype_name("kv_dtype", value, (dtype, *FP8_DTYPES))
    return None if name == dtype else name


def _needs(needs: object) -> tuple[str, ...]:
    if isinstance(needs, str) or not isinstance(needs, Iterable):
        needs = () if needs is None else (needs,)
    names = {one_of("need", need, NEEDS) for need in needs}
    return tuple(sorted(names | {"grad"} if "bias_grad" in names else names))
