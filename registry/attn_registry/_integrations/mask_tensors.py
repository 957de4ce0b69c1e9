"""Masks that carry their structure from a model's mask builder to its layers.

Each is a true mask for anything else that reads it, so a model that edits its mask stays right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from .structure import Structure

_aten = torch.ops.aten
_ALIASES = (_aten.alias.default, _aten.detach.default)
_BUILT, _TRACED = "_attn_registry_structure", "_attn_registry_traced_structure"


class _Storage:
    """What a lazy mask shares with its views."""

    #: Something may have written to it, or holds a view through which it may.
    exposed = False


class LazyMask(Tensor):
    """A mask that is built only if something reads it. To a compiled graph it is an object with attributes."""

    structure: Structure
    shared: _Storage
    _make: Callable[[], Tensor]
    _built: Tensor | None

    @staticmethod
    def __new__(
        cls, batch: int, device: Any, make: Callable[[], Tensor], structure: Structure, shared: _Storage | None = None
    ) -> LazyMask:
        shape = (batch, 1, structure.q_len, structure.kv_len)
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.structure, mask.shared, mask._make, mask._built = structure, shared or _Storage(), make, None
        return mask

    def build(self) -> Tensor:
        if self._built is None:
            self._built = self._make()
        return self._built

    # These read a tensor's memory without the dispatcher.
    def numpy(self, *, force: bool = False) -> Any:
        self.shared.exposed = True
        return self.build().numpy(force=force)

    def tolist(self) -> Any:
        return self.build().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.build().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.build().clone()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], LazyMask) and (derived := args[0]._derived(operator, args[1:], kwargs)) is not None:
            return derived

        def built(mask: LazyMask) -> Tensor:
            mask.shared.exposed |= operator.is_view or operator._schema.is_mutable
            return mask.build()

        args, kwargs = tree_map_only(LazyMask, built, (args, kwargs))
        return operator(*args, **kwargs)

    def _derived(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyMask | None:
        """The result of an operator that keeps the structure: an alias, the last queries, or a move to a device."""
        structure, device = self.structure, kwargs.get("device") or self.device
        if self.shared.exposed:
            return None
        if operator is _aten._to_copy.default and kwargs.get("dtype", torch.bool) == torch.bool:
            moved = structure.to(device)
            return LazyMask(len(self), device, lambda: moved.mask(device).expand(self.shape).contiguous(), moved)
        if operator is _aten.slice.Tensor:
            given: list[Any] = [*args, *(0, None, None, 1)[len(args) :]]
            axis, *bounds = given
            whole = range(self.shape[axis])
            kept = whole[slice(*bounds)]
            if kept != whole:
                last_queries = axis % 4 == 2 and len(kept) > 0 and kept == whole[-len(kept) :]
                if not last_queries or structure.sequences is not None:
                    return None
                structure = dataclasses.replace(structure, q_len=len(kept), plans={})
        elif operator not in _ALIASES:
            return None
        return LazyMask(len(self), device, lambda: operator(self.build(), *args), structure, self.shared)


def dense(mask: Tensor) -> Tensor:
    """The mask as a plain tensor."""
    if not isinstance(mask, LazyMask):
        return mask
    if not torch.compiler.is_compiling():
        return mask.build()
    built = mask._built
    return mask.structure.mask(mask.device) if built is None else built


def with_structure(mask: Tensor, structure: Structure) -> Tensor:
    """For a mask that has been built."""
    if torch.compiler.is_compiling():
        _mark(mask)
        setattr(mask, _TRACED, structure)
        return mask
    # Tensors made under inference_mode do not count their changes.
    with torch.inference_mode(False):
        mask = mask.clone(memory_format=torch.contiguous_format) if mask.is_inference() else mask.contiguous()
    setattr(mask, _BUILT, (structure, mask._version))
    return mask


def structure_of(mask: Tensor) -> tuple[Structure | None, bool]:
    """The structure that a mask was made with, and whether it is certain that nothing has changed the mask since."""
    if isinstance(mask, LazyMask):
        return (None if mask.shared.exposed else mask.structure), True
    compiling = torch.compiler.is_compiling()
    if (traced := getattr(mask, _TRACED, None)) is not None:
        return traced, compiling and _unchanged(mask).shape[0] == 1
    known = None if compiling else getattr(mask, _BUILT, None)
    return (known[0] if known is not None and known[1] == mask._version else None), True


# The compiler runs these two on its stand-in for the mask, which lasts for one graph and counts its changes. An answer
# can come back only as a shape.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _mark(mask: Tensor) -> Tensor:
    if is_fake(mask) and not mask.is_inference():
        vars(mask)["_version_when_made"] = mask._version
    return mask.new_empty(0)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _unchanged(mask: Tensor) -> Tensor:
    made = vars(mask).get("_version_when_made")
    return mask.new_empty(int(made is not None and made == mask._version))
