"""Runs one backend's cases in a process of its own."""

import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from .._checking.compare import MismatchError
from .._isolation.child import located, root_cause
from .._isolation.worker import LostError, Worker, packed
from .._registry.catalog import Candidate
from .._registry.registry import Registry
from .._run.module import Attention
from ._calls import check_call
from ._case import Case
from ._syncs import HostSyncError


class Finding(NamedTuple):
    #: "wrong", "sync", "error", "crash" or "timeout".
    kind: str
    message: str
    #: It cost the process.
    fatal: bool = False


class Checker:
    def __init__(
        self, candidate: Candidate, device: str, options: Mapping[str, Any], timeout: float, threads: int | None = None
    ) -> None:
        start = partial(
            _Child, packed(candidate.name, (candidate.without_providers, dict(options))), candidate.name, device
        )
        # Most cases are tiny, and threads that spin between them are ruinous on a busy machine.
        env = {"OMP_WAIT_POLICY": "PASSIVE"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        self._worker = Worker(start, timeout, env)

    def run(self, case: Case) -> Finding | None:
        try:
            answer = self._worker.ask(case)
        except LostError as lost:
            return Finding(lost.args[0], lost.args[1], fatal=True)
        finding = Finding(*answer) if answer else None
        if finding and finding.fatal:
            self.close()
        return finding

    def cancel(self) -> None:
        self._worker.cancel()

    def close(self) -> None:
        self._worker.close()


class _Child:
    def __init__(self, declaration: bytes, name: str, device: str) -> None:
        backend, self._options = pickle.loads(declaration)
        self._name, self._device, self._registry = name, device, Registry(installed=False)
        self._registry.register(backend)
        if device.startswith("cuda"):
            # A graph is captured on the current device.
            torch.cuda.set_device(device)

    def __call__(self, case: Case) -> Finding | None:
        try:
            options = {self._name: self._options}
            attn = Attention(case.spec, self._name, self._device, backend_options=options, registry=self._registry)
            check_call(attn, **case.arguments)
        except MismatchError as error:
            kind, message = "sync" if isinstance(error, HostSyncError) else "wrong", str(error)
        except (Exception, SystemExit) as error:
            kind, message = "error", located(root_cause(error))
        else:
            return None
        return Finding(kind, message, fatal=is_spoilt(self._device))


def is_spoilt(device: str) -> bool:
    """After a memory fault, in whoever's words it is reported, every later call fails. So it may after a capture."""
    try:
        # A capture that fails leaves its own stream current, and the generator in capture mode.
        torch.rand(1, device=device).item()
        return device.startswith("cuda") and torch.cuda.current_stream() != torch.cuda.default_stream()
    except RuntimeError:
        return True
