"""What one attention layer needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from .errors import AttentionError
from .frozen import set_fields
from .locks import cached_property
from .option_kinds import Derived
from .options import DESCRIPTIONS, FEATURES, NEEDS, SPEC_OPTIONS
from .pattern import Pattern, Window
from .spec_options import check_latent
from .text import one_of
from .values import DTYPES, FORMS, FP8_DTYPES, PAGED_FORMS, dtype_name, whole

if TYPE_CHECKING:
    import torch

#: The last plugin contract of the first release. That release reads no spec with a field or need from a later one.
FIRST_RELEASE = 2


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """What one attention layer needs. It is frozen and hashable, and two spellings of one layer are equal.

    Query `i` of `Lq` sits at position `p = i + Lk - Lq` among its `Lk` keys.

    Args:
        num_heads: The number of query heads.
        head_size: The size of a query or key head.
        dtype: "float16", "bfloat16", "float32" or "float64", or that `torch.dtype`.
        form: "dense", "varlen", or a paged form: "prefill" (any query lengths) or "decode" (one query each).
        num_kv_heads: The number of key and value heads, which divides `num_heads`. By default they are equal.
        head_size_v: The size of a value head; by default `head_size`.
        causal: A query sees no key after `p`. By default this holds on the paged forms only.
        scale: The factor for `q . k`; by default `1 / sqrt(head_size)`.
        window: `(left, right)` keeps keys `p - left` to `p + right`, both included. A side of None is unbounded.
        chunk: A query sees key `j` only if `j // chunk == p // chunk`, on top of the other rules.
        latent: V is the first `head_size_v` columns of K, and is stored once. It takes a paged form and a `scale`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        dropout: The share of attention weights that is dropped while the layer trains.
        page_size: The tokens in a page of the cache. None accepts any size that the backend takes.
        kv_dtype: "fp8_e4m3" or "fp8_e5m2" for an fp8 cache; by default `dtype`.
        needs: What else the layer will do, such as "mask", "sinks", "lse", "grad", "spans", "tree" or "cuda_graph".

    Raises:
        AttentionError: A value is invalid, or contradicts another.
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
    chunk: int | None = None
    latent: bool = False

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
        chunk: int | None = None,
        latent: bool = False,
        softcap: float | None = None,
        dropout: float = 0.0,
        page_size: int | None = None,
        kv_dtype: str | torch.dtype | None = None,
        needs: str | Iterable[str] = (),
    ) -> None:
        form = one_of("form", form, FORMS)
        dtype = dtype_name("dtype", dtype, DTYPES)
        causal = form in PAGED_FORMS if causal is None else causal
        arguments = locals()
        for option in SPEC_OPTIONS:
            value = arguments[option.name]
            set_fields(self, **{option.name: value if value is option.off else option.check(value)})
        set_fields(
            self,
            num_heads=whole("num_heads", num_heads),
            head_size=whole("head_size", head_size),
            dtype=dtype,
            form=form,
            num_kv_heads=whole("num_kv_heads", num_heads if num_kv_heads is None else num_kv_heads),
            head_size_v=whole("head_size_v", head_size if head_size_v is None else head_size_v),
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
        if self.latent:
            check_latent(self)
        for need in self.needs:
            if check := NEEDS[need].check_spec:
                check(self)
        for name in ("page_size", "kv_dtype"):
            if getattr(self, name) is not None and not self.paged:
                raise AttentionError(
                    f"{name} describes a paged cache, and the {self.form} form has none. "
                    "Use the form 'prefill' or 'decode', or leave it out."
                )

    @property
    def paged(self) -> bool:
        """Whether the form is "prefill" or "decode"."""
        return self.form in PAGED_FORMS

    @property
    def group_size(self) -> int:
        """The query heads for each KV head. Query head `h` reads KV head `h // group_size`."""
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
        """How far a query sees to its left and right, under the window and the causal rule alone."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    @cached_property
    def pattern(self) -> Pattern:
        """Which keys each query sees, under all rules that depend on positions alone."""
        return Pattern(*self.reach, self.chunk)

    @cached_property
    def features(self) -> frozenset[str]:
        """Everything that a backend must declare to serve this spec."""
        derived = (each.feature for each in DESCRIPTIONS if isinstance(each, Derived) and each.when(self))
        options = (
            each.feature
            for each in SPEC_OPTIONS
            if (each.when(self) if each.when else getattr(self, each.name) != each.off)
        )
        return frozenset(FEATURES.keys() & {*self.needs, *derived, *options})

    def replace(self, **changes: Any) -> Spec:
        """A copy with changes. KV heads and the V size follow the query's where they were equal to it.

        Args:
            **changes: New values, by the names of the constructor's arguments.

        Returns:
            The new spec.

        Raises:
            AttentionError: As the constructor.
        """
        values = self.to_dict()
        for follower, leader in (("num_kv_heads", "num_heads"), ("head_size_v", "head_size")):
            if values[follower] == values[leader]:
                values[follower] = None
        return Spec(**values | changes)

    def to_dict(self) -> dict[str, Any]:
        """JSON values from which `Spec(**values)` builds this spec again. Later fields are there only when set."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for option in SPEC_OPTIONS:
            if option.since > FIRST_RELEASE and values[option.name] == option.off:
                del values[option.name]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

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
            *(each.label.format(value) for each in SPEC_OPTIONS if (value := getattr(self, each.name)) != each.off),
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


def require_need(spec: Spec, argument: str, need: str | None) -> None:
    if need is not None and need not in spec.needs:
        raise AttentionError(
            f"{argument} was passed, but the backend was chosen for a spec that does not need '{need}'. "
            f"Build the layer with Spec(..., needs={(*spec.needs, need)})."
        )


def _kv_dtype(value: object, dtype: str) -> str | None:
    name = dtype if value is None else dtype_name("kv_dtype", value, (dtype, *FP8_DTYPES))
    return None if name == dtype else name


def _needs(needs: object) -> tuple[str, ...]:
    if isinstance(needs, str) or not isinstance(needs, Iterable):
        needs = () if needs is None else (needs,)
    names = {one_of("need", need, NEEDS) for need in needs}
    return tuple(sorted(names | {"grad"} if "bias_grad" in names else names))
