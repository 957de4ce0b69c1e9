"""The mask function that Transformers calls once for a forward pass. It keeps the structure with the mask.

What it returns is a true mask for anything else that reads it, so a model that edits its mask stays right.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .structure import Structure

# From this many scores in a sequence, the mask itself is built only if something reads it.
_LAZY_SCORES = 1 << 18


class LazyMask(Tensor):
    build: Callable[[], Tensor]
    structure: Structure | None

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], device: Any, build: Callable[[], Tensor], structure: Structure
    ) -> "LazyMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.build, mask.structure = functools.cache(build), structure
        return mask

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def built(mask: LazyMask) -> Tensor:
            # The operator may write to it, or return a view through which something else will.
            mask.structure = None
            return mask.build()

        args, kwargs = tree_map_only(LazyMask, built, (args, kwargs or {}))
        return operator(*args, **kwargs)


def structure_of(mask: Tensor) -> Structure | None:
    if isinstance(mask, LazyMask):
        return mask.structure
    known: tuple[Structure, int] | None = getattr(mask, "_attn_registry_structure", None)
    return known[0] if known is not None and known[1] == mask._version else None


def dense(mask: Any) -> Any:
    return mask.build() if isinstance(mask, LazyMask) else mask


def make_mask(**given: Any) -> Tensor | None:
    """Takes the keywords of `sdpa_mask`. A compiled graph gets that function's mask as it is."""
    if "q_length" not in given or torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return _sdpa_mask(given)
    q_len, kv_len = given["q_length"], given["kv_length"]
    large = q_len > 1 and q_len * kv_len >= _LAZY_SCORES
    structure = _recognise(given) if large else None
    # A static cache's masks may be handed to a compiled graph, which takes only plain tensors.
    if structure is not None and structure.written is None:
        return _lazy_mask(given, structure)
    mask = _sdpa_mask(given)
    # Most small calls need no mask, and then recognising one would be time lost.
    if mask is not None and not large:
        structure = _recognise(given)
    if mask is None or structure is None:
        return mask
    # Tensors made under inference_mode do not count their changes.
    with torch.inference_mode(False):
        mask = mask.clone(memory_format=torch.contiguous_format) if mask.is_inference() else mask.contiguous()
    mask._attn_registry_structure = structure, mask._version  # type: ignore[attr-defined]
    return mask


def _lazy_mask(given: dict[str, Any], structure: Structure) -> LazyMask | None:
    """None where `sdpa_mask` would give none either."""
    q_len, kv_len = structure.q_len, structure.kv_len
    plain = all(each is None for each in (structure.sequences, structure.window, structure.chunk, structure.key_mask))
    may_skip = given.get("allow_is_causal_skip", True) if structure.causal else given.get("allow_is_bidirectional_skip")
    if plain and may_skip and q_len == kv_len:
        return None
    build = functools.partial(_full_mask, given)
    return LazyMask((given["batch_size"], 1, q_len, kv_len), given.get("device", "cpu"), build, structure)


def _sdpa_mask(given: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = masking_utils.sdpa_mask(**given)
    return mask


def _full_mask(given: dict[str, Any]) -> Tensor:
    mask = _sdpa_mask(given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    assert mask is not None
    return mask.contiguous()


def _recognise(given: dict[str, Any]) -> Structure | None:
    found = _rules(given.get("mask_function", masking_utils.causal_mask_function))
    if found is None or ("remapped" in found and "sequences" not in found):
        return None
    q_len, kv_len, keep = given["q_length"], given["kv_length"], given.get("attention_mask")
    q_offset, kv_offset = given.get("q_offset", 0), given.get("kv_offset", 0)
    causal, window = "causal" in found, found.get("window")
    # A static cache counts its tokens in a tensor, which it changes before any layer attends. A sum is our own.
    written = q_offset + q_len - kv_offset if causal or window else None
    if not isinstance(written, Tensor) and written == kv_len:
        written = None
    if (
        isinstance(kv_offset, Tensor)
        or (written is not None and not causal)
        or (isinstance(written, int) and written > kv_len)
    ):
        return None
    if keep is not None:
        if keep.ndim != 2 or keep.dtype != torch.bool or len(keep) != given["batch_size"] or "sequences" in found:
            return None
        keep = masking_utils.prepare_padding_mask(keep, kv_len, kv_offset)[:, kv_offset : kv_offset + kv_len]
    if window is not None and causal:
        window = (window[0], 0)
    structure = Structure(causal, window, q_len, kv_len, keep, found.get("sequences"), written)
    return _with_chunks(structure, found, kv_offset) if "chunk" in found else structure


def _with_chunks(structure: Structure, rules: dict[str, Any], kv_offset: int) -> Structure | None:
    size, left_padding = rules["chunk"]
    if not structure.causal or structure.window is not None:
        return None
    if not isinstance(sequences := structure.sequences, Tensor):
        return dataclasses.replace(structure, chunk=size, chunk_origins=left_padding - kv_offset)
    # Transformers counts chunks from position 0, and varlen from each sequence's first token.
    starts = sequences.diff(prepend=sequences[:, :1] - 1) != 0
    if "remapped" not in rules or ((rules["remapped"] - left_padding[:, None])[starts] % size).any():
        return None
    return dataclasses.replace(structure, chunk=size)


def _rules(function: Any) -> dict[str, Any] | None:
    """What a mask function is made of, if that is all Transformers' own and known to us. Otherwise it stays a mask."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if getattr(function, "__module__", None) != masking_utils.__name__ or not inspect.isfunction(function):
        return None
    held = dict(
        zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True)
    )
    match function.__qualname__.partition(".")[0], held:
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return {"window": (size - 1, None)}
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return {"window": (size, size)}
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": Tensor() as left_padding} if size > 0:
            return {"chunk": (size, left_padding)}
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequences}:
            return {"sequences": sequences}
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": positions}:
            # Within one packed sequence, positions differ as indices do.
            return None if (rules := _rules(inner)) is None else rules | {"remapped": positions}
        case "and_masks", {"mask_functions": functions}:
            parts = [_rules(each) for each in functions]
            merged = {name: value for part in parts for name, value in (part or {}).items()}
            return merged if None not in parts and len(merged) == sum(len(part or ()) for part in parts) else None
    return None
