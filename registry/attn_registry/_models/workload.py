"""A model's layers as they will run: in some forms and one dtype, on one rank."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._data.errors import AttentionError, AttentionWarning
from .._data.spec import Spec
from .._data.text import fold, listed, one_of
from .._data.values import FORMS, PAGED_FORMS, whole
from .layers import read_model
from .model import Model, counted
from .source import load_config

if TYPE_CHECKING:
    import torch

# These describe the text's tokens, and only some forms take them.
_FORMS_OF_NEEDS = {"spans": ("dense", "varlen", "prefill"), "tree": ("prefill",)}


def model_specs(
    model: str | os.PathLike[str] | Mapping[str, Any],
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
        model: A folder, a config.json, a name on the Hugging Face hub, or the config itself as a dict. It may be
            Transformers' or Diffusers', or a whole pipeline.
        form: The form that its layers run in. Under a paged form, an encoder or a vision tower stays dense,
            and a latent layer is absorbed.
        dtype: By default the config's, or bfloat16.
        page_size: As in `Spec`.
        kv_dtype: As in `Spec`.
        dropout: As in `Spec`.
        needs: Added to those that the config shows.
        tp_size: The number of ranks that share the heads.

    Returns:
        A spec for each kind of layer, on one rank. Layers with a recurrent state have none.

    Warns:
        AttentionWarning: Something was guessed, as for a type of model that we do not know.

    Raises:
        AttentionError: The config cannot be had or read, or has layers that no spec describes.
    """
    if not isinstance(model, str | os.PathLike | Mapping):
        raise AttentionError(f"model must be a path, a hub name or a config as a dict, not {type(model).__name__}.")
    found = read_model(model if isinstance(model, Mapping) else load_config(os.fspath(model)))
    if found.unmodelled:
        raise AttentionError(
            f"The model has {listed(found.unmodelled, 'and')}, which attn-registry does not model. "
            "Write a spec for each of its other layers."
        )
    for caveat in (*found.caveats, *found.side_caveats):
        warnings.warn(f"{caveat[0].upper()}{caveat[1:]}.", AttentionWarning, stacklevel=2)
    cache = {"page_size": page_size, "kv_dtype": kv_dtype}
    needs = [needs] if isinstance(needs, str) else list(needs)
    layers = as_run(found, [form], cache, dtype, dropout, needs, tp_size).layers
    return list(dict.fromkeys(each.spec for each in layers))


def as_run(
    model: Model,
    forms: Sequence[str],
    cache: dict[str, Any],
    dtype: object,
    dropout: float,
    needs: list[str],
    tp_size: int,
) -> Model:
    """Each layer in each form. An encoder or a vision tower has no cache, so it stays dense and whole.

    `cache` has the page size and the cache's dtype.
    """
    forms, ranks = [one_of("form", form, FORMS) for form in forms], whole("tp_size", tp_size)
    needs, layers = [fold(need) if isinstance(need, str) else need for need in needs], []
    for layer in model.layers:
        # A backend sees no difference between a cache of the layer's own and a shared one.
        own = dataclasses.replace(layer.sharded(ranks) if layer.served else layer, shares_cache=False)
        for form in dict.fromkeys(each if layer.served or each not in PAGED_FORMS else "dense" for each in forms):
            changes = {"dtype": dtype or model.dtype or "bfloat16", "dropout": dropout}
            changes |= cache if _applies(PAGED_FORMS, form, forms) else {}
            added = [need for need in needs if _applies(_FORMS_OF_NEEDS.get(need, FORMS), form, forms)]
            added = [need for need in added if layer.served or need not in _FORMS_OF_NEEDS]
            layers.append(own.in_form(form, **changes, needs=[*layer.spec.needs, *added]))
    return dataclasses.replace(model, layers=counted(layers))


def _applies(takers: Sequence[str], form: str, forms: Sequence[str]) -> bool:
    """An option goes to the forms that take it. If none does, it goes to all, so that the spec says what is wrong."""
    return form in takers or set(forms).isdisjoint(takers)
