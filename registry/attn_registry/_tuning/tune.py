"""Which layers to measure, with which candidates, and where the results go."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from .._data.errors import AttentionError, AttentionWarning
from .._data.measurements import Measurement, Sizes, Timing, device_key
from .._data.platform import Platform
from .._data.selection import NoBackendError
from .._data.spec import Spec, require_spec
from .._data.values import finite, whole
from .._integrations.handle import Handle
from .._isolation.worker import Worker
from .._machine.detect import detect_platforms
from .._machine.resolve import device_platform
from .._models.workload import model_specs
from .._registry.catalog import Catalog
from .._registry.registry import Registry
from .._select import stored
from .._select.machine import with_software
from .._select.parsing import ANY, Chain, OptionsLike, RequestLike, parse_chain
from .._select.request import Demand, Request, capture_request, given_options, measurements_in_force
from .._select.scope import registry_in_force
from .._select.stored import MeasurementsLike
from .._select.walk import decide
from .benchmark import Benchmark, TimedBackend
from .clocks import Clock
from .recorded import Recorded
from .report import Tuning
from .search import OptionSearch
from .sizes import BatchSizes, Lengths, sizes_for
from .timer import Timer


def tune(
    specs: Spec | Iterable[Spec] | str | os.PathLike[str] | Handle,
    batch_sizes: BatchSizes = None,
    lengths: Lengths = None,
    *,
    backend: RequestLike = None,
    device: torch.device | str | None = None,
    rounds: int = 9,
    timeout: float = 600,
    measurements: MeasurementsLike = None,
    overwrite: bool = False,
    backend_options: OptionsLike = None,
    registry: Registry | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    clock: Clock | None = None,
    search: bool = False,
) -> Tuning:
    """Check and time the candidates for some layers on this machine, and store the results for the selector.

    Args:
        specs: A spec, several, or a model as for `model_specs`. Or the handle of an enabled model, after its `record`:
            that gives the layers, their sizes, the device and the settings, and the model then follows the results.
        batch_sizes: The numbers of sequences to measure at. The default depends on the form and the device.
        lengths: Each is a number of keys, with as many queries (one in decode), or a pair (queries, keys).
        backend: The candidates; by default, all that could be chosen unasked.
        device: One that is here; by default, the first.
        rounds: The turns that each candidate gets, at least 3.
        timeout: The seconds for one candidate's start or turn.
        measurements: The file, or False to store nothing. By default, the one in force.
        overwrite: Replace that file if it is damaged, or from a newer release.
        backend_options: Options by backend name, which that backend checks.
        registry: A private registry to use in place of the one in force.
        progress: Called with what is running, the runs done, and their number.
        clock: Gives seconds in place of the real clock. It is called in the measuring process.
        search: First search the options that backends offer for it, such as tiles. Layers then get the winners.

    Returns:
        The measurements. A candidate's crash, hang or wrong result is one of them, not an exception.

    Raises:
        NoBackendError: No candidate can serve one of the specs.
        AttentionError: An argument is invalid.
    """
    recorded = Recorded(specs) if isinstance(specs, Handle) else None
    if recorded:
        registry, device = registry or recorded.registry, device or recorded.device
        measurements = recorded.measurements if measurements is None else measurements
        backend_options = recorded.options if backend_options is None else backend_options
    registry = registry_in_force(registry)
    catalog, rounds = registry._catalog(), whole("rounds", rounds, least=3)
    if finite("timeout", timeout) <= 0:
        raise AttentionError(f"timeout must be above 0 seconds, not {timeout}.")
    location = stored.parse_location(measurements)
    store = _Store(stored.path_of(measurements_in_force(catalog) if location is None else location), overwrite)
    request = capture_request(catalog, backend_options=backend_options)
    here = detect_platforms()[0] if device is None else device_platform(str(device))
    (platform,) = with_software(catalog, [here], request.deny)

    chain, given = parse_chain(catalog, backend) or (ANY,), given_options(catalog, backend_options)
    wanted = recorded.sizes if recorded else _specs(specs)
    candidates = {spec: _candidates(catalog, spec, platform, request, chain, given) for spec in wanted}
    asked, on_cpu = (_many(batch_sizes), _many(lengths)), platform.kind == "cpu"
    seen = recorded.sizes if recorded else {}
    benchmarks = [(spec, sizes) for spec in candidates for sizes in sizes_for(spec, on_cpu, *asked, seen.get(spec, ()))]

    runs: list[Measurement] = []

    def tell(what: str) -> None:
        if progress:
            progress(what, len(runs), len(benchmarks))

    with closing(Worker(partial(Timer, platform.device, clock), timeout)) as worker:

        def measure(spec: Spec, sizes: Sizes, rivals: Sequence[TimedBackend]) -> tuple[Timing, ...]:
            benchmark = Benchmark(worker, rivals, spec, sizes, on_gpu=platform.kind != "cpu")
            return benchmark.run(rounds, lambda name: tell(f"{name} at {sizes}"))

        @cache
        def timed(spec: Spec) -> list[TimedBackend]:
            if not search:
                return [each.recall(store.earlier(spec, platform)) for each in candidates[spec]]
            own = [sizes for each, sizes in benchmarks if each == spec]
            return [
                each.run(lambda trials: [measure(spec, sizes, trials) for sizes in own]) for each in candidates[spec]
            ]

        for spec, sizes in benchmarks:
            timings = measure(spec, sizes, timed(spec))
            date = datetime.now(UTC).isoformat(timespec="seconds")
            runs.append(Measurement(device=device_key(platform), spec=spec, sizes=sizes, date=date, timings=timings))
            # At once, so that an interruption loses only the run in progress.
            store.add(runs[-1])
    tell("done")
    registry._forget_choices()
    if isinstance(specs, Handle) and store.path:
        specs._follow_measurements(store.path)
    return Tuning(platform, tuple(runs), store.path)


class _Store:
    """After one failure it has warned, and has no path."""

    def __init__(self, path: Path | None, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite

    def earlier(self, spec: Spec, platform: Platform) -> list[Measurement]:
        with warnings.catch_warnings(action="ignore"):  # `add` reports a file that cannot be read.
            return stored.runs_for(stored.source_of(self.path or False), spec, [platform])

    def add(self, run: Measurement) -> None:
        try:
            if self.path:
                stored.add(self.path, [run], self._overwrite)
        except AttentionError as error:
            self.path = None
            warnings.warn(f"{error} These measurements are not stored.", AttentionWarning, stacklevel=3)


def _specs(specs: object) -> list[Spec]:
    if isinstance(specs, str | os.PathLike):
        return model_specs(specs)
    if not (found := _many(specs)):
        raise AttentionError("There is nothing to measure. Pass a Spec, a list of them, a model's path or a handle.")
    return [require_spec(each) for each in found]


def _many(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, Iterable) else [values]


def _candidates(
    catalog: Catalog, spec: Spec, platform: Platform, around: Request, chain: Chain, given: dict[str, dict[str, Any]]
) -> Sequence[OptionSearch]:
    """In declared order. The requests in force are left aside, since the results serve every request."""
    request = Request(demand=Demand(chain, "argument", "layer"), options=around.options, deny=around.deny)
    decision = decide(catalog, spec, (platform,), request, {})
    if not decision.acceptable:
        raise NoBackendError(decision.verdict)
    by_name, found = {each.name: each for each in catalog.candidates}, []
    for link in chain:
        if link != ANY and not any(by_name[name].answers_to(link) for name in decision.acceptable):
            why = decision.verdict.rejected.get(str(link)) or decision.verdict.rejected.get(link.backend, ())
            message = f"{link} is left out for {spec}: it {'; '.join(each.message for each in why)}."
            warnings.warn(message, AttentionWarning, stacklevel=3)
    for candidate in map(by_name.__getitem__, decision.acceptable):
        options = {name: value for part in candidate.parts for name, value in given.get(part.name, {}).items()}
        found.append(OptionSearch(catalog, candidate, spec, platform, request, options))
    return found
