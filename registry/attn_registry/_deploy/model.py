"""From the model's config and the dtype flags to the layers on one rank."""

import dataclasses

from .._data.errors import AttentionError
from .._data.text import listed
from .._data.values import FP8_DTYPES
from .._models.layers import ASSUMED, ASSUMED_SHAPE, Model, read_model
from .._models.source import ConfigUnavailableError, load_config
from .flags import OTHER_CACHES
from .layout import attention_ranks, divisors
from .report import Findings
from .state import State
from .user_flags import UserFlags


def find_model(user_flags: UserFlags, findings: Findings) -> Model:
    path = user_flags.values.get("model_path")
    if path is None:
        findings.assumed.append(f"no model is named, so it has {ASSUMED_SHAPE}")
        return ASSUMED
    try:
        model = read_model(load_config(path, user_flags.values.get("revision", "main")))
    except ConfigUnavailableError as error:
        hint = "Name a folder that holds its config.json"
        findings.doubt(
            "no_config", "--model-path", f"The config of {path} cannot be had: {error}. Assumed: {ASSUMED_SHAPE}", hint
        )
        findings.assumed.append(f"{path} has {ASSUMED_SHAPE}")
        return ASSUMED
    except AttentionError as error:
        findings.error("model", "--model-path", str(error))
        return ASSUMED
    if model.unmodelled:
        message = f"{path} has {listed(model.unmodelled, 'and')}, which this check does not model"
        findings.error("unmodelled", "--model-path", message, "Leave the model out to check the other flags alone")
    for caveat in model.caveats:
        findings.warn("unknown_model", "--model-path", caveat[0].upper() + caveat[1:])
    return model if any(layer.served for layer in model.layers) else ASSUMED


def resolve_dtypes(state: State, model: Model) -> None:
    settings, platform = state.settings, state.platform
    if settings["dtype"] == "auto":
        settings["dtype"] = model.dtype or "bfloat16"
        if settings["dtype"] in ("float32", "float64") and platform.kind != "cpu":
            state.change("dtype", "bfloat16", f"the model is stored in {model.dtype}, and a server runs it in 16 bits")
    if platform.sm is not None and platform.sm < 75:
        state.findings.error("hardware", "--platform", f"The server takes SM75 or later, not {platform.hardware}")
    elif platform.sm is not None and platform.sm < 80:
        state.change("dtype", "float16", "the server runs every model in float16 below SM80")

    cache = settings["kv_cache_dtype"]
    if cache in OTHER_CACHES:
        hint = f"Use --kv-cache-dtype {listed(('auto', *FP8_DTYPES))}"
        state.findings.error("kv_dtype", "--kv-cache-dtype", f"No backend here implements a {cache} cache", hint)
    elif cache == "bfloat16" and settings["dtype"] != cache and state.known("dtype"):
        message = f"A 16-bit cache has the model's dtype, which is {settings['dtype']}"
        state.findings.error("kv_dtype", "--kv-cache-dtype", message, "Use --kv-cache-dtype auto")


def on_one_rank(state: State, model: Model) -> Model:
    layers, ranks = [], attention_ranks(state) or 1
    for layer in model.layers:
        layer = dataclasses.replace(layer, spec=layer.spec.replace(dtype=state.settings["dtype"]))
        try:
            layer = layer.sharded(ranks)
        except AttentionError as error:
            # A shape that we only assumed is no evidence, and a server may run a vision tower whole on each rank.
            if model is not ASSUMED and layer.served:
                sizes = f"Let {divisors(layer.spec.num_kv_heads)} ranks share the heads"
                state.findings.error("divisible", "--tp-size", f"The model's {error}", sizes)
        layers.append(layer)
    return dataclasses.replace(model, layers=tuple(layers))
