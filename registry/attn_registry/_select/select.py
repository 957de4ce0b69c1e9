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
    """Choose the best backend for a layer, from declarations, package metadata and measurements. No kernel is run.

    Args:
        spec: What the layer needs.
        backend: This layer's own request: a name, or a chain such as "triton/auto". It beats every other setting.
        component: The part of the model that it is in; by default, that of the `component` block around the call.
        role: "self" or "cross".
        allowed: The only backends that the model can use.
        default: The model's suggestion, which any request of the user's beats.
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine. With a list, or a machine's different GPUs, the choice holds on all.
        backend_options: Options by backend name, which that backend checks.
        registry: A private registry to use in place of the one in force.
        typical: The layer's usual sizes, which say which measurements apply.

    Returns:
        The choice, with its reason and every other backend's rejections.

    Raises:
        NoBackendError: No backend that the request accepts can serve the spec.
        AttentionError: An argument is invalid, or names an unknown backend or platform.
    """
    catalog = registry_in_force(registry)._catalog()
    request = capture_request(catalog, backend, component, role, allowed, default, backend_options, typical=typical)
    return announce(catalog, cached_decision(catalog, require_spec(spec), resolve_platforms(platform), request))


def normalize_backend_name(name: str, *, registry: Registry | None = None) -> str:
    """Find the registered name behind any spelling.

    Args:
        name: A name, alias or variant name, in any letter case.
        registry: A private registry to use in place of the one in force.

    Returns:
        The backend's own name.

    Raises:
        UnknownBackendError: No backend has that name.
    """
    return registry_in_force(registry)._catalog().target(name).backend


def parse_component_map(components: ComponentsLike, *, registry: Registry | None = None) -> dict[str, str]:
    """Check and flatten the requests for a model's components.

    Args:
        components: A dict, JSON text, or text as in "vae=torch_sdpa,transformer.cross=triton/auto".
        registry: A private registry to use in place of the one in force.

    Returns:
        A request for each "component" or "component.role". Variants and chains are kept.

    Raises:
        AttentionError: An entry is malformed, or names an unknown backend.
    """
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
