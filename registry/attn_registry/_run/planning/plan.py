"""The plan for one step: made on the host, or a device plan."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._batch.build import as_needed_by
from ..._batch.metadata import checked_metadata
from ..._batch.sequences import DeviceSequences, HostSequences, Sequences
from ..._batch.slots import new_token_slots
from ..._data.errors import AttentionError
from ..binding.backends import BoundLayer, CachedKernels, LoadedBackend
from ..binding.layer import SharedLayer
from .step import Step, unplanned_step


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Plan:
    """One step's lengths and pages, prepared for a kernel.

    `Attention.plan` makes it, and every layer of that spec and backend can be called with it.
    """

    #: By the number that starts their token, which is how a compiled graph names its plan.
    _live: ClassVar[weakref.WeakValueDictionary[int, Plan]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        layer: SharedLayer,
        sequences: Sequences,
        metadata: Mapping[str, Any] | None = None,
        num_pages: int | None = None,
    ) -> None:
        self._layer = layer
        self._sequences = sequences
        self._metadata: object = (
            {} if metadata is None else dict(metadata) if isinstance(metadata, Mapping) else metadata
        )
        self._num_pages = num_pages
        self._steps: dict[tuple[LoadedBackend, int | None], Step] = {}
        #: The same steps, by the layer, page size and number of pages of the calls so far.
        self._steps_by_call: dict[tuple[BoundLayer, int | None, int | None], Step] = {}
        #: A step's first layer is checked, and the others find it here.
        self._kernels: CachedKernels = {}

        self._bound: BoundLayer | None = None
        self._slots: Tensor | None = None

        # The step travels with the number, because a backward pass may outlive the plan. The flag says that it
        # is not enough to make the plan again.
        number, on_host = int.from_bytes(os.urandom(7)), isinstance(sequences, HostSequences)
        step = _flattened(sequences) if isinstance(sequences, HostSequences) and not layer.spec.paged else ()
        self._token = torch.from_numpy(np.array((number, bool(metadata) or not on_host, *step), np.int64))
        self._live[number] = self

    @property
    def slots(self) -> Tensor:
        """The (T,) int64 `page * page_size + offset` of each new token, on the layer's device, for `write_cache`.

        In a graph plan it keeps its address, follows each `update`, and has -1 for the padding.

        Raises:
            AttentionError: The form has no cache; the layer's device or page size is still open; or `cu_seqlens_q`
                is on the device, so that T is unknown.
        """
        if torch.compiler.is_compiling() and self._bound is not None:
            slots: Tensor = _slots_op(self._token, self._bound.device)
            return slots
        return self._eager_slots()

    def _eager_slots(self) -> Tensor:
        if self._slots is None:
            spec = self._layer.spec
            if not spec.paged:
                raise AttentionError(f"slots are places in a cache, and the {spec.form} form has none.")
            if self._bound is None or spec.page_size is None:
                raise AttentionError(
                    "slots depend on the layer's device and page size. Give the layer a device and the spec a "
                    "page_size, such as cache_layout's, before you plan."
                )
            indices = self._step(self._bound, spec.page_size, self._num_pages).batch.device
            # A graph plan writes to them later, perhaps outside inference_mode.
            with torch.inference_mode(False):
                self._slots = new_token_slots(indices, spec.page_size, self._tokens())
        return self._slots

    def _tokens(self) -> int:
        sequences = self._sequences
        if isinstance(sequences, HostSequences):
            return sequences.totals[0]
        offsets = sequences.lengths.get("cu_seqlens_q")
        if offsets is None or self._layer.spec.form == "decode":
            return sequences.size
        if not offsets.is_cpu:
            raise AttentionError(
                "slots has a row for each new token, and a device plan does not read their number back. "
                "Pass cu_seqlens_q as a list or a CPU tensor; the rest may stay on the device."
            )
        return int(offsets[-1])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._sequences.size} sequences for {self._layer.spec}>"

    @classmethod
    def _from_token(cls, layer: SharedLayer, token: Tensor) -> Plan:
        number, incomplete, *step = token.tolist()
        if (plan := cls._live.get(number)) is not None:
            return plan
        if incomplete or layer.spec.paged:
            raise AttentionError("The plan of this compiled call is gone. Keep it until the backward pass has run.")
        return Plan(layer, _unflattened(step))

    def _start(self, bound: BoundLayer | None) -> None:
        """Does now all that is possible. An open device or page size leaves the rest to the first call."""
        spec, self._bound = self._layer.spec, bound
        if bound is not None and spec.form == "dense":
            self._dense_step(bound, bound.chosen)
        elif bound is not None and (spec.page_size or not spec.paged) and not self._waits_for_call(bound):
            self._step(bound, spec.page_size, self._num_pages)
        else:
            self._sequences.check_pages(spec, spec.page_size, self._num_pages)
            if bound is not None:
                checked_metadata(bound.chosen.declaration, self._metadata)

    def _waits_for_call(self, bound: BoundLayer) -> bool:
        """On a CPU, a device plan's values are read by the call, as a kernel on a GPU would read them."""
        in_place = isinstance(self._sequences, DeviceSequences) or isinstance(self._sequences.table, Tensor)
        return in_place and bound.device.type == "cpu" and bound.chosen.assessment.needs_host_lengths

    def _check_owner(self, layer: SharedLayer, bound: BoundLayer, dtype: torch.dtype) -> None:
        if self._layer.spec != layer.spec:
            raise AttentionError(
                f"plan was made for another spec ({self._layer.spec}) than this layer's ({layer.spec}). "
                "Make one plan for each kind of layer."
            )
        theirs, ours = self._layer.bind(bound.device, dtype).chosen, bound.chosen
        if (theirs.name, theirs.assessment.setup.options) != (ours.name, ours.assessment.setup.options):
            raise AttentionError(
                f"plan was made for another backend or other options ({theirs.name}) than this layer's "
                f"({ours.name}). Make it with this layer's plan()."
            )

    def _check_rows(self, sequences: Sequences, q: Tensor, k: Tensor) -> None:
        form = self._layer.spec.form
        if isinstance(sequences, HostSequences):
            queries, keys = sequences.totals
        else:
            queries, keys = len(q) if "cu_seqlens_q" in sequences.lengths else sequences.size, len(k)
        if len(q) != (sequences.size if form == "decode" else queries):
            source = f"kv_lens has {sequences.size}" if form == "decode" else f"cu_seqlens_q ends at {queries}"
            raise AttentionError(
                f"q has {len(q)} rows, but {source}. Without cu_seqlens_q, each request has one query."
            )
        if form == "varlen" and len(k) != keys:
            raise AttentionError(f"k has {len(k)} rows, but cu_seqlens_k ends at {keys}.")

    def _check_capture(self, step: Step | None) -> None:
        raise AttentionError(
            "An ordinary plan cannot be captured in a CUDA graph: every replay would use this step's lengths. "
            "Use attn.graph_plan(...), and update it before each replay."
        )

    def _step(self, bound: BoundLayer, page_size: int | None, num_pages: int | None) -> Step:
        step = self._steps_by_call.get((bound, page_size, num_pages))
        if step is None:
            sequences = as_needed_by([each.assessment for each in bound.backends], self._sequences)
            backend = self._backend(bound, sequences, page_size, num_pages)
            step = self._step_on(bound, backend, sequences, page_size, num_pages)
            if step.pages is not None:
                step.pages.check_ids(num_pages)
            self._steps_by_call[bound, page_size, num_pages] = step
        elif capturing(bound.device):
            self._check_capture(step)
        return step

    def _dense_step(self, bound: BoundLayer, backend: LoadedBackend) -> Step:
        return self._step_on(bound, backend, self._sequences, None, None)

    def _step_on(
        self,
        bound: BoundLayer,
        backend: LoadedBackend,
        sequences: Sequences,
        page_size: int | None,
        num_pages: int | None,
    ) -> Step:
        step = self._steps.get((backend, page_size))
        if capturing(bound.device):
            self._check_capture(step)
        if step is None:
            step = self._steps[backend, page_size] = self._prepare(bound, backend, sequences, page_size, num_pages)
        return step

    def _backend(
        self, bound: BoundLayer, sequences: Sequences, page_size: int | None, num_pages: int | None
    ) -> LoadedBackend:
        return bound.backend_for(sequences.extent(page_size, num_pages))

    def _prepare(
        self,
        bound: BoundLayer,
        backend: LoadedBackend,
        sequences: Sequences,
        page_size: int | None,
        num_pages: int | None,
    ) -> Step:
        step = unplanned_step(bound, backend, sequences, self._metadata, page_size, num_pages)
        step.state = backend.plan(step.batch)
        return step


