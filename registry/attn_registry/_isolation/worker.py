"""The parent's side of a child process."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

import cloudpickle

from .._data.errors import AttentionError
from .._data.text import describe_error

# Standard output carries the answers, so whatever else is printed goes to the log from the very start.
_BOOT = """
import json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path[:] = json.loads(sys.argv[1])
from attn_registry._isolation.child import serve
serve(answers)
"""
_START_SECONDS = 300


class LostError(Exception):
    """Its arguments are "crash" or "timeout", and what happened."""


class CancelledError(Exception):
    """The parent stopped waiting, which says nothing about the job."""


def packed(name: str, value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise AttentionError(
            f"{name} cannot be sent to a worker process ({describe_error(error)}). "
            "Declare its functions at the top level of a module."
        ) from error


class Worker:
    """`start` runs in the child, and returns the function that answers each job with JSON values."""

    def __init__(
        self, start: Callable[[], Callable[[Any], Any]], timeout: float, env: Mapping[str, str] | None = None
    ) -> None:
        self._setup, self._timeout, self._env = packed("The job", start), timeout, dict(env or {})
        self._resources = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(self, job: object) -> Any:
        """Starts a child if there is none."""
        try:
            if self._process is None:
                self._start()
                self._ask(b"", _START_SECONDS)
                self._ask(self._setup, _START_SECONDS)
            return self._ask(cloudpickle.dumps(job), self._timeout)
        except (LostError, CancelledError):
            self.close()
            raise

    def cancel(self) -> None:
        """From any thread. The current question and every later one raise `CancelledError`."""
        self._cancelled = True
        self._kill()

    def close(self) -> None:
        self._kill()
        self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()

    def _kill(self) -> None:
        if (process := self._process) is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                # The whole group, because a hung kernel is often a hung compiler.
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()

    def _start(self) -> None:
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # The parent has applied the operator's settings, which may name backends that the child lacks.
        settings = ("ATTN_REGISTRY_BACKEND", "ATTN_REGISTRY_CONFIG")
        inherited = {name: value for name, value in os.environ.items() if name not in settings}
        self._process = self._resources.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps([str(entry) for entry in sys.path])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._env | inherited | {"ATTN_REGISTRY_MEASUREMENTS": "off"},
                start_new_session=True,
            )
        )
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._answers), daemon=True).start()

    def _ask(self, message: bytes, seconds: float) -> Any:
        assert self._process is not None and self._process.stdin is not None  # noqa: PT018
        if self._cancelled:
            raise CancelledError
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(message)
            self._process.stdin.flush()
        try:
            line = self._answers.get(timeout=seconds)
        except queue.Empty:
            raise LostError("timeout", f"no answer within {seconds:g} s") from None
        # A child that is killed may leave half a line.
        if line.endswith(b"\n"):
            return json.loads(line)
        if self._cancelled:
            raise CancelledError
        status = self._process.wait()
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        raise LostError("crash", f"the process {how}{self._last_words()}")

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        # After a fatal signal Python prints its stack, innermost call first.
        stack = [at for at, line in enumerate(lines) if line.startswith("Current thread")]
        return "".join(f"\n{line}" for line in (lines[stack[-1] + 1 :][:2] if stack else lines[-3:]))


def _forward(lines: IO[bytes], answers: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(ValueError, OSError):
        for line in lines:
            answers.put(line)
    answers.put(b"")
