"""The names of forms and dtypes, and the checks of plain numbers."""

import math
import numbers
from collections.abc import Sequence

from .errors import AttentionError
from .text import fold, one_of, shown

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


def dtype_name(what: str, value: object, options: Sequence[str]) -> str:
    name = fold(str(value)).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    return one_of(what, name if name in options else value, options)


def whole(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise AttentionError(f"{what} must be a whole number of at least {least}, not {shown(value)}.")
    return int(value)


def finite(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise AttentionError(f"{what} must be a finite Python number, not {shown(value)}.")
    return float(value)
