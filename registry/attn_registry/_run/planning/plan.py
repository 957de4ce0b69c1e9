"""The plan for one step: made on the host, or a device plan."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._batch.build import as_needed_by
from ..._batch.metadata import checked_metadata
from ..._batch.sequences import DeviceSequences, HostSequences, Sequences
from ..._data.errors import AttentionError
from ..binding.backends import BoundLayer, LoadedBackend
from ..binding.layer import SharedLayer
from .step import Step, unplanned_step


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Plan:
    """One step's lengths and pages, prepared for a kernel.

    `Attention.plan` makes it, and every layer of that spec and backend can be called with it. It has no public
    attributes.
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

        # Lengths travel with the number, because a backward pass may outlive the plan. The flag says that they
        # are not enough to make it again.
        number, on_host = int.from_bytes(os.urandom(7)), isinstance(sequences, HostSequences)
        unpaged = not layer.spec.paged
        lengths = sequences.q_lens + sequences.kv_lens if isinstance(sequences, HostSequences) and unpaged else ()
        self._token = torch.from_numpy(np.array((number, bool(metadata) or not on_host, *lengths), np.int64))
        self._live[number] = self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._sequences.size} sequences for {self._layer.spec}>"

    @classmethod
    def _from_token(cls, layer: SharedLayer, token: Tensor) -> Plan:
        number, incomplete, *lengths = token.tolist()
        if (plan := cls._live.get(number)) is not None:
            return plan
        if incomplete or layer.spec.paged:
            raise AttentionError("The plan of this compiled call is gone. Keep it until the backward pass has run.")
        half = len(lengths) // 2
        return Plan(layer, HostSequences(tuple(lengths[:half]), tuple(lengths[half:])))

    def _start(self, bound: BoundLayer | None) -> None:
        """Does now all that is possible. An open device or page size leaves the rest to the first call."""
        spec = self._layer.spec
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
