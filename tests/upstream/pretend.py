"""A process in which a named card seems to be here, and its tensors are CPU tensors.

`pretend.py CARD PACKAGE PROGRAM` sets that up, and runs the program with this module's names.
"""

import dataclasses
import importlib
import importlib.util
import os
import site
import sys
import traceback
from pathlib import Path

import pytest
import torch

import attn_registry as ar
from attn_registry._data.options import FEATURES
from attn_registry._data.values import DTYPES, FORMS, FP8_DTYPES
from attn_registry._run.binding import layer as shared
from attn_registry._select.assess import assess
from attn_registry._select.request import Request
from attn_registry.testing import BackendReport, check_call
from attn_registry.testing._suite import Suite

HERE = Path(__file__).parent
#: The folders that a stand-in needs besides its own.
ALSO = {"torch": ["fa2"], "vllm": ["fa2", "fa4"]}
ENGINES = {"vllm": {"vllm": "0.35.0"}, "sglang": {"sgl-fa3": "0.1.0.post1"}}


class OnCpu(ar.Platform):
    device = "cpu"


def set_up(card, package):
    global platform, fake
    platform = OnCpu(**ar.load_platform(card).to_dict() | {"packages": ENGINES.get(package, {})})
    shared.device_platform = lambda _: platform
    os.environ["FAKE_SM"] = str(platform.sm or 80)
    for folder in (package, *ALSO.get(package, ())):
        site.addsitedir(str(HERE.parents[1] / ".upstream" / folder))
    torch.set_num_threads(1)
    fake = importlib.import_module(f"fake_{package}")
    fake.install(platform.sm)


def layer(name, options=None, registry=None, **fields):
    spec = ar.Spec(**{"num_heads": 4, "num_kv_heads": 2, "head_size": 64, "dtype": "float16"} | fields)
    return ar.Attention(spec, name, "cpu", backend_options=options, registry=registry)


def failures(name, every=1, only=None):
    """Runs the conformance kit's cases here, and yields each one that fails."""
    catalog, count = ar.Registry()._catalog(), 0
    for candidate in (
        each for each in catalog.candidates if str(catalog.target(name)) in (each.name, each.backend.name)
    ):
        seed = assess(candidate, ar.Spec(num_heads=1, head_size=64, dtype="fp16"), [platform], Request())
        report = BackendReport(name, "cpu")
        cases = list(Suite(seed, {}, report)._cases(deep=False))
        cases = [case for case in cases if only is None or only in case.spec.features][::every]
        assert not report.failed, report
        for case in cases:
            try:
                check_call(ar.Attention(case.spec, candidate.name, "cpu"), **case.arguments)
            except Exception:
                yield f"{case}\n{traceback.format_exc(-4)}"
        count += len(cases)
    assert count * every > (10 if only else 100)
    print(count, "cases")


def conforms(name, every=1, only=None):
    found = list(failures(name, every, only))
    assert not found, "\n".join([*found[:3], f"{len(found)} failures"])


def refused(name, words, lengths=([9], [20]), **fields):
    """We decline this, and if we did not, upstream itself would raise, or give wrong numbers."""
    with pytest.raises(ar.AttentionError):
        check_call(layer(name, **fields), *lengths)
    catalog = ar.Registry()._catalog()
    (candidate,) = (each for each in catalog.candidates if each.name == name)
    anything = ar.Capability(
        forms=FORMS,
        dtypes=DTYPES,
        features=FEATURES.keys(),
        kv_dtypes=FP8_DTYPES,
        cache_orders=[each for own in candidate.declared("capabilities") for each in own.cache_orders][:1],
    )
    changes = {"hardware": platform.kind, "capabilities": [anything], "limits": None, "deny": (), "provides": None}
    variants = [dataclasses.replace(candidate.variant, **changes)] if candidate.variant else []
    registry = ar.Registry(installed=False)
    registry.register(dataclasses.replace(candidate.backend, variants=variants, **changes))
    with pytest.raises(Exception, match=words):
        check_call(layer(name, registry=registry, **fields), *lengths)


def caught(name, module, old, new, only=None):
    """With this change to an adapter, some case fails."""
    assert module not in sys.modules
    found = importlib.util.find_spec(module)
    text = Path(found.origin).read_text()
    assert text.count(old) == 1, f"{module} has changed"
    sys.modules[module] = importlib.util.module_from_spec(found)
    exec(compile(text.replace(old, new), found.origin, "exec"), vars(sys.modules[module]))
    failure = next(failures(name, only=only))
    assert "MismatchError" in failure or "upstream" in failure, failure


if __name__ == "__main__":
    sys.modules["pretend"] = sys.modules[__name__]
    set_up(*sys.argv[1:3])
    exec(sys.argv[3])
