"""A combination that is known to be bad. Operators' rules and backends' known faults are the same data."""

import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import AttentionError
from .frozen import FrozenMap, set_fields
from .options import FEATURES
from .platform import KINDS, Platform
from .spec import Spec
from .text import fold, one_of
from .values import DTYPES, FORMS, FP8_DTYPES, dtype_name
from .versions import check_range, within


@dataclass(frozen=True)
class Deny:
    """A rule that excludes a backend wherever all of its conditions hold. A list of values means any one of them.

    Versions and numbers take ranges, as in ">=0.6,<0.6.8"; a bare one means exactly that.

    Attributes:
        reason: What users see in the rejection.
        packages: From a distribution to versions.
        platform: Conditions on kind, sm, arch, device_name (a part of it), torch, cuda, rocm, cudnn and driver_cuda.
        spec: Conditions on form, dtype, kv_dtype, causal, the spec's sizes, and features (all of which it must have).

    Raises:
        AttentionError: The reason is empty, or a condition is malformed.
    """

    reason: str
    packages: Mapping[str, Any] = field(default_factory=FrozenMap, kw_only=True)
    platform: Mapping[str, Any] = field(default_factory=FrozenMap, kw_only=True)
    spec: Mapping[str, Any] = field(default_factory=FrozenMap, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise AttentionError("A deny rule needs a reason, as text. Users will see it in the rejection.")
        set_fields(
            self,
            reason=self.reason.strip(),
            packages=_conditions("packages", self.packages, None),
            platform=_conditions("platform", self.platform, _PLATFORM),
            spec=_conditions("spec", self.spec, _SPEC),
        )

    def matches(self, platform: Platform, spec: Spec | None) -> list[str] | None:
        """Test the rule.

        Args:
            platform: The device and its software.
            spec: The layer. With None, a rule about specs does not hold.

        Returns:
            What was found for each condition, in words, if all hold; otherwise None.
        """
        checks = list(self._checks(platform, spec))
        return [f"{name} {found}" for name, found, _ in checks] if all(holds for *_, holds in checks) else None

    def _checks(self, platform: Platform, spec: Spec | None) -> Iterator[tuple[str, object, bool]]:
        for name, ranges in self.packages.items():
            yield name, platform.version(name), _in_ranges(platform.version(name), ranges)
        for key, wanted in self.platform.items():
            found = getattr(platform, key)
            holds = (
                any(part in found.lower() for part in wanted) if key == "device_name" else _holds(key, found, wanted)
            )
            yield key, found, holds
        for key, wanted in self.spec.items():
            if spec is None or key == "features":
                yield "with", " + ".join(map(str, wanted)), spec is not None and spec.features.issuperset(wanted)
            else:
                found = spec.cache_dtype if key == "kv_dtype" else getattr(spec, key)
                yield key, found, _holds(key, found, wanted)


def _holds(key: str, found: object, wanted: tuple[Any, ...]) -> bool:
    ranged = {**_PLATFORM, **_SPEC}[key] in (_versions, _numbers)
    return _in_ranges(found, wanted) if ranged else found in wanted


def _in_ranges(found: object, ranges: tuple[str, ...]) -> bool:
    return found is not None and any(within(str(found), each) for each in ranges)


def _conditions(what: str, given: object, readers: Mapping[str, Callable[[Any], Any]] | None) -> FrozenMap[Any]:
    if not isinstance(given, Mapping):
        raise AttentionError(f"A deny rule's {what} must be a mapping, not {given!r}.")
    conditions = {}
    for typed, values in given.items():
        key = str(typed).strip() if readers is None else one_of(f"{what} condition", typed, readers)
        values = values if isinstance(values, list | tuple | set | frozenset) else [values]
        if not values or None in values:
            raise AttentionError(f"The condition '{key}' has no value. Give it one, or leave it out.")
        conditions[key] = tuple(map(_versions if readers is None else readers[key], values))
    return FrozenMap(sorted(conditions.items()))


def _versions(value: object) -> str:
    # A plain float has already lost the difference between 2.1 and 2.10.
    if type(value) is float or isinstance(value, bool):
        raise AttentionError(f"A version must be text, not {value!r}. Put it in quotes.")
    text = str(value).strip()
    versions = ">=0.dev0" if text == "*" else f"=={text}" if re.match(r"v?\d", text) else text
    check_range(versions or "?")
    return versions


def _numbers(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = re.sub(r"(?i)sm_?", "", str(value)).strip()
    if not isinstance(value, numbers.Integral | str) or not re.fullmatch(r"[\d\s<>=!,]+", text):
        raise AttentionError(f"{value!r} is not a whole number, such as 103, or a range of them, such as '>=100'.")
    return _versions(text)


def _truth(value: object) -> bool:
    return one_of("truth value", str(value), ("true", "false")) == "true"


_PLATFORM: dict[str, Callable[[Any], Any]] = {
    "kind": lambda value: one_of("platform kind", value, KINDS),
    "sm": _numbers,
    "arch": lambda value: fold(str(value)),
    "device_name": lambda value: str(value).strip().lower(),
    **dict.fromkeys(("torch", "cuda", "rocm", "cudnn", "driver_cuda"), _versions),
}
_SPEC: dict[str, Callable[[Any], Any]] = {
    "form": lambda value: one_of("form", value, FORMS),
    "dtype": lambda value: dtype_name("dtype", value, DTYPES),
    "kv_dtype": lambda value: dtype_name("kv_dtype", value, (*DTYPES, *FP8_DTYPES)),
    "causal": _truth,
    "features": lambda value: one_of("feature", value, FEATURES),
    **dict.fromkeys(("num_heads", "num_kv_heads", "group_size", "head_size", "head_size_v", "page_size"), _numbers),
}
