"""Finds an option that changes nothing. An approximate backend's tolerance could hide that."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._batch.sequences import read_on_host
from .._checking.compare import TOLERANCES, MismatchError, expected_result
from .._checking.samples import Sample
from .._data.errors import AttentionError
from .._data.options import PLAN_OPTIONS, SPEC_OPTIONS
from .._data.spec import Spec
from .._run.binding.layer import SharedLayer, shared_layer
from .._run.calling.attend import attend
from .._run.module import Attention
from .._run.planning.plan import Plan
from ..toolkit import Call


def without_each_option(spec: Spec) -> Iterator[tuple[str, Spec]]:
    """The name of each need and option that is on, and the spec without it."""
    changes: dict[str, dict[str, Any]] = {need: {"needs": set(spec.needs) - {need}} for need in spec.needs}
    changes |= {each.name: {each.name: each.off} for each in reversed(SPEC_OPTIONS)}
    for name, change in changes.items():
        # Some options cannot go without others.
        with contextlib.suppress(AttentionError):
            if (plainer := spec.replace(**change)) != spec:
                yield name, plainer


def check_no_option_is_ignored(attn: Attention, sample: Sample, metadata: Mapping[str, Any]) -> None:
    """Wherever leaving an option out changes the reference's output, it must change the backend's."""
    spec, layer = attn._bound().selection.spec, attn._layer
    variants = [(name, plainer, sample) for name, plainer in without_each_option(spec) if name not in spec.needs]
    for name in (*sample.options, *(each.name for each in PLAN_OPTIONS if each.name in sample.step)):
        step, options = ({k: v for k, v in each.items() if k != name} for each in (sample.step, sample.options))
        variants.append((name, spec, dataclasses.replace(sample, step=step, options=options)))

    with torch.no_grad():
        out, (expected, _) = _output(layer, sample, metadata), expected_result(spec, sample)
        for name, plainer, inputs in variants:
            if torch.allclose(expected_result(plainer, inputs)[0], expected, rtol=0, atol=TOLERANCES[spec.dtype]):
                continue
            # Its limits may decline the call without the option.
            with contextlib.suppress(AttentionError):
                if torch.equal(_output(shared_layer(layer.registry, plainer, layer.request), inputs, metadata), out):
                    raise MismatchError(f"{name} is ignored: the output is the same without it")


def _output(layer: SharedLayer, sample: Sample, metadata: Mapping[str, Any]) -> Tensor:
    plan = Plan(layer, read_on_host(layer.spec, **sample.step), metadata) if sample.step or metadata else None
    result = attend(layer, Call(sample.q, sample.k, sample.v, **sample.options), plan)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out
