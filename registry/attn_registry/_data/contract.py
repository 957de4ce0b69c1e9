"""What a backend declares. Whatever it does not declare, it is never given."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .deny import Deny
from .errors import AttentionError, PluginError
from .findings import CallLimit, Note, Rejection
from .frozen import FrozenMap, set_fields
from .options import FEATURES
from .platform import KINDS, Platform
from .spec import Spec
from .text import fold, one_of
from .values import DTYPES, FORMS, FP8_DTYPES, dtype_name, finite, whole
from .versions import check_range

if TYPE_CHECKING:
    from ..toolkit import Kernel

AUTO = "auto"

#: Raised when kernels can be asked for something new. Plugins for an older version keep working without it.
CONTRACT_VERSION = 3

#: How a cache lies in memory, whatever the shape of its view. N: tokens of a page, H: heads, D: head size.
#: "stacked" is one allocation that holds each page's K and then its V.
CACHE_ORDERS = ("nhd", "hnd", "stacked_nhd", "stacked_hnd")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a backend's `limits`, `rank` and `build` are given.

    Attributes:
        spec: The layer.
        platform: The device and its software.
        variant: The name of the variant in question, or None for a backend without any.
        options: The backend's own options, checked, and with defaults filled in.
    """

    spec: Spec
    platform: Platform
    variant: str | None = None
    options: Mapping[str, Any] = field(default_factory=FrozenMap)


@dataclass(frozen=True)
class Hardware:
    """One kind of device that a backend runs on. A field of None accepts anything.

    Attributes:
        kind: "cpu", "cuda", "rocm" or "mps".
        sm: The exact SM numbers, as a range or a list: a higher number is no proof of support.
        archs: AMD architectures, such as "gfx942".
        cuda: A range, such as ">=12.8", for the CUDA version that torch is built with.
        driver_cuda: A range for the newest CUDA version that the driver supports.
        cudnn: A range for cuDNN's version.
        rocm: A range for ROCm's version.

    Raises:
        AttentionError: A field is malformed.
    """

    kind: str
    sm: Collection[int] | None = None
    archs: Collection[str] | None = None
    cuda: str | None = None
    driver_cuda: str | None = None
    cudnn: str | None = None
    rocm: str | None = None

    def __post_init__(self) -> None:
        set_fields(
            self,
            kind=one_of("hardware kind", self.kind, KINDS),
            sm=_sizes("sm", self.sm),
            archs=None if self.archs is None else _many("archs", self.archs, str),
        )
        for versions in (self.cuda, self.driver_cuda, self.cudnn, self.rocm):
            check_range(versions or "")


@dataclass(frozen=True)
class Package:
    """A distribution that a backend needs.

    Attributes:
        distribution: Its name, as pip knows it.
        checked: The version that the backend was checked with. Named platforms count it as installed.
        versions: The range that will do, such as ">=2.7,<3". Empty accepts any.
        module: What `list` imports, in a child process, to tell broken from working.
        install: The install command, if it is not plain pip; or a function that fits one to the platform.
        also_named: Other distributions that are the same package, such as a build for another vendor. Any one will do.
        assumed: Named platforms count it as installed. Pass False for one that nobody installs for this backend's
            sake, such as an engine that brings a kernel along.

    Raises:
        AttentionError: A field is malformed.
    """

    distribution: str
    checked: str
    versions: str = ""
    module: str | None = None
    install: str | Callable[[Platform], str] | None = None
    also_named: Collection[str] = ()
    assumed: bool = True

    def __post_init__(self) -> None:
        set_fields(self, also_named=_many("also_named", self.also_named, str))
        if not all(isinstance(each, str) and each for each in (self.distribution, self.checked, self.module or "-")):
            raise PluginError(f"A Package's distribution, checked version and module must be strings: {self!r}.")
        check_range(self.versions)


@dataclass(frozen=True)
class Fact:
    """Something else about the machine that a backend depends on: a compiler, a switch, a download.

    Reading it through `platform.facts[name]` keeps selection pure, and lets snapshots carry it.

    Attributes:
        name: Its key in `platform.facts`.
        read: Reads this machine. It must be quick, and must not import torch, start CUDA or use the network.
        assumed: The value on named platforms.

    Raises:
        PluginError: A field has the wrong type.
    """

    name: str
    read: Callable[[], str | None]
    assumed: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and callable(self.read) and isinstance(self.assumed, str | None)):
            raise PluginError(f"A Fact takes a name, a function and a string: {self!r}.")


