"""The public face of the selector: it gathers the inputs, caches the decision and logs it once."""

import logging
from collections.abc import Iterable, Mapping

from .._data.findings import Rejection
from .._data.frozen import FrozenMap
from .._data.measurements import SizesLike
from .._data.platform import Platform
from .._data.selection import NO_BACKEND, NoBackendError, Selection, for_component, platform_name
from .._data.spec import Spec, require_spec
from .._data.text import escaped
from .._machine.resolve import PlatformLike, resolve_platforms
from .._registry.catalog import Catalog
from .._registry.registry import Registry
from .machine import log, with_software
from .parsing import ComponentsLike, OptionsLike, RequestLike, chain_text, parse_components
from .request import Request, capture_request
from .scope import registry_in_force
from .stored import runs_for
from .walk import Decision, decide


def select(
    spec: Spec,
    backend: RequestLike = None,
    component: str | None = None,
    role: str = "self",
    allowed: Iterable[str] | None = None,
    default: RequestLike = None,
    platform: PlatformLike = None,
    backend_options: OptionsLike = None,
    registry: Registry | None = None,
    *,
    typical: SizesLike = None,
) -> Selection:
    """The best backend for `spec`, going by declarations, metadata and measurements.

    Raises `NoBackendError`. With several platforms, or a machine's different GPUs, the choice holds on all.
    """
    catalog = registry_in_force(registry)._catalog()
    request = capture_request(catalog, backend, component, role, allowed, default, backend_options, typical=typical)
    return announce(catalog, cached_decision(catalog, require_spec(spec), resolve_platforms(platform), request))


def normalize_backend_name(name: str, *, registry: Registry | None = None) -> str:
    """The registered name behind any spelling, alias or variant name."""
    return registry_in_force(registry)._catalog().target(name).backend


def parse_component_map(components: ComponentsLike, *, registry: Registry | None = None) -> dict[str, str]:
    """A dict, JSON text or 'a=x,b.cross=y/auto' as a flat dict. Variants and chains are kept."""
    chains = parse_components(registry_in_force(registry)._catalog(), components)
    return {key: chain_text(chain) for key, chain in chains.items()}


def cached_decision(
    catalog: Catalog,
    spec: Spec,
    platforms: tuple[Platform, ...],
    request: Request,
    failures: Mapping[str, Rejection] | None = None,
) -> Decision:
    failed = FrozenMap(failures or {})

    def afresh() -> Decision:
        known = with_software(catalog, platforms, request.deny)
        return decide(catalog, spec, known, request, failed, runs_for(request.measurements, spec, known))

    decision: Decision = catalog.memo.fetch(("decision", spec, platforms, request, failed), afresh)
    return decision


def announced(catalog: Catalog, spec: Spec, platform: PlatformLike, request: Request) -> Decision:
    """A decision that found a backend."""
    decision = cached_decision(catalog, spec, resolve_platforms(platform), request)
    announce(catalog, decision)
    return decision


def announce(catalog: Catalog, decision: Decision, cause: BaseException | None = None) -> Selection:
    """Logs a decision the first time that it is acted on, and raises if it found nothing."""
    verdict = decision.verdict
    mine = object()
    if catalog.memo.setdefault(("logged", verdict), mine) is mine:
        log.log(logging.WARNING if decision.gave_way else logging.INFO, "%s", _log_line(decision))
    if not isinstance(verdict, Selection):
        raise NoBackendError(verdict) from cause
    return verdict


def _log_line(decision: Decision) -> str:
    verdict = decision.verdict
    chosen = f"Attention backend {verdict.pin}" if isinstance(verdict, Selection) else NO_BACKEND
    where = f"{for_component(verdict.component)} ({verdict.spec}) on {platform_name(verdict.platforms)}"
    losses = [
        f"{name}: {each.message}" for name in sorted(decision.gave_way) for each in verdict.rejected.get(name, ())
    ]
    return escaped("; ".join([f"{chosen}{where}: {verdict.reason}", *losses]))
