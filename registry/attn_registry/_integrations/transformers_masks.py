"""The mask function that Transformers calls once for a forward pass. It keeps the structure with the mask.

For SDPA, Transformers leaves out a causal mask and trusts each layer's `is_causal`. This function leaves out only the
mask of one query that sees every key, so a layer gets the pattern that its model asked for.
"""

import functools
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import import_utils

from .._data.errors import AttentionWarning
from .mask_tensors import LazyMask, with_structure
from .structure import Structure
from .transformers_rules import Rules, read_rules

_UNDERSTOOD = frozenset(
    {"batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "mask_function", "attention_mask", "local_size"}
    | {"allow_is_causal_skip", "allow_is_bidirectional_skip", "use_vmap", "dtype", "device", "config"}
)
_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_CAUSAL = Rules(right=0)


class _Forward(threading.local):
    """What a model's hook knows of the present call, and its mask function is not given."""

    #: Set if its positions restart. The warnings that this model has already given.
    warned_of: set[str] | None = None


present_call = _Forward()


def make_mask(**given: Any) -> Tensor | None:
    """Takes the keywords of `sdpa_mask`."""
    compiling = torch.compiler.is_compiling()
    structure = _recognise(given if compiling else _without_needless_padding(given))
    if not compiling and present_call.warned_of is not None:
        _warn_if_documents_mix(given, structure)
    if structure is None:
        # Without `allow_is_causal_skip`, None means that nothing is hidden.
        return _sdpa_mask(given | {"allow_is_causal_skip": False})
    if _may_leave_out(given, structure):
        return None
    if compiling:
        # A decode step must not wait for the host, or no CUDA graph could hold it.
        decoding = structure.q_len == 1 and not structure.is_plain()
        return _full_mask(given) if decoding else with_structure(_full_mask(given), structure.to("cpu"))
    # `generate` hands a static cache's masks to a compiled graph, which can compute only with plain tensors.
    forced = structure.causal and structure.q_len == 1 and not given.get("allow_is_causal_skip", True)
    if (forced or structure.written is not None) and (mask := _sdpa_mask(given)) is not None:
        return with_structure(mask, structure)
    device = given.get("device", "cpu")
    if structure.written is not None:
        # The cache changes its offset before anything reads the mask.
        given = given | {"q_offset": structure.written - structure.q_len + given.get("kv_offset", 0)}
    return LazyMask(given["batch_size"], device, lambda: _full_mask(given).contiguous(), structure)


def _without_needless_padding(given: dict[str, Any]) -> dict[str, Any]:
    """Most batches come with a mask of ones."""
    keep, first = given.get("attention_mask"), given.get("kv_offset", 0)
    if keep is None or keep.ndim != 2 or isinstance(first, Tensor) or keep.shape[1] != first + given["kv_length"]:
        return given
    readable = not keep.is_meta and not import_utils.is_tracing(keep)
    return given | {"attention_mask": None} if readable and keep.all() else given


def _may_leave_out(given: dict[str, Any], structure: Structure) -> bool:
    """Whether there is one query, it sees every key, and the model can do without a mask."""
    allowed = given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip", False)
    if not allowed or structure.q_len != 1:
        return False
    if structure.window is not None and structure.kv_len > (structure.window[0] or 0):
        return False
    return structure.keep is None and structure.written is None and structure.chunk is None


def _sdpa_mask(given: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = masking_utils.sdpa_mask(**given)
    return mask


def _full_mask(given: dict[str, Any]) -> Tensor:
    mask = _sdpa_mask(given | _NO_SKIP)
    assert mask is not None
    return mask


def _recognise(given: dict[str, Any]) -> Structure | None:
    """None for whatever is not known to mean exactly a `Structure`. No value is read from a tensor."""
    if "q_length" not in given:
        return None
    if not _UNDERSTOOD.issuperset(given) and any(given[name] is not None for name in given if name not in _UNDERSTOOD):
        return None
    if not _sdpa_mask_is_as_known():
        return None
    function = given.get("mask_function", masking_utils.causal_mask_function)
    rules = _CAUSAL if function is masking_utils.causal_mask_function else read_rules(function)
    # A model's own overlay may mean anything. Gemma 3 joins its window to its images in that way.
    if rules is not None and given.get("use_vmap") and rules.blocks is None:
        return None
    structure = None if rules is None else _structure(rules, given)
    if structure is None or structure.is_plain():
        return structure
    if torch.compiler.is_compiling():
        # An exported program has to run without this process.
        return None if torch.compiler.is_exporting() else structure
    tensors = [each for each in structure.tensors() if each is not None]
    return None if any(each.is_meta or import_utils.is_tracing(each) for each in tensors) else structure


def _structure(rules: Rules, given: dict[str, Any]) -> Structure | None:
    q_len, kv_len, keep = given["q_length"], given["kv_length"], given.get("attention_mask")
    q_offset, kv_offset = given.get("q_offset", 0), given.get("kv_offset", 0)
    causal = rules.right == 0
    window = None if rules.left is None and not rules.right else (rules.left, rules.right)
    if isinstance(kv_offset, Tensor) or (rules.chunk is not None and (window is not None or not causal)):
        return None
    if window is not None and not causal and rules.left != rules.right:
        return None
    # A static cache counts its tokens in a tensor, which it changes before any layer attends. A sum is our own.
    written = q_offset + q_len - kv_offset if rules.measures() else None
    if written is not None and not isinstance(written, Tensor):
        if written > kv_len:
            return None
        written = None if written == kv_len else written
    if written is not None and not causal:
        return None
    if rules.sequences is None:
        if rules.positions is not None:
            return None
    elif keep is not None or written is not None or q_len != kv_len or rules.sequences.shape[1] != kv_len:
        return None
    if keep is not None:
        if keep.ndim != 2 or keep.dtype != torch.bool or keep.shape[0] != given["batch_size"]:
            return None
        keep = masking_utils.prepare_padding_mask(keep, kv_len, kv_offset)[:, kv_offset : kv_offset + kv_len]

    blocks = rules.blocks
    if blocks is not None:
        if blocks.ndim != 2 or blocks.shape[0] != given["batch_size"] or blocks.shape[1] < kv_offset + kv_len:
            return None
        blocks = blocks[:, kv_offset : kv_offset + kv_len]
        return Structure(
            causal,
            window,
            q_len,
            kv_len,
            keep,
            written=written,
            blocks=blocks,
            window_cuts_blocks=rules.window_cuts_blocks,
        )

    chunk, origins = rules.chunk or (None, None)
    positions = rules.positions
    if origins is not None and rules.sequences is not None:
        if positions is None:
            return None
        positions, origins = positions - origins[:, None], None
    origins = None if origins is None else origins - kv_offset
    return Structure(causal, window, q_len, kv_len, keep, rules.sequences, written, chunk, origins, positions)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sdpa_mask_is_as_known() -> bool:
    return _agrees(masking_utils.sdpa_mask, masking_utils.causal_mask_function)


@functools.cache
def _agrees(sdpa_mask: Any, causal_mask_function: Any) -> bool:
    """Whether this version gives offsets and padding the meaning that `_structure` does, on one sample."""
    # The caller may be tracing, or making its tensors elsewhere.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        keep = torch.tensor([[True, True, False, True, True]])
        given = {"batch_size": 1, "q_length": 2, "kv_length": 5, "q_offset": 3, "kv_offset": 1, "attention_mask": keep}
        try:
            ours, theirs = _structure(_CAUSAL, given), sdpa_mask(**given, **_NO_SKIP)
        except (AttributeError, TypeError):
            return False
        same = ours is not None and torch.equal(ours.mask("cpu"), theirs)
        return same and read_rules(causal_mask_function) == _CAUSAL


def _warn_if_documents_mix(given: dict[str, Any], structure: Structure | None) -> None:
    warned, present_call.warned_of = present_call.warned_of, None
    mixed = given.get("attention_mask") is not None if structure is None else structure.sequences is None
    if mixed and warned is not None and "packing" not in warned:
        warned.add("packing")
        warnings.warn(
            "position_ids restart, as in a packed batch, but each document will see the ones before it: Transformers "
            "keeps them apart only without a cache and without an attention mask. Pass use_cache=False and no "
            "attention_mask, or pass cu_seq_lens_q and cu_seq_lens_k.",
            AttentionWarning,
            stacklevel=2,
        )
