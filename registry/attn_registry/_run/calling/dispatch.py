"""One eager call: check it, find its kernel and plan, and run it."""

import torch
from torch.autograd import profiler
from torch.nn.functional import pad

from ..._batch.sequences import HostSequences
from ..._data.errors import AttentionError
from ..._data.findings import Extent
from ..._data.options import TENSOR_OPTIONS
from ...toolkit import Call, Result, without_keys
from ...toolkit._vendor import max_offset
from ..binding.backends import BoundLayer, LoadedBackend
from ..binding.layer import SharedLayer
from ..planning.graph_plan import GraphPlan
from ..planning.plan import Plan, capturing
from .checks import check_cache_order, check_call
from .values import check_dense_plan, check_key_indices

# Each input's name, and the need for its gradient. The rarer need comes first, so that it is never overlooked.
_GRADIENTS = sorted(
    [*((name, "grad") for name in "qkv"), *((each.name, each.gradient) for each in TENSOR_OPTIONS if each.gradient)],
    key=lambda pair: pair[1] == "grad",
)


def dispatch(layer: SharedLayer, call: Call, plan: Plan | None) -> tuple[Result, LoadedBackend]:
    """The result, and the backend that gave it."""
    bound = layer.bind(call.q.device, call.q.dtype)
    form = layer.spec.form
    check_call(bound.selection.spec, call)
    if plan is not None and plan._layer is not layer:
        plan._check_owner(layer, bound, call.q.dtype)

    backend = _dense_backend(layer, bound, call, plan) if form == "dense" else _planned_backend(bound, call, plan)
    if call.key_indices is not None:
        check_key_indices(call, form == "dense", isinstance(plan, GraphPlan))
    if torch.is_grad_enabled():
        _check_gradients(backend, call)
    padded = isinstance(plan, GraphPlan) and form != "decode"
    return (_run_padded if padded else _run)(backend, call), backend


def _dense_backend(layer: SharedLayer, bound: BoundLayer, call: Call, plan: Plan | None) -> LoadedBackend:
    backend = bound.chosen
    if backend.assessment.call_limits:
        backend = bound.backend_for(_dense_extent(call, plan))
    if plan is not None or backend.declaration.metadata:
        step = (plan or Plan(layer, HostSequences()))._dense_step(bound, backend)
        check_dense_plan(step.batch, call)
        call.batch, call.state = step.batch, step.state
    elif capturing(bound.device):
        backend.require("cuda_graph", "A CUDA graph is being captured")
    return backend


def _dense_extent(call: Call, plan: Plan | None) -> Extent:
    q, mask = call.q, call.mask
    return Extent(
        q_lens=(q.shape[1],) * len(q),
        kv_lens=(call.k.shape[1],) * len(q),
        mask_shape=None if mask is None else tuple(mask.shape),
        additive_mask=mask is not None and mask.is_floating_point(),
        max_offset=max(map(max_offset, (q, call.k, call.v))),
        **({} if plan is None else plan._sequences.options),
    )


def _planned_backend(bound: BoundLayer, call: Call, plan: Plan | None) -> LoadedBackend:
    spec = bound.selection.spec
    if plan is None:
        arguments = "page_table=..., kv_lens=..." if spec.paged else "cu_seqlens_q=..., cu_seqlens_k=..."
        raise AttentionError(f"The {spec.form} form needs a plan: attn(q, k, v, attn.plan({arguments})).")
    step = plan._step(bound, call.k.shape[1], call.k.shape[0]) if spec.paged else plan._step(bound, None, None)
    plan._check_rows(step.sequences, call.q, call.k)
    if spec.paged and (capability := step.backend.assessment.capability) and capability.cache_orders:
        check_cache_order(tuple(capability.cache_orders), step.backend.name, call.k, call.v, spec.latent)
    call.batch, call.state = step.batch, step.state
    return step.backend


def _check_gradients(backend: LoadedBackend, call: Call) -> None:
    for name, need in _GRADIENTS:
        tensor = getattr(call, name)
        if tensor is not None and tensor.requires_grad:
            backend.require(need, f"{name} requires gradients", "call it under torch.no_grad()")
            call.out = None
            return


def has_keys(call: Call) -> bool:
    """Whether there is a query and a key at all. No kernel gets a call without."""
    batch = call.batch
    selects = call.key_indices is None or call.key_indices.numel()
    return bool(call.q.numel() and call.k.numel() and selects and (batch is None or batch.max_kv_len or not batch.size))


def _run(backend: LoadedBackend, call: Call) -> Result:
    if has_keys(call):
        if not profiler._is_profiler_enabled:
            return backend.run(call)
        with profiler.record_function(f"attn_registry::{backend.name}"):
            return backend.run(call)
    return without_keys(call.q, call.k, call.v, call.sinks)


def _run_padded(backend: LoadedBackend, call: Call) -> Result:
    """A graph plan's rows past the last sequence belong to no request. They give 0 on every backend."""
    batch, rows = call.batch, len(call.q)
    assert batch is not None
    call.out = None
    if batch.fixed:
        out, lse = _run(backend, call)
        padding = (torch.arange(rows, device=out.device) >= batch.device.cu_seqlens_q[-1])[:, None]
        return out.masked_fill(padding[..., None], 0), None if lse is None else lse.masked_fill(padding, -torch.inf)

    used, keys = sum(batch.q_lens), None if batch.page_size else sum(batch.kv_lens)
    call.q, call.k, call.v = call.q[:used], call.k[:keys], call.v[:keys]
    call.key_indices = None if call.key_indices is None else call.key_indices[:used]
    out, lse = _run(backend, call)
    out = pad(out, (0, 0, 0, 0, 0, rows - used))
    return out, None if lse is None else pad(lse, (0, 0, 0, rows - used), value=-torch.inf)