@dataclass(frozen=True)
class Option:
    """An entry of `backend_options`, or of a plan's `metadata`.

    Attributes:
        name: Its key.
        convert: Checks and converts the user's value, raising ValueError or TypeError if it is wrong.
        default: The value when the user gives none.
        required: The user must give one.
        example: A valid value for a required one. `verify` and `warmup` use it.
        candidates: From a `Setup` to the values, besides the default, that `tune` may search. They must be JSON
            values, and change only the speed.

    Raises:
        PluginError: A field has the wrong type.
    """

    name: str
    convert: Callable[[Any], Any] | None = None
    default: Any = None
    required: bool = False
    example: Any = None
    candidates: Callable[[Setup], Iterable[Any]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (self.convert is None or callable(self.convert)):
            raise PluginError(f"An Option takes a name and then a function, not {self.name!r} and {self.convert!r}.")
        if not (self.candidates is None or callable(self.candidates)):
            raise PluginError(f"An Option's candidates must be a function of the Setup, not {self.candidates!r}.")


@dataclass(frozen=True)
class Rank:
    """A rank and the reason for it.

    Attributes:
        value: The highest wins. The portable fallback has 10.
        why: A few words, which `explain` prints.

    Raises:
        PluginError: The value is no whole number.
    """

    value: int
    why: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.value, int):
            raise PluginError(f"A rank must be a whole number, not {self.value!r}.")


