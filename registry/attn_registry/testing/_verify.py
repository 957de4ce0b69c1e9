"""Which backends to verify, and where."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._data.contract import Backend
from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.frozen import freeze
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed
from .._data.values import finite
from .._machine.detect import detect_platforms
from .._machine.resolve import device_platform
from .._registry.catalog import Candidate
from .._registry.registry import Registry
from .._select.assess import assess, labelled
from .._select.config import deny_rules
from .._select.denials import Rules
from .._select.listing import unusable_because
from .._select.machine import with_imports_tried
from .._select.parsing import OptionsLike, examples, parse_options
from .._select.request import Request, given_options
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
    """Run the conformance kit. Each backend runs in a process of its own, so a crash or a hang is only a finding.

    Args:
        backend: Names of backends or variants, or a declaration that is not registered. By default, all.
        device: One that is here; by default, the first that each backend supports.
        deep: Also long sequences, more sizes, and options in every dtype.
        timeout: The seconds for each case.
        backend_options: Options by backend name. Required ones default to their examples.
        registry: A private registry to use in place of the one in force.
        progress: Called with a backend's name, the cases done, and their number.

    Returns:
        The report. Failures are in it, and are not raised.

    Raises:
        AttentionError: An argument is invalid, or names an unknown backend or device.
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
    given, deny = given_options(catalog, backend_options), deny_rules(catalog)
    devices = detect_platforms() if device is None else [device_platform(str(device))]
    platforms = with_imports_tried(catalog, devices, deny)

    reports: dict[str, BackendReport] = {}
    for candidate in catalog.candidates:
        if not any(map(candidate.answers_to, targets)):
            continue
        platform, reasons = _place(candidate, platforms, deny)
        report = reports.setdefault(candidate.backend.name, BackendReport(candidate.backend.name, platform.device))
        report.expected |= backend is not None or not reasons or any(each.code.startswith("broken") for each in reasons)
        options = _options_for(candidate, given)
        reasons = reasons or list(_lacking_values(candidate.backend, options))
        if reasons:
            report.notes += [str(labelled(candidate.name, each) if candidate.variant else each) for each in reasons]
            continue
        if candidate.backend.approximate and candidate.backend.tolerance is None:
            report.notes.append("is approximate and states no tolerance, so its numbers were only checked to be finite")
        report.device = platform.device
        request = Request(options=freeze(parse_options(catalog, {candidate.name: options})), deny=deny)
        Suite(assess(candidate, _ANY_SPEC, [platform], request), options, report).run(
            deep, timeout, progress or _silently
        )
    return Report(platforms[0].name, list(reports.values()))


def assert_conforms(
    backend: str | Backend,
    *,
    device: str | None = None,
    deep: bool = False,
    timeout: float = 300,
    backend_options: OptionsLike = None,
) -> None:
    """Run the conformance kit as one of a plugin's own tests.

    Args:
        backend: A name, or a declaration that is not registered.
        device: One that is here; by default, the first that each backend supports.
        deep: Also long sequences, more sizes, and options in every dtype.
        timeout: The seconds for each case.
        backend_options: Options by backend name. Required ones default to their examples.

    Raises:
        AssertionError: A case failed, or nothing could run. So skip the test where the hardware is absent.
    """
    __tracebackhide__ = True
    report = verify(backend, device=device, deep=deep, timeout=timeout, backend_options=backend_options)
    if not report.ok:
        raise AssertionError(str(report))


def _place(candidate: Candidate, platforms: Sequence[Platform], deny: Rules) -> tuple[Platform, list[Rejection]]:
    """The first platform that it can run on; or else the first of all, and why not."""
    found = [(platform, unusable_because(candidate, platform, deny)) for platform in platforms]
    return next((pair for pair in found if not pair[1]), found[0])


def _options_for(candidate: Candidate, given: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    own = {name: value for part in candidate.parts for name, value in given.get(part.name, {}).items()}
    return examples(candidate.backend.options) | own


def _lacking_values(backend: Backend, options: Mapping[str, Any]) -> Iterable[Rejection]:
    lacking = [each.name for each in backend.options if each.required and each.name not in options]
    lacking += [each.name for each in backend.metadata if each.required and each.example is None]
    if lacking:
        yield Rejection("option", f"needs a value for {listed(lacking, 'and')}", "Give each Option an example.")


def _silently(name: str, done: int, total: int) -> None:
    pass
