"""The process that runs one backend's cases. It reads pickles from its parent, and answers with lines of JSON."""

import faulthandler
import json
import os
import pickle
import sys
import traceback
from typing import TextIO

from .._data.text import describe_error
from .._registry.registry import Registry
from .._run.judge import MismatchError
from .._run.module import Attention
from ._calls import check_call


def serve(answers: TextIO) -> None:
    faulthandler.enable()
    # Kernels may read standard input too, and must not get the parent's messages.
    jobs = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    print(json.dumps("listening"), file=answers, flush=True)
    backend, name, device, options = pickle.load(jobs)
    registry = Registry(installed=False)
    registry.register(backend)
    print(json.dumps("ready"), file=answers, flush=True)

    while jobs.peek(1):
        case = pickle.load(jobs)
        try:
            attn = Attention(case.spec, name, device, backend_options={name: options}, registry=registry)
            check_call(attn, **case.arguments)
            finding = None
        except MismatchError as error:
            finding = ["wrong", str(error)]
        except (Exception, SystemExit) as error:
            cause = error.__cause__ if hasattr(error, "verdict") and error.__cause__ else error
            where = traceback.extract_tb(cause.__traceback__)[-1:]
            place = "".join(f" ({os.path.basename(frame.filename)}, line {frame.lineno})" for frame in where)
            finding = ["error", describe_error(cause)[:2000] + place]
        sys.stderr.flush()
        print(json.dumps(finding), file=answers, flush=True)
