"""Runs one backend's cases in a process of its own."""

import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from .._checking.compare import MismatchError
from .._isolation.child import located, root_cause
from .._isolation.worker import LostError, Worker, packed
from .._registry.catalog import Candidate
from .._registry.registry import Registry
from .._run.module import Attention
from ._calls import check_call
from ._case import Case


class Finding(NamedTuple):
    #: "wrong", "error", "crash" or "timeout".
    kind: str
    message: str


class Checker:
    def __init__(self, candidate: Candidate, device: str, options: Mapping[str, Any], timeout: float) -> None:
        start = partial(_Child, packed(candidate.name, (candidate.backend, dict(options))), candidate.name, device)
        # The cases are tiny, and threads that spin between them are ruinous on a busy machine.
        self._worker = Worker(start, timeout, {"OMP_WAIT_POLICY": "PASSIVE"})
        self._on_gpu = device != "cpu"

    def run(self, case: Case) -> Finding | None:
        try:
            answer = self._worker.ask(case)
        except LostError as lost:
            return Finding(*lost.args)
        if answer and self._on_gpu and "CUDA error" in answer[1]:
            # The context is spoilt, and would fail every later case too.
            self.close()
        return answer and Finding(*answer)

    def close(self) -> None:
        self._worker.close()


class _Child:
    def __init__(self, declaration: bytes, name: str, device: str) -> None:
        backend, self._options = pickle.loads(declaration)
        self._name, self._device, self._registry = name, device, Registry(installed=False)
        self._registry.register(backend)

    def __call__(self, case: Case) -> Finding | None:
        try:
            options = {self._name: self._options}
            attn = Attention(case.spec, self._name, self._device, backend_options=options, registry=self._registry)
            check_call(attn, **case.arguments)
        except MismatchError as error:
            return Finding("wrong", str(error))
        except (Exception, SystemExit) as error:
            return Finding("error", located(root_cause(error)))
        return None
