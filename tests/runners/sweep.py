"""Checks `enable` on a tiny model of every Transformers type, against the model's eager attention.

Each type is right, refused by `enable`, or not buildable. Wrong, unused and failing ones make the exit status 1.
"""

import argparse
import copy
import dataclasses
import gc
import json
import multiprocessing
import os
import re
import resource
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# A few configs would fetch a backbone. The hub's client reads this when it is imported.
if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import attn_registry as ar
from accuracy import excess, in_float64
from attn_registry._integrations.sdpa_mode import SdpaMode
from sweep_cases import Case, cases, outputs, runs
from sweep_inputs import Inputs, candidate_inputs
from sweep_models import SIZES, model_class, tiny_model, weightless_model
from tiny import without_masks

FAULTS = ("wrong", "unused", "failing")
# A type that runs at none of so many sizes lacks inputs, not another size.
_MOST_MODELS = 3
# Their own SDPA is the baseline. Grounding DINO hands BERT a boolean mask, which eager attention adds to the scores.
_AGAINST_SDPA = {"grounding-dino", "mm-grounding-dino"}
_ATTENDS = {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


@dataclasses.dataclass
class Result:
    model_type: str
    #: "right", "refused", "not buildable", or one of `FAULTS`.
    verdict: str
    detail: str = ""
    #: The cases that matched eager, and those of them that a backend without masks served too.
    passed: list[str] = dataclasses.field(default_factory=list)
    maskless: list[str] = dataclasses.field(default_factory=list)
    #: The largest error, as a share of what is allowed.
    worst: float = 0.0


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _refusal(model: nn.Module) -> str | None:
    try:
        ar.enable(model).disable()
    except ar.AttentionError as error:
        return re.sub(r"^enable cannot take \w+: ", "", str(error))
    return None


def _runnable(model_type: str) -> tuple[Any, Inputs] | Result:
    """The first size that runs with eager attention, and its inputs."""
    try:
        model_class(model_type)
    except (ImportError, LookupError) as error:
        return Result(model_type, "not buildable", f"no model class: {_brief(error)}")
    built, ran, tries = [], [], 0
    for size in SIZES:
        if tries == _MOST_MODELS:
            break
        try:
            model = tiny_model(model_type, size)
        except Exception as error:
            built.append(_brief(error))
            continue
        if cause := _refusal(model):
            return Result(model_type, "refused", cause)
        tries += 1
        ran.append("no guess at its inputs")
        for inputs in candidate_inputs(model):
            try:
                if outputs(model, inputs)[0].isfinite().any():
                    return model, inputs
            except Exception as error:
                ran.append(_brief(error))
    with suppress(Exception):
        if cause := _refusal(weightless_model(model_type)):
            return Result(model_type, "refused", cause)
    if missing := next((each for each in built if each.startswith("ImportError")), None):
        return Result(model_type, "not buildable", f"needs another package: {missing}")
    cause = f"no inputs found: {ran[min(1, len(ran) - 1)]}" if ran else f"no small config found: {built[0]}"
    return Result(model_type, "not buildable", cause)


class _OwnAttention(TorchFunctionMode):
    """Watches torch's calls for attention layers that take a softmax themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # A routed method's mode lies beneath this one, and gets the call next.
        routed = name != "softmax" and any(isinstance(each, SdpaMode) for each in _get_current_function_mode_stack())
        if name in _ATTENDS and not routed and args and args[0].ndim > 2:
            frame: Any = sys._getframe(1)
            while frame and not frame.f_globals["__name__"].startswith(("attn_registry", "attn_backends")):
                if isinstance(layer := frame.f_locals.get("self"), nn.Module):
                    self.found |= set(re.findall(r".*Att(?:entio)?n.*", type(layer).__name__))
                    break
                frame = frame.f_back
        return function(*args, **kwargs or {})


def _unused(model: nn.Module, case: Case) -> str | None:
    with ar.enable(model) as handle:
        with _OwnAttention() as own, handle.record():
            case(model)
        if silent := sorted(name for name in own.found if name not in " ".join(handle.unreached)):
            return f"{', '.join(silent)} went past us, and the handle does not say so"
        return None if handle.usage or handle.unreached else "no backend ran"


def _with_sdpa(model: Any) -> nn.Module:
    """A copy as most users load it, since what a model ran before may bear on `enable`."""
    twin = copy.deepcopy(model)
    with suppress(ValueError):
        twin.set_attn_implementation("sdpa")
    return twin


def _agrees_in_float64(case: Case, wide: nn.Module, registry: ar.Registry | None, exact: list[torch.Tensor]) -> bool:
    """Gradients jump where rounding takes one ReLU's input across 0, or changes a max pool's choice."""
    ar.enable(own := copy.deepcopy(wide), registry=registry)
    found = runs(lambda own: in_float64(case, own), own)
    return bool(found) and all((a - b).norm() <= 1e-10 * b.norm() for a, b in zip(found, exact, strict=True))


def _compare(model: nn.Module, inputs: Inputs, result: Result) -> None:
    wide, faults = copy.deepcopy(model).double(), {}
    rounds = [(_with_sdpa(model), None, result.passed), (copy.deepcopy(model), without_masks(), result.maskless)]
    for own, registry, _ in list(rounds):
        try:
            ar.enable(own, registry=registry)
        except ar.NoBackendError:
            assert registry is not None
            rounds.pop()
    for name, case in cases(model, inputs).items():
        baseline = runs(case, model)
        exact = baseline and runs(lambda own, case=case: in_float64(case, own), wide)
        if not exact or [each.shape for each in exact] != [each.shape for each in baseline]:
            continue
        for own, registry, passed in rounds:
            try:
                over = excess(case(own), baseline, exact)
            except Exception as error:
                if registry is None or not isinstance(error, ar.NoBackendError):
                    faults[name] = "failing", _brief(error)
                break
            if over > 1 and "gradients" in name and _agrees_in_float64(case, wide, registry, exact):
                passed.append(name)
                continue
            result.worst = max(result.worst, over)
            if over > 1:
                faults[name] = "wrong", f"{over:.2g} times the allowed error" + " without masks" * bool(registry)
                break
            passed.append(name)
        if name in ("unpadded", "image") and name not in faults and (cause := _unused(model, case)):
            faults[name] = "unused", cause
    if faults:
        result.verdict = min((verdict for verdict, _ in faults.values()), key=FAULTS.index)
        first = {cause: name for name, (_, cause) in reversed(faults.items())}
        result.detail = "; ".join(f"{name}: {cause}" for cause, name in reversed(first.items()))
    elif "unpadded" not in result.passed:
        result.verdict, result.detail = "not buildable", "no float64 run to measure against"


@torch.no_grad()
def check(model_type: str) -> Result:
    """The verdict on one type, reached in this process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(found := _runnable(model_type), Result):
            return found
        model, inputs = found
        model = _with_sdpa(model) if model_type in _AGAINST_SDPA else model
        _compare(model, inputs, result := Result(model_type, "right"))
        return result


def _child(model_type: str, gigabytes: int, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))
    try:
        answer.send(check(model_type))
    except Exception as error:
        answer.send(Result(model_type, "failing", _brief(error)))


