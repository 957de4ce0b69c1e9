"""What the description of an attention option holds. `options.py` has the descriptions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .values import FORMS

if TYPE_CHECKING:
    from torch import Tensor

    from .spec import Spec


class Sampler(Protocol):
    """The conformance kit's source of seeded values for one call. Its tensors are on the CPU."""

    spec: Spec
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    additive_mask: bool

    def normal(self, *shape: int) -> Tensor: ...

    def tensor(self, values: Tensor | Sequence[float], dtype: str) -> Tensor: ...


class Lengths(NamedTuple):
    """What the host knows of a step. A dense plan knows nothing yet, and a device plan only the size."""

    size: int | None = None
    q_lens: Sequence[int] | None = None
    kv_lens: Sequence[int] | None = None


class Table(NamedTuple):
    """How a plan option reaches the device."""

    #: Its field in `Batch`.
    field: str
    columns: int
    #: From one request's entry to its rows.
    rows: Callable[[Any], Sequence[Sequence[int]]]
    #: From a graph plan's batch size and tokens to the rows that its buffer holds.
    capacity: Callable[[int, int], int]


class Flag(NamedTuple):
    """A spec option on the command line. Without `parse` it is a switch."""

    parse: Callable[[str], Any] | None
    metavar: str | None
    help: str


@dataclass(frozen=True, kw_only=True)
class Description:
    #: The name that a backend must declare, and the code of the rejection if it does not.
    feature: str | None = None
    #: Finishes "does not implement ...".
    words: str = ""
    #: The first plugin contract that can pass it to a kernel.
    since: int = 1
    #: The forms on which the kit tries it.
    forms: Sequence[str] = FORMS
    #: The kit's cases, as changes to a spec; a key with a leading dot is an argument of `check_call`. Values are
    #: small enough that one key too many or too few shows in bfloat16. A need has one case unless it lists more.
    cases: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, kw_only=True)
class Derived(Description):
    """A feature that follows from several fields of a spec."""

    when: Callable[[Spec], bool]


@dataclass(frozen=True, kw_only=True)
class Need(Description):
    """What a spec asks for by naming the feature in `needs`."""

    #: False where the selector tells from other fields of a capability whether the need is met.
    declared: bool = True
    #: Raises if the rest of the spec contradicts it.
    check_spec: Callable[[Spec], None] | None = None


@dataclass(frozen=True, kw_only=True)
class SpecOption(Description):
    """A field of `Spec`, and a keyword of the one-off calls."""

    name: str
    #: The value that means "off".
    off: Any = None
    #: From the user's value to the stored one.
    check: Callable[[Any], Any]
    #: In `str(spec)`, with the value for `{}`.
    label: str
    flag: Flag
    #: When the feature is needed; by default, whenever the option is on.
    when: Callable[[Spec], bool] | None = None
    #: It applies only while a layer trains, so each `Call` carries its value, and no model config decides it.
    training_only: bool = False


@dataclass(frozen=True, kw_only=True)
class PlanOption(Need):
    """A keyword of `Attention.plan` with one entry for each request, and a field of `Batch` and `Extent`."""

    name: str
    #: From the user's value to a tuple for each request, which is empty where the request has none.
    check: Callable[[Any, Lengths], tuple[Any, ...]]
    sample: Callable[[Sampler], Any]
    #: Without one, a plan needs its lengths on the host.
    table: Table | None = None


@dataclass(frozen=True, kw_only=True)
class CallOption(Need):
    """A keyword of a call, and a field of `Call`. It is a tensor, unless `off` is a number or a switch."""

    name: str
    off: Any = None
    #: From the name, the user's value, the spec, q and k to the value for the kernel. A tensor is on q's device.
    check: Callable[[str, Any, Spec, Tensor, Tensor], Any]
    #: The need for gradients with respect to it.
    gradient: str | None = None
    #: May give `off`.
    sample: Callable[[Sampler], Any]
    #: For the tensor form of another option: the keyword that they share.
    given_as: str | None = None

    @property
    def keyword(self) -> str:
        return self.given_as or self.name
