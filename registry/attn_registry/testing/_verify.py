"""The kit's entry points."""

from collections.abc import Callable, Iterable

from .._data.contract import Backend
from .._data.errors import AttentionError
from .._data.values import finite
from .._registry.registry import Registry
from .._select.parsing import OptionsLike
from .._select.scope import registry_in_force
from ._placement import placements
from ._report import BackendReport, Report
from ._suite import Suite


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
    names = [backend] if isinstance(backend, str) else backend
    platforms, placed = placements(registry_in_force(registry)._catalog(), names, device, backend_options)
    reports: dict[str, BackendReport] = {}
    for each in placed:
        name = each.candidate.backend.name
        report = reports.setdefault(name, BackendReport(name, each.device))
        report.expected |= each.expected
        report.notes += each.notes
        if each.seed is not None:
            report.device = each.device
            Suite(each.seed, each.options, report).run(deep, timeout, progress or _silently)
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


def _silently(name: str, done: int, total: int) -> None:
    pass
