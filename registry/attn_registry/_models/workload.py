"""A model's layers as they will run: in one form and dtype, on one rank."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._data.errors import AttentionError
from .._data.spec import Spec
from .._data.text import listed, one_of
from .._data.values import FORMS, PAGED_FORMS, whole
from .layers import Model, read_model
from .source import load_config

if TYPE_CHECKING:
    import torch


def model_specs(
    model: str | os.PathLike[str],
    *,
    form: str = "dense",
    dtype: str | torch.dtype | None = None,
    page_size: int | None = None,
    kv_dtype: str | torch.dtype | None = None,
    dropout: float = 0.0,
    needs: str | Iterable[str] = (),
    tp_size: int = 1,
) -> list[Spec]:
    """Read a model's kinds of attention layer off its config. No weights are loaded, and no model code runs.

    Args:
        model: A folder, a config.json, or a name on the Hugging Face hub.
        form: The form that its layers run in. Under a paged form, an encoder or a vision tower stays dense.
        dtype: By default the config's, or bfloat16.
        page_size: As in `Spec`.
        kv_dtype: As in `Spec`.
        dropout: As in `Spec`.
        needs: Added to those that the config shows.
        tp_size: The number of ranks that share the heads.

    Returns:
        A spec for each kind of layer, on one rank.

    Raises:
        AttentionError: The config cannot be had or read, or has layers that no spec describes.
    """
    found = read_model(load_config(os.fspath(model)))
    if found.unmodelled:
        raise AttentionError(
            f"{model} has {listed(found.unmodelled, 'and')}, which attn-registry does not model. "
            "Write a spec for each of its other layers."
        )
    cache = {"form": form, "page_size": page_size, "kv_dtype": kv_dtype}
    needs = [needs] if isinstance(needs, str) else list(needs)
    return list(dict.fromkeys(each.spec for each in as_run(found, cache, dtype, dropout, needs, tp_size).layers))


def as_run(model: Model, cache: dict[str, Any], dtype: object, dropout: float, needs: list[str], tp_size: int) -> Model:
    """`cache` has the form, page size and cache dtype. An encoder or a vision tower has no cache, and stays whole."""
    paged, layers = one_of("form", cache["form"], FORMS) in PAGED_FORMS, []
    for layer in model.layers:
        changes = {"dtype": dtype or model.dtype or "bfloat16", "dropout": dropout}
        changes |= cache if layer.served or not paged else {}
        layer = dataclasses.replace(layer, spec=layer.spec.replace(**changes, needs=[*layer.spec.needs, *needs]))
        layers.append(layer.sharded(whole("tp_size", tp_size)) if layer.served else layer)
    return dataclasses.replace(model, layers=tuple(layers))
