"""One eager call: check it, find its kernel and plan, and run it."""

import torch
from torch.nn.functional import pad

from .._data.errors import AttentionError
from ..toolkit import Call, Result, without_keys
from .binder import Binder
from .binding import Binding, Route
from .checks import check_cache_order, check_call
from .graph_plan import GraphPlan
from .plan import Plan, capturing
from .sequences import Sequences
from .shortcuts import remember
from .step import dense_extent


def dispatch(binder: Binder, call: Call, plan: Plan | None) -> Result:
    q = call.q
    binding = binder.bind(q.device, q.dtype)
    spec = binding.selection.spec
    check_call(spec, call)
    if plan is not None:
        if plan._binder is not binder:
            plan._check_owner(binder, binding, q.dtype)
        plan._check_rows(q, call.k)

    route = _dense_route(binder, binding, call, plan) if spec.form == "dense" else _planned_route(binding, call, plan)
    if torch.is_grad_enabled():
        _check_gradients(route, call)
    if isinstance(plan, GraphPlan) and spec.form != "decode":
        return _run_padded(route, call)
    result = _run(route, call)
    if spec.form == "dense":
        remember(binder.shortcuts, route, call)
    return result


def _dense_route(binder: Binder, binding: Binding, call: Call, plan: Plan | None) -> Route:
    route = binding.routes[0]
    if route.pick.call_limits:
        route = binding.route(dense_extent(call.q, call.k, call.mask))
    if plan is not None or route.pick.candidate.backend.metadata:
        step = (plan or Plan(binder, Sequences(), None, None))._step_on(binding, route, None, None)
        call.batch, call.state = step.batch, step.state
    elif capturing(binding.device):
        route.require("cuda_graph", "A CUDA graph is being captured")
    return route


def _planned_route(binding: Binding, call: Call, plan: Plan | None) -> Route:
    spec = binding.selection.spec
    if plan is None:
        arguments = "page_table=..., kv_lens=..." if spec.paged else "cu_seqlens_q=..., cu_seqlens_k=..."
        raise AttentionError(f"The {spec.form} form needs a plan: attn(q, k, v, attn.plan({arguments})).")
    if not spec.paged:
        step = plan._step(binding, None, None)
    else:
        step = plan._step(binding, call.k.shape[1], len(call.k))
        if (capability := step.route.pick.capability) and capability.cache_orders:
            check_cache_order(tuple(capability.cache_orders), step.route.name, call.k, call.v)
    call.batch, call.state = step.batch, step.state
    return step.route


def _check_gradients(route: Route, call: Call) -> None:
    for name in ("mask", "alibi_slopes", "q", "k", "v", "sinks"):
        tensor = getattr(call, name)
        if tensor is not None and tensor.requires_grad:
            need = "bias_grad" if name in ("mask", "alibi_slopes") else "grad"
            route.require(need, f"{name} requires gradients", "call it under torch.no_grad()")
            call.out = None
            return


def _run(route: Route, call: Call) -> Result:
    batch = call.batch
    if call.q.numel() and call.k.numel() and (batch is None or batch.max_kv_len or not batch.kv_lens):
        return route.run(call)
    return without_keys(call.q, call.k, call.v, call.sinks)


def _run_padded(route: Route, call: Call) -> Result:
    """A graph plan's rows past the last sequence belong to no request. They give 0 on every backend."""
    batch, rows = call.batch, len(call.q)
    assert batch is not None
    call.out = None
    if batch.fixed:
        out, lse = _run(route, call)
        padding = (torch.arange(rows, device=out.device) >= batch.device.cu_seqlens_q[-1])[:, None]
        return out.masked_fill(padding[..., None], 0), None if lse is None else lse.masked_fill(padding, -torch.inf)

    used, keys = sum(batch.q_lens), None if batch.page_size else sum(batch.kv_lens)
    call.q, call.k, call.v = call.q[:used], call.k[:keys], call.v[:keys]
    out, lse = _run(route, call)
    out = pad(out, (0, 0, 0, 0, 0, rows - used))
    return out, None if lse is None else pad(lse, (0, 0, 0, rows - used), value=-torch.inf)
