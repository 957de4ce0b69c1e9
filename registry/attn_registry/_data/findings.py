"""What checking a backend against a spec can find."""

from collections.abc import Callable
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Rejection:
    """Why a backend was passed over: a stable code, what was needed and found, and what to do."""

    code: str
    message: str
    hint: str = ""

    def to_dict(self) -> dict[str, str]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.message.rstrip('.')}. {self.hint}".rstrip()


@dataclass(frozen=True)
class Note:
    """A caveat about a backend that can serve."""

    code: str
    message: str

    def to_dict(self) -> dict[str, str]:
        return asdict(self)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True)
class Extent:
    """The sizes of one call, with one length per sequence."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    #: None on the forms without a cache, and until the cache is known.
    page_size: int | None = None
    num_pages: int | None = None
    #: The dense call's mask: its four axes, and whether it is added to the scores.
    mask_shape: tuple[int, ...] | None = None
    additive_mask: bool = False
    #: In multi-item scoring, the positions of each request's delimiters.
    delimiters: tuple[tuple[int, ...], ...] | None = None
    #: In a device plan, each length is only an upper bound.
    bounds_only: bool = False


@dataclass(frozen=True)
class CallLimit:
    """Calls that a backend cannot take. The host sends them to the next capable backend, or raises."""

    code: str
    message: str
    exceeded: Callable[[Extent], bool]
