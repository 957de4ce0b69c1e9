"""What a plugin can say about a backend in a server. Effects only add up, so their order never matters."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .errors import PluginError
from .frozen import set_fields
from .platform import Platform
from .spec import Spec
from .text import fold
from .values import whole


@dataclass(frozen=True, kw_only=True)
class Phase:
    """What a rule is given: one phase of a server, as if its backend served it."""

    #: "prefill" or "decode".
    name: str
    platform: Platform
    variant: str | None
    #: One for each kind of layer, with the page size open.
    specs: tuple[Spec, ...]
    encoder_decoder: bool
    #: Every checked flag by its name with underscores, with defaults filled in.
    settings: Mapping[str, Any]
    #: The skip-softmax variables that are set.
    variables: Mapping[str, float]


@dataclass(frozen=True)
class Refuse:
    """The backend cannot serve this phase. By default, the flag that chose it is to blame."""

    message: str
    flag: str | None = None
    hint: str = ""


@dataclass(frozen=True)
class GiveWay:
    """If the backend was asked for and cannot serve, the server takes another and does not fail."""

    why: str


@dataclass(frozen=True)
class Pages:
    """The server keeps these page sizes, and replaces any other by `default`."""

    sizes: Collection[int]
    default: int

    def __post_init__(self) -> None:
        set_fields(self, sizes=tuple(whole("Each of sizes", size) for size in self.sizes))
        if self.default not in self.sizes:
            raise PluginError(f"The default page size {self.default} must be among the sizes {self.sizes}.")


@dataclass(frozen=True)
class GraphOff:
    """The phase's CUDA graph is off unless a flag turns it on; if `forced`, even then."""

    why: str
    forced: bool = False


@dataclass(frozen=True)
class Serves:
    """The backend serves a flag that rules out all others: "--enable-mis"."""

    flag: str


@dataclass(frozen=True)
class Claims:
    """The backend acts on an environment variable, whose value becomes this option of its own."""

    variable: str
    option: str


@dataclass(frozen=True)
class ServerName:
    """What the server calls the backend, if not by its name. None if the server does not have it."""

    name: str | None


Effect: TypeAlias = Refuse | GiveWay | Pages | GraphOff | Serves | Claims | ServerName


@dataclass(frozen=True)
class Rule:
    """`apply` must depend on its argument alone. A rule about a backend that is not installed is idle."""

    #: A backend, which covers all its variants, or one variant.
    backend: str
    #: The `code` of its errors.
    name: str
    apply: Callable[[Phase], Iterable[Effect]]

    def __post_init__(self) -> None:
        if not (isinstance(self.backend, str) and isinstance(self.name, str) and callable(self.apply)):
            raise PluginError(f"A Rule takes a backend's name, a name of its own and a function: {self!r}.")
        set_fields(self, backend=fold(self.backend))
