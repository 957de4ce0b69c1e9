"""Checking one call of a bound layer, through the public interface."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._data.errors import AttentionError
from .._run.judge import MismatchError, compare, expected_result, gradients, judge, tolerance_of
from .._run.module import Attention
from .._run.plan import Plan
from .._run.samples import Sample, make_sample
from .._select.assess import Assessment
from .._select.parsing import examples
from ..toolkit import Result


def sample_call(
    attn: Attention,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    strided: bool = False,
    additive_mask: bool = False,
    cache_order: str | None = None,
) -> Sample:
    """The seeded tensors that `check_call` uses, for looking into a failure."""
    uneven = attn.spec.form == "dense" and (len(set(q_lens)) > 1 or len(set(kv_lens)) > 1)
    if not q_lens or len(q_lens) != len(kv_lens) or uneven:
        raise AttentionError("q_lens and kv_lens need one length for each sequence; on the dense form, all alike.")
    return make_sample(
        _pick(attn), q_lens, kv_lens, strided=strided, additive_mask=additive_mask, cache_order=cache_order
    )


def check_call(
    attn: Attention,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    strided: bool = False,
    additive_mask: bool = False,
    cache_order: str | None = None,
    out: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Raises AssertionError unless the layer does all that its spec asks, on sequences of these lengths.

    With `out`, the call is given an output buffer full of NaN.
    """
    pick = _pick(attn)
    spec = pick.setup.spec
    sample = sample_call(attn, q_lens, kv_lens, strided=strided, additive_mask=additive_mask, cache_order=cache_order)
    metadata = examples(pick.candidate.backend.metadata) if metadata is None else metadata
    plan = attn.plan(**sample.step, metadata=metadata) if sample.step or metadata else None
    # Several plans may be live at once, so a later one must not disturb this one.
    if sample.step:
        attn.plan(**_shuffled(attn, q_lens, kv_lens).step, metadata=metadata)

    def run() -> Result:
        buffer = sample.q.new_full((*sample.q.shape[:-1], spec.head_size_v), torch.nan) if out else None
        return _call(attn, sample, plan, buffer)

    training = attn.training
    try:
        with torch.enable_grad():
            attn.eval()
            judge(pick, sample, run)
            if "deterministic" in spec.needs:
                _check_repeatable(attn, sample, plan)
            if "cuda_graph" in spec.needs:
                _check_replay(attn, sample, _shuffled(attn, q_lens, kv_lens), q_lens, kv_lens, metadata)
            if spec.dropout:
                _check_dropout(attn.train(), sample, plan)
    finally:
        attn.train(training)


def _pick(attn: Attention) -> Assessment:
    return attn._decision().picks[0]


def _call(attn: Attention, sample: Sample, plan: Plan | None, out: torch.Tensor | None = None) -> Result:
    result = attn(sample.q, sample.k, sample.v, plan, **sample.options, out=out)
    return result if isinstance(result, tuple) else (result, None)


def _shuffled(attn: Attention, q_lens: Sequence[int], kv_lens: Sequence[int]) -> Sample:
    """Another step of the same size."""
    return sample_call(attn, q_lens[::-1], kv_lens[::-1])


def _check_repeatable(attn: Attention, sample: Sample, plan: Plan | None) -> None:
    def once() -> list[torch.Tensor]:
        results = [each for each in _call(attn, sample, plan) if each is not None]
        return [*results, *(gradients(sample, results).values() if "grad" in attn.spec.needs else ())]

    first = once()
    for _ in range(2):
        if not all(map(torch.equal, first, once())):
            raise MismatchError("the same call gave different bits, though 'deterministic' is declared")


def _check_replay(
    attn: Attention,
    sample: Sample,
    earlier: Sample,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    metadata: Mapping[str, Any],
) -> None:
    """Runs an earlier step, captured where there is CUDA, and then this one in its place."""
    spec, plan = attn.spec, None
    if spec.form != "dense":
        tokens = None if spec.form == "decode" else sum(q_lens)
        if tokens == 0:
            return
        plan = attn.graph_plan(len(q_lens), max(kv_lens) + 5, tokens, metadata=metadata)
        plan.update(**earlier.step)
    fixed = plan or (attn.plan(metadata=metadata) if metadata else None)

    with torch.no_grad():
        out, _ = _call(attn, sample, fixed)
        graph = torch.cuda.CUDAGraph() if out.is_cuda else None
        if graph is not None:
            with torch.cuda.graph(graph):
                out, _ = _call(attn, sample, fixed)
        if plan is not None:
            plan.update(**sample.step)
        if graph is not None:
            graph.replay()
        else:
            out, _ = _call(attn, sample, fixed)
    expected, _ = expected_result(spec, sample)
    compare("the output after update()", out, expected, sample.q, sample.q.dtype, tolerance_of(_pick(attn)))


def _check_dropout(attn: Attention, sample: Sample, plan: Plan | None) -> None:
    """With V all ones, an output is the sum of its row's kept weights, whose mean and spread are known."""
    share = attn.spec.dropout
    ones = dataclasses.replace(sample, v=torch.ones_like(sample.v).requires_grad_(sample.v.requires_grad))
    torch.manual_seed(0)
    out, _ = _call(attn, ones, plan)
    sums, expected = out.detach().cpu().double()[..., 0], expected_result(attn.spec, ones)[0].detach()[..., 0]
    spread = math.sqrt(share / (1 - share) * float(expected.square().sum()))
    slack = 4 * spread + 0.01 * float(expected.sum())
    if not abs(float(sums.sum() - expected.sum())) <= slack:
        raise MismatchError(
            f"with dropout the weights add up to {sums.sum():.5g}, and should to about {expected.sum():.5g}"
        )
    if expected.gt(0.1).sum() >= 32 and torch.allclose(sums, expected, atol=0.01, rtol=0):
        raise MismatchError("dropout changed nothing while training")
    if ones.v.requires_grad and out.numel():
        # The output is linear in V, so this holds exactly when the backward pass drops the same weights.
        upstream = torch.randn_like(out)
        terms = (upstream * out).detach().cpu().double()
        (gradient,) = torch.autograd.grad(out, ones.v, upstream)
        limit = (tolerance_of(_pick(attn)) or 1) * (1 + float(terms.norm()))
        if not abs(float(gradient.cpu().double().sum() - terms.sum())) <= limit:
            raise MismatchError("the backward pass drops other weights than the forward pass")