@dataclass(frozen=True, kw_only=True)
class Capability:
    """A set of specs that a backend serves. For sizes, give a range or a list; None accepts any.

    Attributes:
        forms: Among "dense", "varlen", "prefill" and "decode".
        dtypes: The query dtypes.
        features: What it implements beyond plain attention, such as "causal", "gqa" or "window".
        head_sizes: For K and for V.
        hardware: Narrows the backend's hardware, for this capability alone.
        page_sizes: The page sizes that it reads.
        preferred_page_size: The one that `cache_layout` tries first.
        kv_dtypes: The fp8 cache types that it reads, besides a cache in the query's dtype.
        rounds_query: With an fp8 cache, the kernel rounds the query to fp8 too.
        cache_orders: The cache orders that it reads, best first. Empty accepts any strided view.
        needs_zeroed: It loads unused cache slots, so NaN in them would reach the output.
        max_cache_elements: The most elements that its offsets can address in a K or V cache.
        needs_host_lengths: Its kernel reads a batch's `q_lens`, `kv_lens` or `host`. Before contract 3, any may.

    Raises:
        AttentionError: A field is malformed, or names something unknown.
    """

    forms: Collection[str]
    dtypes: Collection[str]
    features: Collection[str] = ()
    head_sizes: Collection[int] | None = None
    hardware: Collection[Hardware | str] = ()
    page_sizes: Collection[int] | None = None
    preferred_page_size: int | None = None
    kv_dtypes: Collection[str] = ()
    rounds_query: bool = False
    cache_orders: Collection[str] = ()
    needs_zeroed: bool = False
    max_cache_elements: int | None = None
    needs_host_lengths: bool = False

    def __post_init__(self) -> None:
        def names(what: str, values: object, options: Collection[str]) -> tuple[str, ...]:
            return tuple(one_of(what, value, options) for value in _many(what, values, str))

        set_fields(
            self,
            forms=names("form", self.forms, FORMS),
            dtypes=tuple(dtype_name("dtype", each, DTYPES) for each in _many("dtypes", self.dtypes, object)),
            features=frozenset(names("feature", self.features, FEATURES)),
            head_sizes=_sizes("head_sizes", self.head_sizes),
            hardware=_hardware(self.hardware),
            page_sizes=_sizes("page_sizes", self.page_sizes),
            kv_dtypes=names("kv_dtype", self.kv_dtypes, FP8_DTYPES),
            cache_orders=names("cache order", self.cache_orders, CACHE_ORDERS),
        )
        for what in ("preferred_page_size", "max_cache_elements"):
            if getattr(self, what) is not None:
                whole(what, getattr(self, what))
        if not self.forms or not self.dtypes:
            raise PluginError("A Capability needs at least one form and one dtype.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Variant:
    """A generation inside a backend.

    It must meet the backend's hardware, packages and limits as well as its own. It takes the backend's capabilities,
    rank and constructor where it gives none.

    Attributes:
        name: A letter, then letters, digits and underscores.
        aliases: Other names for it.
        provides: Another variant of the same backend, whose kernels this one brings from somewhere else. Requests
            and rules that name that variant cover this one too.
        hardware: The devices that it runs on, as `Hardware` values or kinds. Any one will do.
        packages: The distributions that it needs.
        facts: What else it must know about the machine.
        requires: From a platform to the rejections that hold for every spec. Codes that start with "missing" or
            "broken" set that status.
        deny: Known upstream faults.
        capabilities: The specs that it serves. The first that fits applies.
        limits: From a `Setup` to the rejections, notes and call limits that data cannot say. It must be pure.
        rank: A number, a `Rank`, or a function of the `Setup`. With None, it runs only when asked for by name.
        build: From a `Setup` to a `Kernel`; or that function's path, as "module:name". Kernel packages are imported
            here and no earlier.

    Raises:
        PluginError: A field is malformed.
    """

    name: str
    aliases: Collection[str] = ()
    provides: str | None = None
    hardware: Collection[Hardware | str] = ()
    packages: Collection[Package] = ()
    facts: Collection[Fact] = ()
    requires: Callable[[Platform], Iterable[Rejection]] | None = None
    deny: Collection[Deny] = ()
    capabilities: Collection[Capability] = ()
    limits: Callable[[Setup], Iterable[Rejection | Note | CallLimit]] | None = None
    rank: int | Rank | Callable[[Setup], int | Rank | None] | None = None
    build: str | Callable[[Setup], Kernel] | None = None

    def __post_init__(self) -> None:
        try:
            self._normalise()
        except AttentionError as error:
            raise PluginError(f"{type(self).__name__} {self.name!r} is malformed: {error}") from None

    def _normalise(self) -> None:
        set_fields(
            self,
            name=_name(self.name),
            aliases=tuple(_name(alias) for alias in _many("aliases", self.aliases, str)),
            provides=None if self.provides is None else _name(self.provides),
            hardware=_hardware(self.hardware),
            packages=_many("packages", self.packages, Package),
            facts=_many("facts", self.facts, Fact),
            deny=_many("deny", self.deny, Deny),
            capabilities=_many("capabilities", self.capabilities, Capability),
        )
        for what, kinds in {"requires": (), "limits": (), "rank": (int, Rank), "build": (str,)}.items():
            value = getattr(self, what)
            if not (value is None or callable(value) or isinstance(value, kinds)):
                expected = " or ".join(["a function", *(kind.__name__ for kind in kinds)])
                raise PluginError(f"{what} must be {expected}, not {value!r}.")
        if isinstance(self.build, str) and not re.fullmatch(r"[\w.]+:[\w.]+", self.build):
            raise PluginError(f"build must look like 'package.module:Name', not {self.build!r}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend(Variant):
    """A backend's declaration. It has the fields of a `Variant`, and these.

    Attributes:
        summary: One line for `list`.
        contract: The version of the contract that it is written for. Write the number, not the constant.
        variants: Its generations, if they have limits of their own.
        approximate: Its results differ from exact attention by more than rounding, so it is never chosen unasked.
        sparse: It skips keys by position: approximate, and of no use in cross-attention.
        tolerance: How far an approximate backend may be from the reference. Without it, `verify` skips numbers.
        options: What it takes through `backend_options`.
        metadata: The per-step facts that it takes through `plan(metadata=...)`.

    Raises:
        PluginError: A field is malformed or missing, or the contract is newer than this release's.
    """

    summary: str = ""
    contract: int = 1
    variants: Collection[Variant] = ()
    approximate: bool = False
    sparse: bool = False
    tolerance: float | None = None
    options: Collection[Option] = ()
    metadata: Collection[Option] = ()

    def _normalise(self) -> None:
        super()._normalise()
        set_fields(
            self,
            variants=_many("variants", self.variants, Variant),
            approximate=self.approximate or self.sparse,
            options=_many("options", self.options, Option),
            metadata=_many("metadata", self.metadata, Option),
        )
        if whole("contract", self.contract) > CONTRACT_VERSION:
            raise PluginError(
                f"it is written for contract {self.contract}, and this release has {CONTRACT_VERSION}. "
                "Upgrade attn-registry."
            )
        if not isinstance(self.summary, str):
            raise PluginError(f"summary must be a string, not {self.summary!r}.")
        if self.tolerance is not None and not (self.approximate and finite("tolerance", self.tolerance) > 0):
            raise PluginError("only an approximate backend has a tolerance of its own, which is above 0.")
        for part in self.variants or [self]:
            for what in ("hardware", "capabilities", "build"):
                if not (getattr(part, what) or getattr(self, what)):
                    raise PluginError(f"{part.name!r} declares no {what}.")
        self._check_names()

    def _check_names(self) -> None:
        originals = [part.name for part in self.variants if part.provides is None]
        for part in (self, *self.variants):
            if part.provides is not None and (part is self or part.provides not in originals):
                raise PluginError(f"{part.name!r} provides {part.provides!r}, which is no variant beside it.")
        names = [name for part in (self, *self.variants) for name in {part.name, *part.aliases}]
        for name in names:
            if names.count(name) > 1:
                raise PluginError(f"the name {name!r} stands for more than one of its parts.")


def _name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", fold(name)) or fold(name) == AUTO:
        raise PluginError(
            f"{name!r} cannot be a name. Use a letter, then letters, digits and underscores, but not '{AUTO}'."
        )
    return fold(name)


def _many(what: str, values: Any, kind: type | tuple[type, ...]) -> tuple[Any, ...]:
    """`values` as a tuple; one value may stand alone."""
    items = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    for item in items:
        if not isinstance(item, kind):
            expected = kind[0] if isinstance(kind, tuple) else kind
            raise PluginError(f"{what} must hold {expected.__name__} values, not {item!r}.")
    return items


def _sizes(what: str, sizes: object) -> Collection[int] | None:
    if isinstance(sizes, Collection) and not sizes:
        raise PluginError(f"{what} is empty. To accept any, pass None.")
    if sizes is None or isinstance(sizes, range):
        return sizes
    return tuple(sorted(whole(f"Each of {what}", size) for size in _many(what, sizes, object)))


def _hardware(hardware: object) -> tuple[Hardware, ...]:
    items = _many("hardware", hardware, (Hardware, str))
    return tuple(Hardware(item) if isinstance(item, str) else item for item in items)
