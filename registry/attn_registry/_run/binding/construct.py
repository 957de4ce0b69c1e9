"""Selects a backend and runs its constructor. A failure is one more rejection."""

from pkgutil import resolve_name
from typing import NamedTuple

from ..._data.errors import PluginError
from ..._data.findings import Rejection
from ..._data.platform import Platform
from ..._data.selection import Selection
from ..._data.spec import Spec
from ..._data.text import describe_error, shown
from ..._registry.catalog import Catalog
from ..._select.assess import Assessment
from ..._select.request import Request
from ..._select.select import announce, cached_decision
from ..._select.walk import Decision
from ...toolkit import Kernel
from .backends import LoadedBackend
from .startup import check_at_startup


class _Failure(NamedTuple):
    error: BaseException
    rejection: Rejection


def construct(
    catalog: Catalog, spec: Spec, platforms: tuple[Platform, ...], request: Request
) -> tuple[Decision, Selection, tuple[LoadedBackend, ...]]:
    """The selector runs again for as long as a kernel fails to start."""
    failures: dict[str, Rejection] = {}
    cause = None
    while True:
        decision = cached_decision(catalog, spec, platforms, request, failures)
        started = {each.candidate.name: _start(catalog, each, request.verify) for each in decision.backends}
        failed = {name: each for name, each in started.items() if isinstance(each, _Failure)}
        if not failed:
            backends = tuple(each for each in started.values() if isinstance(each, LoadedBackend))
            return decision, announce(catalog, decision, cause), backends
        cause = cause or next(iter(failed.values())).error
        failures |= {name: each.rejection for name, each in failed.items()}


def _start(catalog: Catalog, assessment: Assessment, verify: bool) -> LoadedBackend | _Failure:
    """Each kernel is constructed once, and checked at most once, whichever layers ask."""
    key = ("kernel", assessment.candidate, assessment.setup)
    backend: LoadedBackend | _Failure = catalog.memo.fetch(key, lambda: _build(assessment))
    if verify and isinstance(built := backend, LoadedBackend):
        backend = catalog.memo.fetch(("verified", built), lambda: _verified(built))
    return backend


def _build(assessment: Assessment) -> LoadedBackend | _Failure:
    constructor = assessment.candidate.declared("build")
    try:
        kernel = (resolve_name(constructor) if isinstance(constructor, str) else constructor)(assessment.setup)
        if not isinstance(kernel, Kernel):
            raise PluginError(f"build must return an attn_registry.toolkit.Kernel, not {shown(kernel)}.")
    except (Exception, SystemExit) as error:
        hint = "Run 'attn-registry list' to see whether its packages are intact."
        return _Failure(error, Rejection("constructor", f"failed to start: {describe_error(error)}", hint))
    return LoadedBackend(assessment, kernel)


def _verified(backend: LoadedBackend) -> LoadedBackend | _Failure:
    try:
        check_at_startup(backend)
    except (Exception, SystemExit) as error:
        hint = f"Run 'attn-registry verify --backend {backend.name}' for the smallest call that fails."
        return _Failure(error, Rejection("verification", f"failed its start-up check: {describe_error(error)}", hint))
    return backend
