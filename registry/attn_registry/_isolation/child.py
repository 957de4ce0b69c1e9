"""The child's side: it reads pickles from its parent, and answers with lines of JSON."""

import faulthandler
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import TextIO

from .._data.text import describe_error


def serve(answers: TextIO) -> None:
    """The first message makes a function, and each later one is an argument for it."""
    faulthandler.enable()
    if hasattr(os, "killpg"):
        threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    # Kernels may read standard input too, and must not get the parent's messages.
    jobs = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    print(json.dumps("listening"), file=answers, flush=True)
    handle = pickle.load(jobs)()
    print(json.dumps("ready"), file=answers, flush=True)
    while jobs.peek(1):
        answer = handle(pickle.load(jobs))
        sys.stderr.flush()
        print(json.dumps(answer), file=answers, flush=True)


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop a hung kernel, which would keep its GPU."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def root_cause(error: BaseException) -> BaseException:
    """A constructor's own error, rather than the selector's report of it."""
    return error.__cause__ if hasattr(error, "verdict") and error.__cause__ else error


def located(error: BaseException) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" ({os.path.basename(frame.filename)}, line {frame.lineno})" for frame in where)
    return describe_error(error)[:2000] + place
