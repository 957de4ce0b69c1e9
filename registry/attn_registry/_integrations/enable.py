"""One line that sends a model's attention through the registry."""

import warnings
from typing import Any

from torch import nn

from .._data.errors import AttentionError, AttentionWarning
from .._data.measurements import SizesLike
from .._registry.registry import Registry
from .._select.parsing import ComponentsLike, OptionsLike, RequestLike
from .._select.scope import current_scope, entered, registry_in_force
from .._select.settings import Settings
from .handle import Handle
from .survey import Survey, is_instance, with_usual_names

_REMEDY = "In code of your own, call attn_registry.scaled_dot_product_attention, or use attn_registry.Attention."


def register_transformers() -> None:
    """Make `attn_implementation="attn_registry"` work in Transformers.

    A model with that name follows `use` and the environment at each call. If some of its attention does not reach the
    registry, or stops doing so, its forward pass gives an `AttentionWarning`. To see such models as they are loaded,
    this wraps `post_init` and `set_attn_implementation` of `PreTrainedModel`. Calling it again does nothing.

    Raises:
        ImportError: Transformers is not installed.
    """
    from .transformers_by_name import watch_loading
    from .transformers_call import register

    register()
    watch_loading()


def enable(
    model: Any,
    backend: RequestLike = None,
    components: ComponentsLike = None,
    backend_options: OptionsLike = None,
    *,
    registry: Registry | None = None,
    verify: bool | None = None,
    typical: SizesLike = None,
) -> Handle:
    """Run a model's attention through the registry. Other models are not touched, even if they share its config.

    Attention in the model that cannot be routed keeps running as it did, with an `AttentionWarning`.

    Args:
        model: Any `nn.Module`, or a pipeline. Its Transformers and Diffusers models are routed, and so are its calls of
            torch's SDPA and its `nn.MultiheadAttention`. A plain module's children are its components.
        backend: The request for the whole model: one name, which is strict, or a chain such as "fa/triton/auto".
        components: Requests for its parts and roles, such as `{"vision": "fa", "decoder.cross": "torch_sdpa"}`.
        backend_options: Options for each backend, as `{"name": {...}}`.
        registry: The registry to choose from. The default is the one in force.
        verify: Whether to check each chosen kernel against the reference when it is bound.
        typical: The usual batch size and lengths, by which stored measurements rank the backends.

    Returns:
        A `Handle`, which shows the selections and what was not reached, records calls, and can undo the change.

    Raises:
        NoBackendError: No backend that the request allows can serve a kind of layer that the config shows.
        AttentionError: None of the model's attention can be routed, its config asks for attention weights, or a
            component matches no layer. The model is then as it was.
    """
    registry = registry_in_force(registry)
    settings = Settings.parse(registry._catalog(), "enable", backend, components, backend_options, verify, typical)
    roots = _roots(model)
    if None in roots:
        settings = with_usual_names(settings, roots[None])
    # Everything is bound before anything is changed, so that a failure leaves the model as it was.
    with entered(settings=(settings, *current_scope().settings)):
        found = Survey(registry)
        for name, root in roots.items():
            found.add(name, root)
    unreached = found.unreached
    if not found.installations:
        nothing = f"enable found no attention to route in {type(model).__name__}."
        raise AttentionError(found.refusal or " ".join([nothing, *(f"{each}." for each in unreached), _REMEDY]))
    if missed := settings.unreached():
        raise AttentionError(" ".join([*missed, "To choose for the whole model, pass backend=.", *unreached]))
    if unreached:
        warnings.warn(
            f"Some attention keeps running as it did. {'; '.join(unreached)}.", AttentionWarning, stacklevel=2
        )
    return Handle(list(found.components.values()), found.installations, unreached)


def _roots(model: Any) -> dict[str | None, nn.Module]:
    """A pipeline's modules by their names, or one module under None."""
    if is_instance(model, "diffusers", "DiffusionPipeline"):
        return {name: each for name, each in model.components.items() if isinstance(each, nn.Module)}
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(root, nn.Module):
        raise AttentionError(f"enable takes an nn.Module or a pipeline, not {type(model).__name__}.")
    return {None: root}
