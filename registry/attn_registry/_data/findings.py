"""What checking a backend against a spec can find."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from .pattern import Spans


@dataclass(frozen=True)
class Rejection:
    """Why a backend was passed over.

    Attributes:
        code: A stable word for programs, such as "head_size" or "missing_package".
        message: What was needed and what was found. It continues the backend's name.
        hint: What to do about it.
    """

    code: str
    message: str
    hint: str = ""

    def to_dict(self) -> dict[str, str]:
        """The three fields, as JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.message.rstrip('.')}. {self.hint}".rstrip()


@dataclass(frozen=True)
class Note:
    """A caveat about a backend that can serve.

    Attributes:
        code: A stable word for programs, such as "rounds_query".
        message: The caveat, for people.
    """

    code: str
    message: str

    def to_dict(self) -> dict[str, str]:
        """The two fields, as JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True)
class Extent:
    """The sizes of one call, which a `CallLimit` is asked about.

    Attributes:
        q_lens: The queries of each sequence.
        kv_lens: The keys of each sequence.
        page_size: The tokens in a page. None on the forms without a cache, and until the cache is known.
        num_pages: The size of the cache, or None likewise.
        mask_shape: The four axes of a dense call's mask, if it has one.
        additive_mask: That mask is added to the scores.
        delimiters: In multi-item scoring, the positions of each request's delimiters.
        spans: Each request's spans, if the step has any.
        tree: Each request's parents, if the step has a tree.
        max_offset: In a dense call, how many elements past its first the last of q, k or v lies, strides included.
        bounds_only: It is a device plan's, so each length is only an upper bound.
    """

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int | None = None
    num_pages: int | None = None
    mask_shape: tuple[int, ...] | None = None
    additive_mask: bool = False
    delimiters: tuple[tuple[int, ...], ...] | None = None
    max_offset: int | None = None
    bounds_only: bool = False
    spans: tuple[Spans, ...] | None = None
    tree: tuple[tuple[int, ...], ...] | None = None


@dataclass(frozen=True)
class CallLimit:
    """Calls that a backend cannot take. The host sends them to the next capable backend, or raises.

    Attributes:
        code: The code of the selection's note.
        message: What the backend takes. It continues the backend's name.
        exceeded: From a call's `Extent` to whether the call is beyond the limit.
    """

    code: str
    message: str
    exceeded: Callable[[Extent], bool]