def _flattened(sequences: HostSequences) -> tuple[int, ...]:
    """The number of sequences, their lengths, and then each request's number of spans and their edges."""
    spans = (each for row in sequences.options.get("spans", ()) for each in (len(row), *chain(*row)))
    return sequences.size, *sequences.q_lens, *sequences.kv_lens, *spans


def _unflattened(step: Iterable[int]) -> HostSequences:
    values = iter(step)
    size = next(values)
    q_lens, kv_lens = tuple(islice(values, size)), tuple(islice(values, size))
    spans = tuple(tuple((next(values), next(values)) for _ in range(count)) for count in values)
    return HostSequences(q_lens, kv_lens, options={"spans": spans} if spans else {})


@torch.library.custom_op("attn_registry::slots", mutates_args=())
def _slots_op(plan: Tensor, device: torch.device) -> Tensor:
    return Plan._live[int(plan[0])]._eager_slots().clone()


@_slots_op.register_fake
def _(plan: Tensor, device: torch.device) -> Tensor:
    return torch.empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64, device=device)


def exportable(kind: type[Plan]) -> None:
    """Lets a plan be an input of torch.export, which sees it as its token."""

    def unflatten(values: Iterable[Any], _: object) -> Plan:
        (token,) = values
        real = not torch.compiler.is_compiling() and type(token) is Tensor
        if real and (plan := Plan._live.get(int(token[0]))) is not None:
            return plan
        traced = object.__new__(kind)
        traced._token = token
        return traced

    pytree.register_pytree_node(
        kind,
        lambda plan: ([plan._token], None),
        unflatten,
        serialized_type_name=f"attn_registry.{kind.__name__}",
        flatten_with_keys_fn=lambda plan: ([(pytree.GetAttrKey("_token"), plan._token)], None),
    )


exportable(Plan)
