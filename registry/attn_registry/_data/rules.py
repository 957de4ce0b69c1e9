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
    """What a rule is given: one phase of a server, as if its backend served it.

    Attributes:
        name: "prefill" or "decode".
        platform: The device and its software.
        variant: The backend's variant in question, if it has any.
        specs: One for each kind of layer, with the page size open.
        encoder_decoder: The model has cross-attention.
        settings: Every checked flag by its name with underscores, with defaults filled in.
        variables: The skip-softmax variables that are set.
    """

    name: str
    platform: Platform
    variant: str | None
    specs: tuple[Spec, ...]
    encoder_decoder: bool
    settings: Mapping[str, Any]
    variables: Mapping[str, float]


@dataclass(frozen=True)
class Refuse:
    """The backend cannot serve this phase.

    Attributes:
        message: Why.
        flag: The flag to blame; by default, the one that chose the backend.
        hint: What to do about it.
    """

    message: str
    flag: str | None = None
    hint: str = ""


@dataclass(frozen=True)
class GiveWay:
    """If the backend was asked for and cannot serve, the server takes another and does not fail.

    Attributes:
        why: The reason that the change is reported with.
    """

    why: str


@dataclass(frozen=True)
class Pages:
    """The server keeps some page sizes, and replaces any other.

    Attributes:
        sizes: Those that it keeps.
        default: What replaces the others.

    Raises:
        PluginError: The default is not among the sizes.
    """

    sizes: Collection[int]
    default: int

    def __post_init__(self) -> None:
        set_fields(self, sizes=tuple(whole("Each of sizes", size) for size in self.sizes))
        if self.default not in self.sizes:
            raise PluginError(f"The default page size {self.default} must be among the sizes {self.sizes}.")


@dataclass(frozen=True)
class GraphOff:
    """The phase's CUDA graph is off unless a flag turns it on.

    Attributes:
        why: The reason that the change is reported with.
        forced: It is off even then.
    """

    why: str
    forced: bool = False


@dataclass(frozen=True)
class Serves:
    """The backend serves a flag that rules out all others.

    Attributes:
        flag: So far, only "--enable-mis".
    """

    flag: str


@dataclass(frozen=True)
class Claims:
    """The backend acts on an environment variable.

    Attributes:
        variable: Its name.
        option: The backend's own option that gets its value.
    """

    variable: str
    option: str


@dataclass(frozen=True)
class ServerName:
    """What the server calls the backend, if not by its name.

    Attributes:
        name: The server's spelling, or None if the server does not have it.
    """

    name: str | None


Effect: TypeAlias = Refuse | GiveWay | Pages | GraphOff | Serves | Claims | ServerName


@dataclass(frozen=True)
class Rule:
    """A rule about one backend in a server. It is idle if that backend is not installed.

    Attributes:
        backend: A backend, which covers all its variants, or one variant.
        name: The `code` of its errors.
        apply: From a `Phase` to the rule's effects. It must depend on its argument alone.

    Raises:
        PluginError: A field has the wrong type.
    """

    backend: str
    name: str
    apply: Callable[[Phase], Iterable[Effect]]

    def __post_init__(self) -> None:
        if not (isinstance(self.backend, str) and isinstance(self.name, str) and callable(self.apply)):
            raise PluginError(f"A Rule takes a backend's name, a name of its own and a function: {self!r}.")
        set_fields(self, backend=fold(self.backend))
