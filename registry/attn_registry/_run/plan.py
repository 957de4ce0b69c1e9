"""Plans: a step's host work, done once and shared by the layers of one spec."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._data.errors import AttentionError
from .binder import Binder
from .binding import Binding, Route
from .sequences import Sequences, check_page_ids, reached_pages
from .step import Step, checked_metadata, extent_of, lay_out


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Plan:
    """One step's lengths and pages, checked and prepared. `Attention.plan` makes it."""

    #: By the number that starts their token, which is how a compiled graph names its plan.
    _live: ClassVar[weakref.WeakValueDictionary[int, Plan]] = weakref.WeakValueDictionary()

    def __init__(
        self, binder: Binder, sequences: Sequences, metadata: Mapping[str, Any] | None, num_pages: int | None
    ) -> None:
        self._binder = binder
        self._sequences = sequences
        self._metadata: object = (
            {} if metadata is None else dict(metadata) if isinstance(metadata, Mapping) else metadata
        )
        self._num_pages = num_pages
        self._steps: dict[tuple[Route, int | None], Step] = {}
        self._routes: dict[tuple[Binding, int | None, int | None], Route] = {}

        # The lengths travel with the number, because a backward pass may outlive the plan.
        number = int.from_bytes(os.urandom(7))
        self._token = torch.tensor([number, bool(metadata), *sequences.q_lens, *sequences.kv_lens], device="cpu")
        self._live[number] = self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._sequences.kv_lens)} sequences for {self._binder.spec}>"

    @classmethod
    def _from_token(cls, binder: Binder, token: Tensor) -> Plan:
        number, had_metadata, *lengths = token.tolist()
        if (plan := cls._live.get(number)) is not None:
            return plan
        if had_metadata or binder.spec.paged:
            raise AttentionError("The plan of this compiled call is gone. Keep it until the backward pass has run.")
        half = len(lengths) // 2
        return Plan(binder, Sequences(tuple(lengths[:half]), tuple(lengths[half:])), None, None)

    def _start(self, binding: Binding | None) -> None:
        """Do now all that is possible. An open device or page size leaves the rest to the first call."""
        spec = self._binder.spec
        if binding is not None and spec.form == "dense":
            self._step_on(binding, binding.routes[0], None, None)
        elif binding is not None and (spec.page_size or not spec.paged):
            self._step(binding, spec.page_size, self._num_pages)
        else:
            check_page_ids(reached_pages(spec, self._sequences, spec.page_size), self._num_pages)
            if binding is not None:
                checked_metadata(binding.routes[0], self._metadata)

    def _check_owner(self, binder: Binder, binding: Binding, dtype: torch.dtype) -> None:
        if self._binder.spec != binder.spec:
            raise AttentionError(
                f"plan was made for another spec ({self._binder.spec}) than this layer's ({binder.spec}). "
                "Make one plan for each kind of layer."
            )
        theirs, ours = self._binder.bind(binding.device, dtype).routes[0], binding.routes[0]
        if (theirs.name, theirs.pick.setup.options) != (ours.name, ours.pick.setup.options):
            raise AttentionError(
                f"plan was made for another backend or other options ({theirs.name}) than this layer's "
                f"({ours.name}). Make it with this layer's plan()."
            )

    def _check_rows(self, q: Tensor, k: Tensor) -> None:
        spec, sequences = self._binder.spec, self._sequences
        if spec.form != "dense" and len(q) != sum(sequences.q_lens):
            source = "kv_lens has" if spec.form == "decode" else "cu_seqlens_q ends at"
            raise AttentionError(
                f"q has {len(q)} rows, but {source} {sum(sequences.q_lens)}. "
                "Without cu_seqlens_q, each request has one query."
            )
        if spec.form == "varlen" and len(k) != sum(sequences.kv_lens):
            raise AttentionError(f"k has {len(k)} rows, but cu_seqlens_k ends at {sum(sequences.kv_lens)}.")

    def _check_capture(self, step: Step | None) -> None:
        raise AttentionError(
            "An ordinary plan cannot be captured in a CUDA graph: every replay would use this step's lengths. "
            "Use attn.graph_plan(...), and update it before each replay."
        )

    def _step(self, binding: Binding, page_size: int | None, num_pages: int | None) -> Step:
        key = (binding, page_size, num_pages)
        route = self._routes.get(key) or self._route(*key)
        step = self._step_on(binding, route, page_size, num_pages)
        self._routes[key] = route
        return step

    def _step_on(self, binding: Binding, route: Route, page_size: int | None, num_pages: int | None) -> Step:
        step = self._steps.get((route, page_size))
        if capturing(binding.device):
            self._check_capture(step)
        if step is None:
            step = self._steps[route, page_size] = self._prepare(binding, route, page_size, num_pages)
        if num_pages is not None and step.highest_page >= num_pages:
            check_page_ids(step.pages, num_pages)
        return step

    def _route(self, binding: Binding, page_size: int | None, num_pages: int | None) -> Route:
        return binding.route(extent_of(self._sequences, page_size, num_pages))

    def _prepare(self, binding: Binding, route: Route, page_size: int | None, num_pages: int | None) -> Step:
        step = lay_out(binding.routes[0], route, self._sequences, self._metadata, page_size, num_pages)
        step.state = route.plan(step.batch)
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
