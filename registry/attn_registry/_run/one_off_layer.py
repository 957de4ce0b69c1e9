"""The layer and the plan of a one-off call, whether it runs by itself or from a compiled graph."""

import warnings
from collections.abc import Mapping
from typing import Any

from .._batch.sequences import read_on_host
from .._data.errors import AttentionWarning
from .._data.options import PLAN_OPTIONS
from .._data.selection import NoBackendError
from .._select.parsing import RequestLike
from ..toolkit import Call
from .binding.inferred import InferredLayers, layers_in_force
from .binding.layer import SharedLayer
from .binding.shapes import is_latent_view
from .calling.checks import share_scale
from .planning.plan import Plan


def layer_in_force(call: Call, options: dict[str, Any], backend: RequestLike, step: Mapping[str, Any]) -> SharedLayer:
    """`options` are keywords of `Spec`, and `step` those of a plan."""
    planned = (each.feature for each in PLAN_OPTIONS if step.get(each.name) is not None)
    return inferred_layer(layers_in_force(backend), call, options | {"needs": [*options.get("needs", ()), *planned]})


def plan_of(layer: SharedLayer, step: Mapping[str, Any]) -> Plan | None:
    return Plan(layer, read_on_host(layer.spec, **step)) if step else None


def inferred_layer(layers: InferredLayers, call: Call, options: dict[str, Any]) -> SharedLayer:
    """Recognises a latent cache. Where no backend asked for has those, it runs as any two views, which is right too."""
    plain = layers.layer_for(call, options)
    if not (plain.spec.paged and call.v.shape[-1] < call.k.shape[-1] and is_latent_view(call.k, call.v)):
        return plain
    share_scale(call)
    if plain.spec.scale is None:
        message = "v_cache is a view of k_cache. For a latent cache the default scale is wrong, so pass scale."
        warnings.warn(message, AttentionWarning, stacklevel=5)
        return plain
    latent = layers.layer_for(call, options | {"latent": True})
    try:
        if not call.q.is_meta:
            latent.bind(call.q.device, call.q.dtype)
    except NoBackendError:
        return plain
    return latent
