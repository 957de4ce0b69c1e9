"""Reads each kind of attention layer off a config."""

import dataclasses
import math
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed
from .._data.values import DTYPES, finite, whole

_HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
_LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth")
# Qwen2-VL's vision tower has both embed_dim and hidden_size, and attends in the first.
_WIDTH = ("embed_dim", "hidden_size", "n_embd", "n_embed", "d_model", "dim")
_MOST_LAYERS = 10_000

_UNMODELLED = {
    "multi-head latent attention (MLA)": ("kv_lora_rank",),
    "state-space or linear-attention layers": (
        *("state_size", "ssm_state_size", "ssm_cfg", "mamba_d_state", "linear_key_head_dim", "linear_attn_config"),
        *("hybrid_override_pattern", "conv_L_cache", "lru_width"),
    ),
    "chunked attention": ("attention_chunk_size",),
    "sparse attention with an indexer": ("index_topk",),
    "layers that differ in their heads": ("global_head_dim", "per_layer_config", "swa_head_dim", "block_configs"),
}


@dataclass(frozen=True)
class Layer:
    """One kind of layer, as a dense spec."""

    spec: Spec
    count: int
    component: str | None = None
    role: str = "self"
    #: A server runs it through its attention backend and its cache.
    served: bool = True

    def sharded(self, ranks: int) -> "Layer":
        """On one rank of tensor parallelism. With fewer KV heads than ranks, they are repeated."""
        heads, kv_heads = self.spec.num_heads, self.spec.num_kv_heads
        if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
            raise AttentionError(f"{heads} query heads over {kv_heads} KV heads are not divisible among {ranks} ranks.")
        spec = self.spec.replace(num_heads=heads // ranks, num_kv_heads=max(1, kv_heads // ranks))
        return dataclasses.replace(self, spec=spec)


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    dtype: str | None = None
    #: What it has that no spec describes. Such a model is never passed as fine.
    unmodelled: tuple[str, ...] = ()
    #: What was guessed.
    caveats: tuple[str, ...] = ()

    @property
    def encoder_decoder(self) -> bool:
        return any(layer.role == "cross" for layer in self.layers)

    @property
    def multimodal(self) -> bool:
        return any(layer.component not in (None, "text", "encoder", "decoder") for layer in self.layers)


ASSUMED = Model((Layer(Spec(num_heads=32, num_kv_heads=8, head_size=128, dtype="bfloat16", causal=True), 1),))
ASSUMED_SHAPE = "32 query heads over 8 KV heads of size 128, causal"


@cache
def families() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("families.toml").read_text(encoding="utf-8"))


def read_model(config: Mapping[str, Any]) -> Model:
    layers: list[Layer] = []
    unmodelled: list[str] = []
    caveats: list[str] = []
    for component, part in _parts(config):
        if found := list(part.unmodelled()):
            unmodelled += found
        elif part.first(*_HEADS, "decoder_attention_heads", "encoder_attention_heads") is None:
            unmodelled.append(f"a {component or 'model'} part ('{part.type}') whose config names no attention heads")
        else:
            layers += part.layers(component)
            if part.kind is None and part.served(component):
                caveats.append(
                    f"the model type '{part.type}' is not one that we know; its config was read by the usual keys"
                )
    nested = config.get("text_config")
    stated = (
        each.get(key) for each in (config, nested) if isinstance(each, Mapping) for key in ("dtype", "torch_dtype")
    )
    dtype = next((each for each in stated if isinstance(each, str) and each in DTYPES), None)
    return Model(tuple(layers), dtype, tuple(dict.fromkeys(unmodelled)), tuple(caveats))


def _parts(config: Mapping[str, Any]) -> Iterator[tuple[str | None, "_Part"]]:
    types = families()["parts"].get(str(config.get("model_type")), {})
    nested = {}
    for key, value in config.items():
        name = {"llm_config": "text", "language_config": "text"}.get(key, key.removesuffix("_config"))
        if isinstance(value, Mapping) and name in ("text", "vision", "audio", "encoder", "decoder"):
            nested[name] = _Part({"model_type": types.get(key)} | dict(value))
    if nested.keys().isdisjoint(("text", "decoder")):
        yield "text" if nested else None, _Part(config)
    yield from sorted(nested.items(), key=lambda pair: pair[0] not in ("text", "decoder"))


