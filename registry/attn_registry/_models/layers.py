"""Splits a config into its parts, and reads each kind of attention layer off them."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed, shown
from .._data.values import DTYPES
from .config import Config, class_defaults, families
from .diffusion import DENOISERS, is_diffusers, is_pipeline, pipeline_components, read_diffusers
from .model import TEXT_COMPONENTS, Layer, Model
from .transformer import read_part

__all__ = ["ASSUMED", "ASSUMED_SHAPE", "Layer", "Model", "read_model"]

ASSUMED = Model((Layer(Spec(num_heads=32, num_kv_heads=8, head_size=128, dtype="bfloat16", causal=True), 1),))
ASSUMED_SHAPE = "32 query heads over 8 KV heads of size 128, causal"

_PART_NAMES = {"llm_config": "text", "language_config": "text"}
_PARTS = ("text", "decoder", "encoder", "vision", "audio")


def read_model(config: Mapping[str, Any]) -> Model:
    """Takes a config of Transformers or Diffusers, or a pipeline's index with each component's config in its place."""
    if is_pipeline(config):
        model = _read_pipeline(config)
    else:
        model = read_diffusers(config, None) if is_diffusers(config) else _read_transformers(config)
    return dataclasses.replace(model, config=config)


def _read_transformers(config: Mapping[str, Any]) -> Model:
    # Qwen's omni models keep a whole vision-language model under this key.
    thinker = config.get("thinker_config")
    whole = thinker if isinstance(thinker, Mapping) else config
    (component, text), *others = _parts(whole)
    spans = str(whole.get("model_type")) in families()["traits"]["spans"].split()
    spans |= text.get("use_bidirectional_attention") == "vision"
    if spans:
        text = text.changed({"use_bidirectional_attention": None})
    model = read_part(text, component, served=True, causal=True)
    for name, part in others:
        model = model.joined(_as_side_part(name, partial(read_part, part, name, served=False, causal=False)))
    speech = [f"the part {shown(key)} was left out" for key in ("talker_config", "token2wav_config") if config.get(key)]
    stated = (each.get(key) for each in (config, whole, text.given) for key in ("dtype", "torch_dtype"))
    dtype = next((each for each in stated if isinstance(each, str) and each in DTYPES), None)
    model = model.joined(Model(side_caveats=tuple(speech)))
    return dataclasses.replace(model, dtype=dtype, spans=spans, text_config=text.values)


def _parts(config: Mapping[str, Any]) -> list[tuple[str | None, Config]]:
    """The language model comes first."""
    outer = str(config.get("model_type"))
    usual = class_defaults().get(outer, {}).get("parts", {})
    parts: dict[str | None, Config] = {}
    for key, values in config.items():
        name = _PART_NAMES.get(key, str(key).removesuffix("_config"))
        if isinstance(values, Mapping) and name in _PARTS:
            # Qwen's vision towers carry the type of the whole model.
            stated = values.get("model_type")
            own = stated if stated and stated != outer else usual.get(key)
            parts[name] = Config(values, str(own or (stated if name in TEXT_COMPONENTS else f"{outer} {name}")))
    if parts.keys().isdisjoint(TEXT_COMPONENTS):
        parts["text" if parts else None] = Config(config, usual.get("text_config"))
    return sorted(parts.items(), key=lambda pair: pair[0] not in TEXT_COMPONENTS)


def _as_side_part(name: str | None, read: Callable[[], Model]) -> Model:
    """A tower that cannot be read does not make the rest of its model unreadable."""
    try:
        part = read()
    except AttentionError as error:
        return Model(side_caveats=(f"the {name} part was left out. {str(error).removesuffix('.')}",))
    left_out = [f"the {name} part was left out: the model has {listed(part.unmodelled, 'and')}"] * bool(part.unmodelled)
    layers = tuple(dataclasses.replace(each, component=name, served=False) for each in part.layers)
    return Model(layers, side_caveats=(*left_out, *(f"in the {name} part, {each}" for each in part.caveats)))


def _read_pipeline(index: Mapping[str, Any]) -> Model:
    model = Model(diffusion=True)
    components = sorted(pipeline_components(index), key=lambda name: not name.startswith(DENOISERS))
    for name in components:
        read = partial(_read_component, name, index[name])
        model = model.joined(read() if name.startswith(DENOISERS) else _as_side_part(name, read))
    if not any(name.startswith(DENOISERS) for name in components):
        return model.joined(Model(unmodelled=("no component that we know as its denoiser",)))
    return model


def _read_component(name: str, config: object) -> Model:
    if not isinstance(config, Mapping):
        return Model(unmodelled=(f"a {name} whose config is not there",))
    if is_diffusers(config):
        return read_diffusers(config, name)
    # A pipeline uses only the text model of a vision-language model.
    text = _parts(config)[0][1]
    return read_part(text, name, served=False, causal=name.startswith("text_encoder"))
