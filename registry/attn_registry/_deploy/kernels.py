"""An engine's own backends, as declarations that the selector can choose between and that nothing here can run."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from .._data.contract import CONTRACT_VERSION, Backend, Capability, Hardware, Setup
from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.options import FEATURES
from .._data.text import fold, listed
from .._data.values import PAGED_FORMS
from .._models.layers import Layer
from .._registry.catalog import Catalog
from .._registry.plugins import Plugin
from .._select.request import Request
from .._select.walk import decide
from .model import CACHE_KINDS, cache_kind
from .state import Launch

HALF = ("float16", "bfloat16")


@dataclass(frozen=True)
class Kernel:
    #: In the engine's spelling.
    name: str
    hardware: tuple[Hardware | str, ...]
    #: Among `CACHE_KINDS`.
    serves: Collection[str] = ("plain",)
    dtypes: Collection[str] = HALF
    head_sizes: Collection[int] | None = None
    #: The values of `--kv-cache-dtype` that it reads, besides the model's own dtype.
    caches: Collection[str] = ()
    #: The features of a spec that it does not have.
    lacks: Collection[str] = ()
    #: What else rules it out for a layer. Each message continues its name.
    limits: Callable[[Launch, Layer], Iterable[Rejection]] = lambda launch, layer: ()


class Choice(NamedTuple):
    name: str | None
    #: By the name of each kernel that cannot serve.
    rejected: Mapping[str, Sequence[Rejection]]

    def why_not(self) -> tuple[str, str]:
        """A code and the causes. Of several kernels, those for other kinds of layer say little."""
        found = {name: each for name, each in self.rejected.items() if all(one.code != "kind" for one in each)}
        found = found or dict(self.rejected)
        causes = (f"{name} {listed((one.message for one in each), 'and')}" for name, each in found.items())
        # Forms are our word, not the engine's.
        return next(iter(found.values()))[0].code, re.sub(r" \('\w+'\) for the \w+ form", "", "; ".join(causes))


def sm(*families: int) -> Hardware:
    """NVIDIA's cards of these major compute capabilities."""
    return Hardware("cuda", sm=[10 * family + minor for family in families for minor in _MINORS[family]])


_MINORS = {7: (0, 2, 5), 8: (0, 6, 7, 9), 9: (0,), 10: (0, 3, 7), 11: (0,), 12: (0, 1)}


def choose(launch: Launch, kernels: Sequence[Kernel], layer: Layer) -> Choice:
    """The first of `kernels` that can serve the layer."""
    backends = tuple(_declared(kernel, -at, launch, layer) for at, kernel in enumerate(kernels))
    catalog = Catalog([Plugin("engine", None, backends)], (), ())
    # A snapshot lists our plugins, and the engine's kernels are none of them.
    decision = decide(catalog, layer.spec, (launch.platform.replace(backends=None),), Request(), {})
    names = {fold(kernel.name): kernel.name for kernel in kernels}
    rejected = {name: decision.verdict.rejected[key] for key, name in names.items() if key not in decision.acceptable}
    return Choice(names[decision.acceptable[0]] if decision.acceptable else None, rejected)


def _declared(kernel: Kernel, rank: int, launch: Launch, layer: Layer) -> Backend:
    def limits(setup: Setup) -> Iterator[Rejection]:
        if cache_kind(layer) not in kernel.serves:
            kinds = listed((CACHE_KINDS[each] for each in kernel.serves), "and")
            yield Rejection("kind", f"is for {kinds}, and the model has {CACHE_KINDS[cache_kind(layer)]}")
            return
        if (cache := launch.settings.get("kv_cache_dtype", "auto")) not in ("auto", *HALF, *kernel.caches):
            yield Rejection("kv_dtype", f"reads no {cache} cache")
        yield from kernel.limits(launch, layer)

    capability = Capability(
        forms=("dense", *PAGED_FORMS),
        dtypes=kernel.dtypes,
        head_sizes=kernel.head_sizes,
        features=FEATURES.keys() - set(kernel.lacks),
    )
    return Backend(
        name=kernel.name,
        contract=CONTRACT_VERSION,
        hardware=kernel.hardware,
        capabilities=[capability],
        limits=limits,
        rank=rank,
        build=_no_constructor,
    )


def _no_constructor(setup: Setup) -> NoReturn:
    raise AttentionError("Only the engine itself can run this backend.")
