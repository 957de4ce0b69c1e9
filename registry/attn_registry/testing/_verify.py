"""Which backends to verify, and where."""

from collections.abc import Callable, Iterable, Sequence

from .._data.contract import Backend
from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.frozen import freeze
from .._data.platform import Platform
from .._data.spec import Spec, finite
from .._data.text import listed
from .._machine.detect import detect_platforms
from .._machine.resolve import device_platform
from .._registry.catalog import Candidate
from .._registry.registry import Registry
from .._select.assess import assess, labelled
from .._select.listing import unusable_because
from .._select.machine import with_imports_tried
from .._select.parsing import OptionsLike, examples
from .._select.request import Request, capture_request
from .._select.scope import registry_in_force
from ._report import BackendReport, Report
from ._suite import Suite

_ANY_SPEC = Spec(num_heads=1, head_size=64, dtype="float32")


def verify(
    backend: str | Backend | Iterable[str] | None = None,
    *,
    device: str | None = None,
    deep: bool = False,
    timeout: float = 300,
    backend_options: OptionsLike = None,
    registry: Registry | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Run the kit on some backends, a variant, or a declaration that is not registered; by default, on all.

    Each runs in a process of its own, on the first device that it supports, with `timeout` seconds for each
    case. `progress` is told the name, the cases done and their number.
    """
    if finite("timeout", timeout) <= 0:
        raise AttentionError(f"timeout must be above 0 seconds, not {timeout}.")
    if isinstance(backend, Backend):
        registry = Registry(installed=False)
        registry.register(backend)
        backend = backend.name
    catalog = registry_in_force(registry)._catalog()
    names = catalog.backends if backend is None else [backend] if isinstance(backend, str) else backend
    targets = [catalog.target(name) for name in names]
    request = capture_request(catalog, "auto", backend_options=backend_options)
    devices = detect_platforms() if device is None else [device_platform(str(device))]
    platforms = with_imports_tried(catalog, devices, request.deny)

    reports: dict[str, BackendReport] = {}
    for candidate in catalog.candidates:
        if not any(map(candidate.answers_to, targets)):
            continue
        platform, reasons = _place(candidate, platforms, request)
        report = reports.setdefault(candidate.backend.name, BackendReport(candidate.backend.name, platform.device))
        report.expected |= backend is not None or not reasons or any(each.code.startswith("broken") for each in reasons)
        own = _with_examples(candidate, request)
        reasons = reasons or list(_lacking_values(candidate, own))
        if reasons:
            report.notes += [str(labelled(candidate.name, each) if candidate.variant else each) for each in reasons]
            continue
        if candidate.backend.approximate and candidate.backend.tolerance is None:
            report.notes.append("is approximate and states no tolerance, so its numbers were only checked to be finite")
        report.device = platform.device
        Suite(assess(candidate, _ANY_SPEC, [platform], own), report).run(deep, timeout, progress or _silently)
    return Report(platforms[0].name, list(reports.values()))


def assert_conforms(
    backend: str | Backend,
    *,
    device: str | None = None,
    deep: bool = False,
    timeout: float = 300,
    backend_options: OptionsLike = None,
) -> None:
    """For a plugin's own tests. It also fails if nothing could run, so skip it where the hardware is absent."""
    __tracebackhide__ = True
    report = verify(backend, device=device, deep=deep, timeout=timeout, backend_options=backend_options)
    if not report.ok:
        raise AssertionError(str(report))


def _place(candidate: Candidate, platforms: Sequence[Platform], request: Request) -> tuple[Platform, list[Rejection]]:
    """The first platform that it can run on; or else the first of all, and why not."""
    found = [(platform, unusable_because(candidate, platform, request.deny)) for platform in platforms]
    return next((pair for pair in found if not pair[1]), found[0])


def _with_examples(candidate: Candidate, request: Request) -> Request:
    name = candidate.backend.name
    options = examples(candidate.backend.options) | dict(request.options.get(name, {}))
    return Request(options=freeze({**request.options, name: options}), deny=request.deny)


def _lacking_values(candidate: Candidate, request: Request) -> Iterable[Rejection]:
    backend = candidate.backend
    given = {name for part in candidate.parts for name in request.options.get(part.name, {})}
    lacking = [each.name for each in backend.options if each.required and each.name not in given]
    lacking += [each.name for each in backend.metadata if each.required and each.example is None]
    if lacking:
        yield Rejection("option", f"needs a value for {listed(lacking, 'and')}", "Give each Option an example.")


def _silently(name: str, done: int, total: int) -> None:
    pass
