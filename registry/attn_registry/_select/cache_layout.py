"""One paged cache that several layers' backends can all read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from .._data.contract import CACHE_ORDERS, Capability
from .._data.errors import AttentionError
from .._data.spec import Spec, require_spec
from .._data.text import listed, sizes_text
from .._data.values import DTYPE_BYTES, TORCH_DTYPE_NAMES, whole
from .._machine.resolve import PlatformLike
from .._registry.registry import Registry
from .assess import Assessment, reassess
from .capabilities import max_pages
from .parsing import RequestLike
from .request import capture_request
from .scope import registry_in_force
from .select import announced
from .walk import Decision

if TYPE_CHECKING:
    import torch

# Small enough to waste little on short requests, large enough to read in long runs.
_USUAL_PAGE_SIZE = 16


@runtime_checkable
class Layer(Protocol):
    def _decision(self, platform: PlatformLike = None) -> Decision: ...


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """How to allocate one layer's K and V caches.

    Attributes:
        page_size: The tokens in a page.
        num_kv_heads: The number of KV heads.
        head_size: K's.
        head_size_v: V's.
        dtype: The name of the cache's type.
        order: How the caches lie in memory: "nhd", "hnd", "stacked_nhd" or "stacked_hnd". Their shape stays.
        needs_zeroed: A backend reads unused slots, so they must hold finite values.
        max_pages: The most pages that the backends can address, or None.
        latent: V is the first columns of K, and takes no memory of its own.
    """

    page_size: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: str
    order: str
    needs_zeroed: bool
    max_pages: int | None
    latent: bool = False

    @property
    def bytes_per_page(self) -> int:
        """The bytes of one page, for K and V together."""
        columns = self.head_size if self.latent else self.head_size + self.head_size_v
        return self.page_size * self.num_kv_heads * columns * DTYPE_BYTES[self.dtype]

    def allocate(self, num_pages: int, device: torch.device | str | int) -> tuple[torch.Tensor, torch.Tensor]:
        """Allocate the caches, with zeros if `needs_zeroed`.

        Args:
            num_pages: How many pages.
            device: Where.

        Returns:
            `(k_cache, v_cache)`: strided views, each of (num_pages, page_size, num_kv_heads, its head size). In a
            latent cache, the second is a view of the first.

        Raises:
            AttentionError: `num_pages` is past `max_pages`.
        """
        num_pages = whole("num_pages", num_pages)
        if self.max_pages is not None and num_pages > self.max_pages:
            raise AttentionError(
                f"num_pages is {num_pages:,}, but the backend's offsets reach only {self.max_pages:,} pages. "
                "Allocate fewer, or choose another backend."
            )
        import torch

        make = torch.zeros if self.needs_zeroed else torch.empty
        dtype = getattr(torch, TORCH_DTYPE_NAMES[self.dtype])
        heads_first = self.order.endswith("hnd")
        page = (self.num_kv_heads, self.page_size) if heads_first else (self.page_size, self.num_kv_heads)
        if self.latent:
            k = make((num_pages, *page, self.head_size), dtype=dtype, device=device)
            v = k[..., : self.head_size_v]
        elif self.order.startswith("stacked"):
            k, v = make((num_pages, 2, *page, self.head_size), dtype=dtype, device=device).unbind(1)
        else:
            k, v = (
                make((num_pages, *page, size), dtype=dtype, device=device)
                for size in (self.head_size, self.head_size_v)
            )
        return (k.transpose(1, 2), v.transpose(1, 2)) if heads_first else (k, v)


def cache_layout(
    specs: Spec | Layer | Iterable[Spec | Layer],
    backend: RequestLike = None,
    platform: PlatformLike = None,
    *,
    registry: Registry | None = None,
) -> CacheLayout:
    """Find one paged cache that several layers can all read.

    Args:
        specs: Paged specs, or `Attention` modules.
        backend: The request for the specs. Modules have their own.
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine.
        registry: A private registry to use in place of the one in force.

    Returns:
        The layout.

    Raises:
        NoBackendError: No backend can serve one of them.
        AttentionError: Their shapes differ, or no page size or memory order suits all their backends.
    """
    items = list(specs) if isinstance(specs, Iterable) else [specs]
    if not items:
        raise AttentionError("specs is empty. Pass the specs or Attention modules that share the cache.")
    if backend is not None and any(isinstance(item, Layer) for item in items):
        raise AttentionError("An Attention module has its own request. Leave out backend.")
    catalog = registry_in_force(registry)._catalog()

    def decision(item: Spec | Layer) -> Decision:
        if isinstance(item, Layer):
            return item._decision(platform)
        return announced(catalog, require_spec(item), platform, capture_request(catalog, backend))

    return agree_on_cache([decision(item).backends for item in items])


def agree_on_cache(layers: Sequence[Sequence[Assessment]]) -> CacheLayout:
    """Takes the backends of each layer's decision."""
    winners = [backends[0] for backends in layers]
    spec = _common_shape([winner.setup.spec for winner in winners])
    page_size = _common_page_size(winners)
    capabilities = [_capability(winner) for winner in winners]
    limits = [each.max_cache_elements for each in capabilities if each.max_cache_elements is not None]
    # A backend with call limits hands some calls on, and those backends read the same cache.
    readers = [assessment for backends in layers for assessment in backends]
    return CacheLayout(
        page_size=page_size,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        head_size_v=spec.head_size_v,
        dtype=spec.cache_dtype,
        order=_common_order(winners, spec),
        needs_zeroed=any(_capability(reader).needs_zeroed for reader in readers),
        max_pages=max_pages(min(limits), spec, page_size) if limits else None,
        latent=spec.latent,
    )


