"""Checking one call of a bound layer, through the public interface."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._checking.compare import (
    MismatchError,
    check_against_reference,
    compare_output,
    expected_result,
    gradients,
    tolerance_of,
)
from .._checking.samples import Sample, make_sample
from .._data.errors import AttentionError
from .._data.options import PLAN_OPTIONS
from .._run.module import Attention
from .._run.planning.plan import Plan
from .._select.assess import Assessment
from .._select.parsing import examples
from ..toolkit import Result
from ._ignored import check_no_option_is_ignored
from ._syncs import check_no_host_sync

# By how many keys a device plan's bound is loose.
_SLACK = 3


def sample_call(
    attn: Attention,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    strided: bool = False,
    additive_mask: bool = False,
    cache_order: str | None = None,
) -> Sample:
    """Make the seeded tensors that `check_call` uses, for looking into a failure.

    Args:
        attn: A layer with a device.
        q_lens: The queries of each sequence. On the dense form the sequences are the batch, and must be alike.
        kv_lens: The keys of each sequence.
        strided: Make q, k and v views with NaN in their gaps.
        additive_mask: Make the mask additive instead of boolean.
        cache_order: The cache's order in memory; by default, the backend's first.

    Returns:
        The inputs for every option that the layer's spec asks for.

    Raises:
        AttentionError: The lengths do not describe one batch.
    """
    uneven = attn.spec.form == "dense" and (len(set(q_lens)) > 1 or len(set(kv_lens)) > 1)
    if not q_lens or len(q_lens) != len(kv_lens) or uneven:
        raise AttentionError("q_lens and kv_lens need one length for each sequence; on the dense form, all alike.")
    return make_sample(
        _assessment(attn), q_lens, kv_lens, strided=strided, additive_mask=additive_mask, cache_order=cache_order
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
    device_plan: bool = False,
) -> None:
    """Check that a layer does all that its spec asks, on sequences of these lengths.

    Args:
        attn: A layer with a device.
        q_lens: The queries of each sequence. On the dense form the sequences are the batch, and must be alike.
        kv_lens: The keys of each sequence.
        strided: Make q, k and v views with NaN in their gaps.
        additive_mask: Make the mask additive instead of boolean.
        cache_order: The cache's order in memory; by default, the backend's first.
        out: Pass an output buffer full of NaN.
        metadata: For the plan; by default, the examples that the backend declares.
        device_plan: Plan on the device, with loose bounds and strided int64 indices whose unused entries are wild.

    Raises:
        AssertionError: The result differs from the float64 reference, or breaks another rule of the contract.
    """
    assessment = _assessment(attn)
    spec = assessment.setup.spec
    sample = sample_call(attn, q_lens, kv_lens, strided=strided, additive_mask=additive_mask, cache_order=cache_order)
    metadata = examples(assessment.candidate.backend.metadata) if metadata is None else metadata
    step = _on_device(assessment, sample, q_lens, kv_lens) if device_plan and sample.step else sample.step
    if device_plan and (indices := sample.options.get("key_indices")) is not None:
        wild = indices.long().masked_fill((indices < 0) & (indices.cumsum(-1) % 2 == 0), 2**30)
        sample.options["key_indices"] = wild.repeat_interleave(2, dim=-1)[..., ::2]
    plan = attn.plan(**step, metadata=metadata) if step or metadata else None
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
            check_against_reference(assessment, sample, run)
            if assessment.candidate.backend.approximate:
                check_no_option_is_ignored(attn, sample, metadata)
            if "deterministic" in spec.needs:
                _check_repeatable(attn, sample, plan)
            if "cuda_graph" in spec.needs:
                _check_no_host_sync(attn, sample, step, plan, metadata)
                _check_replay(attn, sample, step, _shuffled(attn, q_lens, kv_lens), q_lens, kv_lens, metadata)
            if spec.dropout:
                _check_dropout(attn.train(), sample, plan)
    finally:
        attn.train(training)


def device_plan_bounds(q_lens: Sequence[int], kv_lens: Sequence[int]) -> tuple[int, int]:
    return max(q_lens), max(kv_lens) + _SLACK


def _on_device(assessment: Assessment, sample: Sample, q_lens: Sequence[int], kv_lens: Sequence[int]) -> dict[str, Any]:
    """The sample's step, as the keywords of a device plan."""
    step, device = dict(sample.step), sample.q.device
    on_host = assessment.needs_host_lengths or any(each.name in step and not each.table for each in PLAN_OPTIONS)
    for name in step.keys() & {"cu_seqlens_q", "cu_seqlens_k", "kv_lens"}:
        step[name] = torch.tensor(step[name], dtype=torch.int32, device="cpu" if on_host else device)
    if "page_table" in step:
        table = torch.tensor(step["page_table"], device="cpu")
        for row, q_len, kv_len, spans in zip(table, q_lens, kv_lens, step.get("spans", [()] * len(table)), strict=True):
            pattern = assessment.setup.spec.pattern._replace(spans=tuple(spans))
            row[: pattern.first_key(kv_len - q_len) // sample.k.shape[1]] = -1
        table[:, ::2].masked_fill_(table[:, ::2] < 0, 2**30)
        step["page_table"] = table.to(device).repeat_interleave(2, dim=1)[:, ::2]
    return step | dict(zip(("max_q_len", "max_kv_len"), device_plan_bounds(q_lens, kv_lens), strict=True))


def _assessment(attn: Attention) -> Assessment:
    return attn._decision().backends[0]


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


def _check_no_host_sync(
    attn: Attention, sample: Sample, step: Mapping[str, Any], plan: Plan | None, metadata: Mapping[str, Any]
) -> None:
    device = sample.q.device
    check_no_host_sync("the call", lambda: _call(attn, sample, plan), device)
    # Anything else in a step is on the host, and has to be copied.
    if step and all(isinstance(each, int) or getattr(each, "device", None) == device for each in step.values()):
        check_no_host_sync("a device plan", lambda: _call(attn, sample, attn.plan(**step, metadata=metadata)), device)


def _check_replay(
    attn: Attention,
    sample: Sample,
    step: Mapping[str, Any],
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
        plan = attn.graph_plan(len(q_lens), max(kv_lens) + _SLACK + 2, tokens, metadata=metadata)
        plan.update(**earlier.step)
    fixed = plan or (attn.plan(metadata=metadata) if metadata else None)

    # Selected keys belong to a step, so they too are rewritten in place.
    wanted, selected = sample, {name: each.clone() for name, each in earlier.tensors.items() if name == "key_indices"}
    sample = dataclasses.replace(sample, options=sample.options | selected)

    with torch.no_grad():
        out, _ = _call(attn, sample, fixed)
        graph = torch.cuda.CUDAGraph() if out.is_cuda else None
        if graph is not None:
            with torch.cuda.graph(graph):
                out, _ = _call(attn, sample, fixed)
        if plan is not None:
            plan.update(**step)
        for name, buffer in selected.items():
            buffer.copy_(wanted.options[name])
        if graph is not None:
            out.fill_(torch.nan)
            graph.replay()
        else:
            out, _ = _call(attn, sample, fixed)
    expected, _ = expected_result(spec, sample)
    compare_output("the output after update()", out, expected, sample.q, _assessment(attn))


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
        limit = (tolerance_of(_assessment(attn)) or 1) * (1 + float(terms.norm()))
        if not abs(float(gradient.cpu().double().sum() - terms.sum())) <= limit:
            raise MismatchError("the backward pass drops other weights than the forward pass")
