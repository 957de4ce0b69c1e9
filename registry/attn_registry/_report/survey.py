"""The machine, its plugins, and whether they are still those of an earlier run."""

import hashlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from .._data.platform import Platform
from .._data.text import fold
from .._isolation.worker import LostError, Worker
from .._machine.processor import usable_cores
from .._registry.hooks import GROUP
from .._registry.plugins import BLOCK_VARIABLE, PluginFailure, read_plugin
from ..testing._placement import Placement

# A declaration imports no kernel, so this is ample.
_LOAD_SECONDS = 30
# They change what runs, and their values name nobody.
_VARIABLES = (BLOCK_VARIABLE, "ATTN_REGISTRY_BACKEND", "CUDA_LAUNCH_BLOCKING", "PYTORCH_CUDA_ALLOC_CONF")
_BYTES_PER_WORKER, _MOST_WORKERS = 2 << 30, 32


def system() -> dict[str, Any]:
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    described = {"python": platform.python_version(), "os": platform.platform(), "cores": usable_cores()}
    return described | {"variables": variables}


def default_jobs(platforms: Sequence[Platform]) -> int:
    """A worker for each core, as far as the host's and the card's memory go."""
    memories = [each.memory_bytes // 2 for each in platforms[:1] if each.memory_bytes]
    if hasattr(os, "sysconf"):
        memories.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return max(1, min(usable_cores(), _MOST_WORKERS, *(each // _BYTES_PER_WORKER for each in memories)))


@contextmanager
def without_fatal_plugins() -> Iterator[list[PluginFailure]]:
    """Tries each installed plugin in a child, and blocks those that would end or hang this process."""
    failures, before = [], os.environ.get(BLOCK_VARIABLE)
    blocked = {fold(name) for name in (before or "").replace(",", " ").split()}
    with closing(Worker(_loader(), _LOAD_SECONDS)) as worker:
        for entry in importlib.metadata.entry_points(group=GROUP):
            distribution = entry.dist.name if entry.dist else None
            try:
                if blocked.isdisjoint((fold(entry.name), fold(distribution or ""))):
                    worker.ask((entry.name, entry.value))
            except LostError as lost:
                failures.append(PluginFailure(entry.name, distribution, f"while it was loaded, {lost.args[1]}"))
    if failures:
        os.environ[BLOCK_VARIABLE] = " ".join([before or "", *(each.plugin for each in failures)])
    try:
        yield failures
    finally:
        if failures:
            os.environ.pop(BLOCK_VARIABLE) if before is None else os.environ.update({BLOCK_VARIABLE: before})


def _loader() -> Any:
    """Local functions are sent by value, which spares the child this module and its import of torch."""

    def load(job: tuple[str, str]) -> None:
        # The registry reports an ordinary error by itself.
        with suppress(BaseException):
            read_plugin(importlib.metadata.EntryPoint(*job, GROUP).load(), job[0])

    return lambda: load


def fingerprint(platforms: Sequence[Platform], placed: Sequence[Placement]) -> str:
    """Of the devices, the packages, what is checked where, and the source of the host and of each plugin."""
    devices = [
        (each.hardware, each.device_name.partition(",")[0], each.torch, dict(each.packages)) for each in platforms
    ]
    checked = [(each.candidate.name, each.device, each.seed is None, each.options) for each in placed]
    digest = hashlib.sha256(repr((devices, checked)).encode())
    modules = [__name__.partition(".")[0], *(each.module for each in importlib.metadata.entry_points(group=GROUP))]
    for name in sorted(set(modules)):
        if file := getattr(sys.modules.get(name), "__file__", None):
            sources = sorted(Path(file).parent.rglob("*.py")) if file.endswith("__init__.py") else [Path(file)]
            digest.update(b"".join(each.read_bytes() for each in sources if each.is_file()))
    return digest.hexdigest()[:16]
