"""A combination that is known to be bad. Operators' rules and backends' known faults are the same data."""

import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .architectures import architecture_name, architecture_names, with_plain_sms
from .errors import AttentionError, AttentionWarning
from .frozen import FrozenMap, set_fields
from .options import FEATURES
from .platform import KINDS, Platform
from .spec import Spec
from .text import one_of, shown
from .values import DTYPES, FORMS, FP8_DTYPES, dtype_name
from .versions import check_range, within

VERSION_KEYS = ("torch", "cuda", "rocm", "cudnn", "driver_cuda")


@dataclass(frozen=True)
class Deny:
    """A rule that excludes a backend wherever all of its conditions hold. A list of values means any one of them.

    Versions and numbers take ranges, as in ">=0.6,<0.6.8"; a bare one means exactly that.

    Attributes:
        reason: What users see in the rejection.
        packages: From a distribution to versions.
        platform: Conditions on kind, sm (90 or 9.0), arch (gfx942, sm90 or hopper), device_name (a part of it), torch,
            cuda, rocm, cudnn and driver_cuda.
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
        words = []
        for name, found, holds in self._checks(platform, spec):
            if not holds:
                return None
            words.append(f"{name} {found}")
        return words

    def _checks(self, platform: Platform, spec: Spec | None) -> Iterator[tuple[str, object, bool]]:
        for name, ranges in self.packages.items():
            yield name, platform.version(name), _in_ranges(platform.version(name), ranges)
        for key, wanted in self.platform.items():
            found = getattr(platform, key)
            if key == "arch":
                names = architecture_names(platform)
                yield key, names and names[0], any(name in wanted for name in names)
            elif key == "device_name":
                yield key, found, any(part in found.lower() for part in wanted)
            else:
                yield key, found, _holds(key, found, wanted)
        for key, wanted in self.spec.items():
            if spec is None or key == "features":
                yield "with", " + ".join(map(str, wanted)), spec is not None and spec.features.issuperset(wanted)
            else:
                found = spec.cache_dtype if key == "kv_dtype" else getattr(spec, key)
                yield key, found, _holds(key, found, wanted)


def is_ranged(key: str) -> bool:
    return (_PLATFORM | _SPEC)[key] in (_versions, _numbers, _sms)


def _holds(key: str, found: object, wanted: tuple[Any, ...]) -> bool:
    return _in_ranges(found, wanted) if is_ranged(key) else found in wanted


def _in_ranges(found: object, ranges: tuple[str, ...]) -> bool:
    return found is not None and any(within(str(found), each) for each in ranges)


def merged_conditions(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values as a list. Two spellings of one key would otherwise hide each other."""
    merged: dict[str, list[Any]] = {}
    repeated = []
    for key, values in pairs:
        values = values if isinstance(values, list | tuple | set | frozenset) else [values]
        if not values or None in values:
            raise AttentionError(f"The condition {shown(key)} has no value. Give it one, or leave it out.")
        repeated += [key] * (key in merged)
        merged.setdefault(key, []).extend(values)
    if repeated:
        message = f"A deny rule has the condition {shown(repeated[0])} twice, so either value will do. Write one list."
        warnings.warn(message, AttentionWarning, stacklevel=2)
    return merged


def _conditions(what: str, given: object, readers: Mapping[str, Callable[[Any], Any]] | None) -> FrozenMap[Any]:
    if not isinstance(given, Mapping):
        raise AttentionError(f"A deny rule's {what} must be a mapping, not {shown(given)}.")
    merged = merged_conditions(
        (str(key).strip() if readers is None else one_of(f"{what} condition", key, readers), values)
        for key, values in given.items()
    )
    return FrozenMap(
        (key, tuple(dict.fromkeys(map(_versions if readers is None else readers[key], merged[key]))))
        for key in sorted(merged)
    )


def _versions(value: object) -> str:
    # A plain float has already lost the difference between 2.1 and 2.10.
    if type(value) is float or isinstance(value, bool):
        raise AttentionError(f"A version must be text, not {shown(value)}. Put it in quotes.")
    text = str(value).strip()
    versions = ">=0.dev0" if text == "*" else f"=={text}" if re.match(r"v?\d", text) else text
    check_range(versions or "?")
    return versions


def _numbers(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = re.sub(r"(?i)sm_?", "", str(value)).strip()
    if not isinstance(value, numbers.Integral | str) or not re.fullmatch(r"[\d\s<>=!,]+", text):
        raise AttentionError(f"{shown(value)} is not a whole number, such as 103, or a range of them, such as '>=100'.")
    return _versions(text)


def _sms(value: object) -> str:
    text = str(value).strip()
    if re.fullmatch(r"1?\d", text):
        return f">={text}0,<={text}9"  # A major version alone is its whole family.
    return _numbers(with_plain_sms(text))


def _truth(value: object) -> bool:
    return one_of("truth value", str(value), ("true", "false")) == "true"


_PLATFORM: dict[str, Callable[[Any], Any]] = {
    "kind": lambda value: one_of("platform kind", value, KINDS),
    "sm": _sms,
    "arch": architecture_name,
    "device_name": lambda value: str(value).strip().lower(),
    **dict.fromkeys(VERSION_KEYS, _versions),
}
_SPEC: dict[str, Callable[[Any], Any]] = {
    "form": lambda value: one_of("form", value, FORMS),
    "dtype": lambda value: dtype_name("dtype", value, DTYPES),
    "kv_dtype": lambda value: dtype_name("kv_dtype", value, (*DTYPES, *FP8_DTYPES)),
    "causal": _truth,
    "features": lambda value: one_of("feature", value, FEATURES),
    **dict.fromkeys(("num_heads", "num_kv_heads", "group_size", "head_size", "head_size_v", "page_size"), _numbers),
}
