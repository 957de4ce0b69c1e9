"""The hook that runs before each forward pass of a routed model, and tells the user what its layers cannot."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from .._data.errors import AttentionError, AttentionWarning
from .transformers_layers import IMPLEMENTATION, Place
from .transformers_masks import present_call


class ForwardCheck:
    """One for a model, shared by the models inside it, since `generate` may call those alone."""

    def __init__(self, callers: Sequence[Place], on_call: Callable[[], None] | None = None, notice: str = "") -> None:
        """`notice` is a warning to give at the first call."""
        # One layer speaks for all that read the same config.
        self._layers = list({id(each.config): each.reader for each in callers}.values())
        self._on_call, self._notice = on_call, notice
        self._warned_of: set[str] = set()

    def install(self, model: nn.Module, callers: Sequence[Place]) -> list[Any]:
        """On the model and on each one inside it that has routed layers. Returns the hooks' handles."""
        around = {path for each in callers for path in _prefixes(each.path)} | {""}
        found = (each for path, each in model.named_modules() if path in around and hasattr(each, "post_init"))
        return [each.register_forward_pre_hook(self, with_kwargs=True) for each in found]

    def __call__(self, model: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        eager = not torch.compiler.is_compiling()
        if eager and self._on_call is not None:
            self._on_call()
        if self._notice:
            self._warn_once(self._notice)
        causes = [why_switched_off(each) for each in self._layers]
        if lost := [each for each in causes if each]:
            self._warn_once(
                f"Attention no longer goes through attn-registry. {'; '.join(lost)}. Whisper's word timestamps do "
                f"that, for one. To come back, set it to '{IMPLEMENTATION}' again, or call enable again."
            )
        elif self._layers and options.get("output_attentions", model.config.output_attentions):
            raise AttentionError(
                f"{type(model).__name__} was passed 'output_attentions', or has it in its config, and no backend "
                "gives attention weights. Disable the handle for this call, or use attn_implementation='eager'."
            )
        if eager:
            unwarned = "packing" not in self._warned_of
            present_call.warned_of = self._warned_of if unwarned and _positions_restart(options) else None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            _warn(message)


def why_switched_off(layer: Any) -> str | None:
    name = layer.config._attn_implementation_internal
    return None if name == IMPLEMENTATION else f"{type(layer).__name__}: its attn_implementation was set to '{name}'"


def _prefixes(path: str) -> list[str]:
    names = path.split(".")
    return [".".join(names[:count]) for count in range(1, len(names))]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(message: str) -> None:
    """The compiler runs this while it traces."""
    warnings.warn(message, AttentionWarning, stacklevel=2)


def _positions_restart(options: Mapping[str, Any]) -> bool:
    """Whether a row holds several documents, and no offsets say so. Padding's positions mean nothing."""
    positions, keep = options.get("position_ids"), options.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return False
    if options.get("cu_seq_lens_q") is not None or positions.is_meta or is_tracing(positions):
        return False
    restarts = positions[:, 1:] < positions[:, :-1]
    if keep is not None:
        if not isinstance(keep, Tensor) or keep.ndim != 2 or keep.shape[1] < positions.shape[1]:
            # A mask that is already built says for itself what each token sees.
            return False
        real = keep[:, -positions.shape[1] :].to(positions.device, torch.bool)
        restarts = restarts & real[:, 1:] & real[:, :-1]
    return bool(restarts.any())