def check_within_limits(model_type: str, seconds: float, gigabytes: int) -> Result:
    """In a forked process, so that no model's memory or hang outlasts its turn."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=_child, args=(model_type, gigabytes, theirs))).start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else Result(model_type, "failing", f"no verdict in {seconds} s")
    except EOFError:
        return Result(model_type, "failing", "its process died")
    finally:
        child.kill()
        child.join()


def summary(results: list[Result]) -> str:
    lines = [f"\n{len(results)} types of Transformers {transformers.__version__}"]
    for verdict in ("right", "refused", "not buildable", *FAULTS):
        own = [each for each in results if each.verdict == verdict]
        lines.append(f"{len(own):5} {verdict}")
        if verdict == "right":
            reasons = Counter(name for each in own for name in each.passed)
        else:
            reasons = Counter(
                each.model_type if verdict in FAULTS else re.split("[:.]", each.detail)[0] for each in own
            )
        lines += [f"{count:11} {reason}" for reason, count in reasons.most_common()]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--log", type=Path, help="a JSON Lines file to add to; types already in it are not run again")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for each type")
    parser.add_argument("--gigabytes", type=int, default=6, help="the limit for each type")
    arguments = parser.parse_args()
    types = arguments.types or sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := [each for each in types if each not in transformers.CONFIG_MAPPING]:
        parser.error(f"Transformers has no model type {', '.join(unknown)}. Use a config's model_type.")
    logged = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    results = {each["model_type"]: Result(**each) for each in map(json.loads, logged)}

    # Threads do not survive a fork. One type is run here, so that each child finds the imports done.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    check("llama")
    gc.freeze()
    for model_type in (each for each in types if each not in results):
        start = time.perf_counter()
        result = results[model_type] = check_within_limits(model_type, arguments.seconds, arguments.gigabytes)
        print(f"{model_type:36} {time.perf_counter() - start:5.1f} s  {result.verdict}  {result.detail}", flush=True)
        if arguments.log:
            with arguments.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(result)), file=log)
    print(summary([results[each] for each in types]))
    return int(any(results[each].verdict in FAULTS for each in types))


if __name__ == "__main__":
    sys.exit(main())