def _common_shape(specs: Sequence[Spec]) -> Spec:
    for spec in specs:
        if not spec.paged:
            raise AttentionError(f"A cache serves the forms 'prefill' and 'decode', and this spec is {spec}.")
    for field in ("num_kv_heads", "head_size", "head_size_v", "cache_dtype", "page_size", "latent"):
        if len(values := {getattr(spec, field) for spec in specs} - {None}) > 1:
            raise AttentionError(
                f"The specs cannot share a cache: {field} is {listed(map(str, sorted(values)), 'and')}. "
                "Ask for one layout for each kind of layer."
            )
    return specs[0]


def _common_page_size(winners: Sequence[Assessment]) -> int:
    def takes(winner: Assessment, size: int) -> bool:
        return not reassess(winner, winner.setup.spec.replace(page_size=size)).rejections

    capabilities = [_capability(winner) for winner in winners]
    fixed = [winner.setup.spec.page_size for winner in winners if winner.setup.spec.page_size]
    preferred = sorted(each.preferred_page_size for each in capabilities if each.preferred_page_size)
    listings = [each.page_sizes for each in capabilities if each.page_sizes is not None]
    others = min(listings, key=len) if listings else [1 << power for power in range(11)]
    others = sorted(others, key=lambda size: (size < _USUAL_PAGE_SIZE, abs(size - _USUAL_PAGE_SIZE)))
    for size in fixed[:1] or [*reversed(preferred), *others]:
        if all(size in sizes for sizes in listings) and all(takes(winner, size) for winner in winners):
            return size

    def wanted(winner: Assessment) -> str:
        size, sizes = winner.setup.spec.page_size, _capability(winner).page_sizes
        return str(size) if size else "any size within its limits" if sizes is None else sizes_text(sizes)

    raise _disagreement("page size", winners, [wanted(winner) for winner in winners])


def _common_order(winners: Sequence[Assessment], spec: Spec) -> str:
    declared = [_capability(winner).cache_orders or CACHE_ORDERS for winner in winners]
    for order in min(declared, key=len):
        fits = (spec.head_size == spec.head_size_v and not spec.latent) or not order.startswith("stacked")
        if fits and all(order in orders for orders in declared):
            return order
    raise _disagreement("cache order", winners, [listed(orders) for orders in declared])


def _disagreement(what: str, winners: Sequence[Assessment], wants: Sequence[str]) -> AttentionError:
    sides = dict.fromkeys(
        f"{winner.candidate.name} ({winner.setup.spec.form}) takes {want}"
        for winner, want in zip(winners, wants, strict=True)
    )
    return AttentionError(f"No {what} suits every backend: {'; '.join(sides)}. Request one backend for all of them.")


def _capability(assessment: Assessment) -> Capability:
    assert assessment.capability is not None, "a chosen backend has passed its capability's checks"
    return assessment.capability
