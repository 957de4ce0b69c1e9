"""The bound layer over a sharded sequence."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._data.errors import AttentionError
from .._data.measurements import SizesLike
from .._data.selection import Selection
from .._data.spec import Spec, require_spec
from .._data.text import one_of
from .._registry.registry import Registry
from .._run.binding.shapes import check_query_dtype
from .._run.module import Bindable, DeviceLike, bind
from .._run.one_off import untraced
from .._select.parsing import OptionsLike, RequestLike
from .._select.request import Request, capture_request
from .._select.scope import registry_in_force
from ..toolkit import Call
from ._agreement import meet
from ._layout import LAYOUTS, shard_on, unshard_on
from ._mesh import Axis, Mesh
from ._sequence import Scheme, ShardedCall


class Attention(Bindable):
    """Dense attention over a sequence that two process groups cut between them. Either may be left out.

    With neither, the default group runs Ulysses, or ring attention in the zigzag layout. The ranks agree on a
    backend once: here if given `device`, and otherwise at `bind` or the first call.

    Args:
        spec: A dense spec for the whole layer, with all its heads.
        ulysses_group: The ranks that trade the sequence for heads.
        ring_group: The ranks among which keys and values travel.
        layout: The ring's: "contiguous" or "zigzag".
        backend: As in `attn_registry.Attention`, like all that follow.
        device: Where it will run.
        component: The part of the model that it is in.
        role: "self" or "cross".
        allowed: The only backends that the model can use.
        default: The model's suggestion.
        backend_options: Options by backend name.
        registry: A private registry to choose from.
        verify: Check the backend against the reference before it is chosen.
        typical: The layer's usual sizes.

    Attributes:
        selection: This rank's view of the agreed choice, or None before the ranks have agreed.

    Raises:
        AttentionError: The scheme cannot do what the spec asks exactly, or the groups do not fit together.
    """

    def __init__(
        self,
        spec: Spec,
        ulysses_group: dist.ProcessGroup | None = None,
        ring_group: dist.ProcessGroup | None = None,
        layout: str = "contiguous",
        *,
        backend: RequestLike = None,
        device: DeviceLike | None = None,
        component: str | None = None,
        role: str = "self",
        allowed: Iterable[str] | None = None,
        default: RequestLike = None,
        backend_options: OptionsLike = None,
        registry: Registry | None = None,
        verify: bool | None = None,
        typical: SizesLike = None,
    ) -> None:
        super().__init__()
        self.spec = require_spec(spec)
        if spec.form != "dense":
            raise AttentionError(
                f"A sharded layer is dense, and this one is {spec}. For a paged cache, use parallel.decode_attention."
            )
        layout = one_of("layout", layout, LAYOUTS)
        self._scheme = Scheme(_mesh(ulysses_group, ring_group, layout), layout)
        self._scheme.refuse(spec.num_heads, spec.features)
        self._registry = registry_in_force(registry)
        self._request = capture_request(
            self._registry._catalog(), backend, component, role, allowed, default, backend_options, verify, typical
        )
        self.selection: Selection | None = None
        if device is not None:
            bind(self, device)

    @untraced
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        leading: int = 0,
        trailing: int = 0,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Attend, on every rank at once.

        Args:
            q: (B, this rank's Lq, H, D) queries.
            k: (B, this rank's Lk, Hkv, D) keys.
            v: (B, this rank's Lk, Hkv, Dv) values.
            mask: A key-padding mask for this rank's k: (B, Lk) or (B, 1, 1, Lk).
            leading: This many first tokens of q, k and v are the same on every rank, as a video model's text is, and
                count once.
            trailing: The same for the last tokens.
            sinks: (H,) sink logits.
            alibi_slopes: (H,) ALiBi slopes.
            return_lse: Also return the log-sum-exp.

        Returns:
            The output for this rank's q; or `(out, lse)`. It is differentiable.

        Raises:
            AttentionError: On every rank, if one's call is malformed or differs from the rest, or no backend fits.
        """
        call = Call(q, k, v, mask, sinks, alibi_slopes, return_lse, self.spec.dropout if self.training else 0.0)
        results, self.selection = ShardedCall(self._scheme, call, leading, trailing).run(self._describe)
        return tuple(results) if return_lse else results[0]

    def shard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Cut this rank's slice out of a whole sequence, in this layer's layout.

        Args:
            tensor: The whole sequence, the same on every rank.
            dim: The axis of the sequence.

        Returns:
            The slice.
        """
        return shard_on(self._scheme.mesh, tensor, dim, self._scheme.layout)

    def unshard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Join the ranks' slices, in this layer's layout.

        Args:
            tensor: This rank's slice.
            dim: The axis of the sequence.

        Returns:
            The whole sequence, on every rank.
        """
        return unshard_on(self._scheme.mesh, tensor, dim, self._scheme.layout)

    def extra_repr(self) -> str:
        return f"{self.spec}; {self._scheme}"

    def _bind(self, device: torch.device) -> None:
        if device.type != "meta":
            scheme = self._scheme
            agreement, _ = meet(scheme.mesh, lambda: scheme.proposal(self._registry, self._request, device, self.spec))
            self.selection = agreement.selection

    def _describe(self, call: Call) -> tuple[Registry, Request, Spec]:
        check_query_dtype(call.q.dtype)
        return self._registry, self._request, self.spec.replace(dtype=call.q.dtype)


def _mesh(ulysses: dist.ProcessGroup | None, ring: dist.ProcessGroup | None, layout: str) -> Mesh:
    if ulysses is None and ring is None:
        return Mesh(ring=Axis.of(None)) if layout == "zigzag" else Mesh(ulysses=Axis.of(None))
    mesh = Mesh(*(Axis() if group is None else Axis.of(group) for group in (ring, ulysses)))
    if ring is not None and ulysses is not None and len({*mesh.ring.members} & {*mesh.ulysses.members}) > 1:
        raise AttentionError(
            f"The two groups may share only this rank, but are {mesh.ulysses.members} and {mesh.ring.members}. "
            "Take them from the two axes of one device mesh."
        )
    return mesh
