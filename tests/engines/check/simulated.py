"""Makes this process look like a GPU machine to an engine, and runs the engine's verdict on each case.

Only facts about the machine are replaced: what torch says of the device, and the kernel packages, which import as
empty shells. Nothing here knows a rule of either engine.
"""

import importlib.abc
import importlib.machinery
import json
import logging
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

# When it is imported, it compares torch's CUDA version with its own.
import torchvision  # noqa: F401

gpu = SimpleNamespace()
#: How vLLM stops on a real machine too: with another vendor's backend, and with a sparse one on a plain model.
REAL_CRASHES = ("No module named 'aiter'", "object has no attribute 'qk_nope_head_dim'")


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class _Shell(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = re.match("[A-Z]+[a-z]", name)
        value = _Anything(name, (), {"__init__": lambda *_, **__: None}) if is_class else mock.MagicMock(name=name)
        setattr(self, name, value)
        return value


class Shells(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, pattern):
        self.pattern = re.compile(pattern)

    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if self.pattern.fullmatch(name) else None

    def create_module(self, spec):
        return _Shell(spec.name)

    def exec_module(self, module):
        module.__version__ = "99.0"


class OnTheHost(torch.overrides.TorchFunctionMode):
    """For the buffers that constructors allocate."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)


def install_gpu(platform):
    sm, arch = platform["sm"], platform["arch"]
    major, minor = divmod(sm, 10) if sm else (int(arch[3:-2]), int(arch[-2]))
    vars(gpu).update(
        name=platform["device_name"],
        major=major,
        minor=minor,
        gcnArchName=arch or "",
        total_memory=platform["memory_bytes"] or 96 << 30,
        multi_processor_count=128,
        is_integrated=False,
        shared_memory_per_block_optin=platform["shared_memory_bytes"],
    )
    torch.version.cuda, torch.version.hip = platform["cuda"], platform["rocm"]
    torch.cuda.get_device_capability = lambda device=None: (gpu.major, gpu.minor)
    torch.cuda.get_device_properties = lambda device=None: gpu
    torch.cuda.get_device_name = lambda device=None: gpu.name
    torch.cuda.mem_get_info = lambda device=None: (gpu.total_memory, gpu.total_memory)
    torch.cuda.device_count = lambda: 64
    torch.cuda.current_device = lambda: 0


def clear_caches(*modules):
    for value in (value for module in modules for value in list(vars(module).values())):
        if callable(clear := getattr(value, "cache_clear", None)):
            clear()


def serve(start):
    """Reads cases from the file in the first argument, and writes their outcomes into the second.

    `start` imports the engine for a platform, and gives the function from a case to its backends.
    """
    cases, outcomes = json.loads(Path(sys.argv[1]).read_text()), []
    install_gpu(cases[0]["platform"])
    judge = start(cases[0]["platform"])
    logging.disable(logging.CRITICAL)
    for case in cases:
        install_gpu(case["platform"])
        with mock.patch.dict(os.environ, case["env"]):
            try:
                outcomes.append({"ok": True} | judge(case))
            except (Exception, SystemExit) as error:
                outcomes.append(_refusal(error))
    Path(sys.argv[2]).write_text(json.dumps(outcomes))


def _refusal(error):
    """An exception that no `raise` or `assert` gave is a fault of the simulation, or a crash of the engine."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    meant = frame.line.startswith(("raise", "_sys.exit")) or type(error).__name__ in (
        "AssertionError",
        "ValidationError",
    )
    meant &= not isinstance(error, ImportError | AttributeError | OSError | KeyError | TypeError)
    meant |= any(each in str(error) for each in REAL_CRASHES)
    text = f"{type(error).__name__} in {frame.name}: {error}" if meant else "".join(traceback.format_exception(error))
    return {"ok": False if meant else None, "error": text[:600] if meant else text[-2500:]}