class _Part:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.type = str(config.get("model_type"))
        self.config = families()["defaults"].get(self.type, {}) | dict(config)
        self.kind = next((kind for kind, types in families()["kinds"].items() if self.type in types.split()), None)

    def first(self, *keys: str) -> Any:
        return next((self.config[key] for key in keys if self.config.get(key) is not None), None)

    def number(self, *keys: str, default: int | None = None) -> int:
        value = self.first(*keys)
        return whole(f"The model config's {keys[0]}", default if value is None else value)

    def served(self, component: str | None) -> bool:
        return component in (None, "text", "decoder")

    def unmodelled(self) -> Iterator[str]:
        found = [what for what, keys in _UNMODELLED.items() if self.first(*keys)]
        yield from found
        types = self.config.get("layer_types")
        others = set(map(str, types)) - {"full_attention", "sliding_attention"} if isinstance(types, list) else ()
        if others and not found:
            yield f"layers of the kind {listed(sorted(others), 'and')}"

    def layers(self, component: str | None) -> Iterator[Layer]:
        if self.kind == "encoder_decoder" or (self.config.get("is_encoder_decoder") and component is None):
            for name, role in (("decoder", "self"), ("decoder", "cross"), ("encoder", "self")):
                causal = (name, role) == ("decoder", "self")
                spec = self.spec(self.number(f"{name}_attention_heads", *_HEADS), causal)
                count = self.number(f"{name}_layers", f"num_{name}_layers", *_LAYERS, default=1)
                yield Layer(spec, count, name, role, served=causal)
            return
        served = self.served(component)
        spec = self.spec(
            self.number(*_HEADS, "encoder_attention_heads", "decoder_attention_heads"), served and self.causal()
        )
        for window, count in Counter(self.windows(spec.causal)).items():
            yield Layer(spec.replace(window=window), count, component, served=served)

    def causal(self) -> bool:
        if self.config.get("use_bidirectional_attention") is True or self.config.get("is_causal") is False:
            return False
        if self.kind is not None:
            return self.kind == "decoder" or bool(self.config.get("is_decoder"))
        return "MaskedLM" not in str(self.config.get("architectures"))

    def spec(self, heads: int, causal: bool) -> Spec:
        config, needs = self.config, families()["needs"].get(self.type, [])
        size = self.number("head_dim", "d_kv", "kv_channels", default=self.number(*_WIDTH, default=heads) // heads)
        if self.first("head_dim", "d_kv", "kv_channels", *_WIDTH) is None:
            raise AttentionError("The model config names neither a head size nor a hidden size.")
        one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
        # Gemma 3 has the key, and never applies it.
        softcap = None if self.type == "gemma3_text" else self.first("attn_logit_softcapping") or None
        return Spec(
            num_heads=heads,
            num_kv_heads=1 if one_kv_head else self.number("num_key_value_heads", "num_kv_heads", default=heads),
            head_size=size,
            head_size_v=self.number("v_head_dim", default=size),
            dtype="bfloat16",
            causal=causal,
            scale=self.scale(size),
            softcap=softcap,
            needs=[*needs, *(["alibi"] if config.get("alibi") else [])],
        )

    def scale(self, size: int) -> float | None:
        if (scalar := self.first("query_pre_attn_scalar")) not in (None, size):
            return 1 / math.sqrt(abs(finite("query_pre_attn_scalar", scalar)) or 1)
        scale: float | None = families()["scale"].get(self.type, self.first("attention_multiplier"))
        return scale

    def windows(self, causal: bool) -> list[tuple[int, int] | None]:
        """For each layer. Transformers' window of N counts the current token."""
        count = self.number(*_LAYERS, "encoder_layers", default=1)
        if count > _MOST_LAYERS:
            raise AttentionError(f"The model config has {count:,} layers, and the limit is {_MOST_LAYERS:,}.")
        if self.type == "modernbert":
            side, every = self.number("local_attention") // 2, self.number("global_attn_every_n_layers", default=3)
            sliding = [at % every > 0 for at in range(count)]
        elif not self.first("sliding_window") or self.config.get("use_sliding_window") is False:
            return [None] * count
        else:
            side = self.number("sliding_window") - 1
            every = (
                self.number("sliding_window_pattern", default=families()["full_every"].get(self.type, count + 1))
                if not self.first("layer_types")
                else 1
            )
            first = self.config.get("max_window_layers") if self.config.get("use_sliding_window") else 0
            sliding = [(at + 1) % every > 0 and at >= whole("max_window_layers", first or 0, 0) for at in range(count)]
        if isinstance(types := self.config.get("layer_types"), list) and types:
            sliding = [each == "sliding_attention" for each in types]
        return [(side, 0 if causal else side) if each else None for each in sliding]
