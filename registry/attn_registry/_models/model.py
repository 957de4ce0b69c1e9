"""A model as its kinds of attention layer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.values import DTYPE_BYTES, PAGED_FORMS

#: The components that hold a model's language model.
TEXT_COMPONENTS = (None, "text", "decoder")


@dataclass(frozen=True)
class Latent:
    """What multi-head latent attention caches for a token: `rank` values that K and V share, and `rope` more for K."""

    rank: int
    rope: int


@dataclass(frozen=True)
class Layer:
    """One kind of attention layer."""

    #: Dense until `in_form` says otherwise. A latent layer's dense spec has K and V expanded for each head.
    spec: Spec
    count: int
    component: str | None = None
    role: str = "self"
    #: A server runs it through its attention backend and its cache.
    served: bool = True
    latent: Latent | None = None
    #: The keys that an indexer selects for each query.
    top_k: int | None = None
    #: It reads an earlier layer's cache, and has none of its own.
    shares_cache: bool = False

    @property
    def kind(self) -> str:
        """The first that holds, from the most particular."""
        kinds: dict[str, object] = {"cross": self.role == "cross", "sparse": self.top_k, "latent": self.latent}
        kinds |= {"chunk": self.spec.chunk, "window": self.spec.window}
        return next((kind for kind, holds in kinds.items() if holds), "full")

    @property
    def decodes(self) -> bool:
        """Whether it reads a cache that grows with each token."""
        return self.served and self.spec.causal

    @property
    def kv_bytes_per_token(self) -> int:
        """For all `count` layers, before any saving from windows, and without an indexer's cache."""
        if self.shares_cache or not self.decodes:
            return 0
        spec, latent = self.spec, self.latent
        values = latent.rank + latent.rope if latent else spec.num_kv_heads * (spec.head_size + spec.head_size_v)
        return self.count * values * DTYPE_BYTES[spec.cache_dtype]

    def with_spec(self, **changes: Any) -> "Layer":
        return dataclasses.replace(self, spec=self.spec.replace(**changes))

    def in_form(self, form: str, **changes: Any) -> "Layer":
        """As a server calls it: with its selected keys, and on a paged form with a latent cache absorbed."""
        if self.top_k:
            changes["needs"] = [*changes.get("needs", self.spec.needs), "selected_keys"]
        if self.latent and form in PAGED_FORMS:
            sizes = {"head_size": self.latent.rank + self.latent.rope, "head_size_v": self.latent.rank}
            changes |= {"latent": True, "num_kv_heads": 1, "scale": self.spec.softmax_scale, **sizes}
        return self.with_spec(form=form, **changes)

    def sharded(self, ranks: int) -> "Layer":
        """On one rank of tensor parallelism. With fewer KV heads than ranks, they are repeated."""
        heads, kv_heads = self.spec.num_heads, self.spec.num_kv_heads
        if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
            raise AttentionError(f"{heads} query heads over {kv_heads} KV heads are not divisible among {ranks} ranks.")
        return self.with_spec(num_heads=heads // ranks, num_kv_heads=max(1, kv_heads // ranks))


@dataclass(frozen=True)
class Model:
    #: The language model's come first.
    layers: tuple[Layer, ...] = ()
    dtype: str | None = None
    #: What it has that no spec describes. Such a model is never passed as fine.
    unmodelled: tuple[str, ...] = ()
    #: What was guessed about the language model or the denoiser.
    caveats: tuple[str, ...] = ()
    #: What was guessed or left out in the other parts, such as a vision tower.
    side_caveats: tuple[str, ...] = ()
    #: The layers with a recurrent state of fixed size: state-space, linear attention or convolution.
    state_layers: int = 0
    #: The tokens of an image or a prefix see each other both ways.
    spans: bool = False
    diffusion: bool = False
    #: As it was given.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: The language model's part of it, with its class's defaults, and each value under its most usual key too.
    text_config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def model_type(self) -> str | None:
        """Transformers' type, or Diffusers' class."""
        name = self.config.get("model_type") or self.config.get("_class_name")
        return name if isinstance(name, str) else None

    @property
    def architectures(self) -> tuple[str, ...]:
        names = self.config.get("architectures")
        return tuple(map(str, names)) if isinstance(names, list | tuple) else ()

    @property
    def encoder_decoder(self) -> bool:
        return not self.diffusion and any(layer.role == "cross" for layer in self.layers)

    @property
    def multimodal(self) -> bool:
        return not self.diffusion and any(layer.component not in (*TEXT_COMPONENTS, "encoder") for layer in self.layers)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(layer.kv_bytes_per_token for layer in self.layers)

    def joined(self, other: "Model") -> "Model":
        """With one more part."""
        texts = ("unmodelled", "caveats", "side_caveats")
        fields: dict[str, Any] = {
            name: tuple(dict.fromkeys(getattr(self, name) + getattr(other, name))) for name in texts
        }
        return dataclasses.replace(
            self, layers=self.layers + other.layers, state_layers=self.state_layers + other.state_layers, **fields
        )


def counted(layers: list[Layer]) -> tuple[Layer, ...]:
    """Layers that are alike become one, in the order in which they first come."""
    counts: dict[Layer, int] = {}
    for layer in layers:
        one = dataclasses.replace(layer, count=1)
        counts[one] = counts.get(one, 0) + layer.count
    return tuple(dataclasses.replace(one, count=count) for one, count in counts.items() if count)
