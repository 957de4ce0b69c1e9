"""A step's sequences as `plan` is given them: read and checked on the host, or left on the device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from .._data.errors import AttentionError
from .._data.findings import Extent
from .._data.locks import cached_property
from .._data.option_kinds import Lengths
from .._data.options import PLAN_OPTIONS
from .._data.plan_options import check_together
from .._data.spec import Spec, require_need
from .._data.text import listed
from .._data.values import INT32_MAX, whole
from .integers import integers
from .pages import ReachedPages, Row, check_row_count, read_rows

_REQUIRED = {
    "dense": (),
    "varlen": ("cu_seqlens_q", "cu_seqlens_k"),
    "prefill": ("page_table", "kv_lens"),
    "decode": ("page_table", "kv_lens"),
}


@dataclass(frozen=True)
class HostSequences:
    """Lengths that the host knows, and has checked."""

    q_lens: tuple[int, ...] = ()
    kv_lens: tuple[int, ...] = ()
    #: Our own copy of the rows; or, in a device plan, the caller's tensor.
    table: tuple[Row, ...] | Tensor | None = None
    #: The plan options that are on, by name.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.kv_lens)

    @cached_property
    def max_q_len(self) -> int:
        return max(self.q_lens, default=0)

    @cached_property
    def max_kv_len(self) -> int:
        return max(self.kv_lens, default=0)

    @cached_property
    def totals(self) -> tuple[int, int]:
        """Of the queries, and of the keys."""
        return sum(self.q_lens), sum(self.kv_lens)

    def extent(self, page_size: int | None, num_pages: int | None) -> Extent:
        return Extent(
            q_lens=self.q_lens, kv_lens=self.kv_lens, page_size=page_size, num_pages=num_pages, **self.options
        )

    def reached_pages(self, spec: Spec, page_size: int | None) -> ReachedPages | None:
        """None without a table on the host. While the page size is open, only what is reached whatever the size."""
        if not isinstance(self.table, tuple):
            return None
        if page_size is None and spec.pattern.most_keys(self.max_kv_len) < self.max_kv_len:
            return None
        spans, size = self.options.get("spans"), page_size or self.max_kv_len or 1
        return ReachedPages.of(self.table, self.q_lens, self.kv_lens, spec.pattern, spans, size)

    def check_pages(self, spec: Spec, page_size: int | None, num_pages: int | None) -> None:
        if pages := self.reached_pages(spec, page_size):
            pages.check_ids(num_pages)

    def padded(self, size: int, q_len: int) -> HostSequences:
        """With requests that have no keys added, up to `size`. A caller's table keeps its rows."""
        extra, table = size - self.size, self.table
        if isinstance(table, tuple):
            table += read_rows([[]], [0], None) * extra
        options = _padded(self.options, extra)
        return HostSequences(self.q_lens + (q_len,) * extra, self.kv_lens + (0,) * extra, table, options)


@dataclass(frozen=True)
class DeviceSequences:
    """The caller's own tensors. Nothing is known of their values but the two bounds."""

    #: Those of cu_seqlens_q, cu_seqlens_k and kv_lens that were given.
    lengths: Mapping[str, Tensor]
    table: Tensor | None
    size: int
    max_q_len: int
    max_kv_len: int
    #: The plan options that are on, checked as far as is possible without lengths.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def on_cpu(self) -> bool:
        return all(each.is_cpu for each in self.lengths.values())

    def extent(self, page_size: int | None, num_pages: int | None) -> Extent:
        extent = bounded_extent(self.size, self.max_q_len, self.max_kv_len, page_size, num_pages)
        return dataclasses.replace(extent, **self.options) if self.options else extent

    def check_pages(self, spec: Spec, page_size: int | None, num_pages: int | None) -> None:
        """The page ids of a device plan are not checked."""

    def read(self, spec: Spec, options: Mapping[str, Any] | None = None) -> HostSequences:
        """With the lengths on the host, and the table still where it lies."""
        sequences = _read_lengths(spec, self.lengths, options or self.options, self.table)
        return _within_bounds(sequences, self.max_q_len, self.max_kv_len)

    def padded(self, size: int, q_len: int) -> DeviceSequences:
        extra = size - self.size
        if not extra:
            return self
        lengths = {
            name: pad(values, (0, extra)) if name == "kv_lens" else torch.cat([values, values[-1:].expand(extra)])
            for name, values in self.lengths.items()
        }
        if not q_len and "cu_seqlens_q" not in lengths:
            lengths["cu_seqlens_q"] = torch.arange(size + 1, device=lengths["kv_lens"].device).clamp_(max=self.size)
        elif q_len:
            lengths.pop("cu_seqlens_q", None)
        return dataclasses.replace(self, lengths=lengths, size=size, options=_padded(self.options, extra))


Sequences: TypeAlias = HostSequences | DeviceSequences


def _padded(options: Mapping[str, Any], extra: int) -> dict[str, Any]:
    return {name: entries + ((),) * extra for name, entries in options.items()}


def bounded_extent(size: int, max_q_len: int, max_kv_len: int, page_size: int | None, num_pages: int | None) -> Extent:
    q_lens, kv_lens = (max_q_len,) * size, (max_kv_len,) * size
    return Extent(q_lens=q_lens, kv_lens=kv_lens, page_size=page_size, num_pages=num_pages, bounds_only=True)


def read_on_host(spec: Spec, **arguments: Any) -> HostSequences:
    """Takes cu_seqlens_q, cu_seqlens_k, page_table, kv_lens and the plan options. Each may be None."""
    indices, options = _sorted_arguments(spec, arguments)
    if spec.form == "dense":
        return HostSequences(options=_checked_options(options, Lengths()))
    table = indices.pop("page_table", None)
    sequences = _read_lengths(spec, _length_tensors(indices), options)
    if table is None:
        return sequences
    return dataclasses.replace(sequences, table=read_rows(table, sequences.kv_lens, spec.page_size))


def read_sequences(
    spec: Spec, max_q_len: int | None = None, max_kv_len: int | None = None, **arguments: Any
) -> Sequences:
    """As `read_on_host`. With the bounds, tensors are left unread, and only lists are checked."""
    if max_q_len is None and max_kv_len is None:
        return read_on_host(spec, **arguments)
    indices, options = _sorted_arguments(spec, arguments)
    bounds = _bounds(spec, 1 if max_q_len is None and "cu_seqlens_q" not in indices else max_q_len, max_kv_len)
    table = indices.pop("page_table", None)
    lengths = _length_tensors(indices)
    size = _sequence_count(lengths)
    sequences = DeviceSequences(lengths, table if isinstance(table, Tensor) else None, size, *bounds)

    ragged = table is not None and not isinstance(table, Tensor)
    host_only = [each.name for each in PLAN_OPTIONS if each.name in options and each.table is None]
    if (ragged or host_only) and not sequences.on_cpu:
        what = "a page_table of lists" if ragged else listed(host_only, "and")
        raise AttentionError(f"With {what}, a plan needs the lengths on the host. Pass them as lists or CPU tensors.")
    if ragged:
        return _within_bounds(read_on_host(spec, **arguments), *bounds)
    if table is not None:
        check_row_count(len(integers("page_table", table, 2)), size)
    for name in (name for name, value in options.items() if _on_a_device(value)):
        raise AttentionError(f"{name} is on a device, and a device plan reads nothing back. Pass lists.")
    in_lists = not any(isinstance(each, Tensor) for each in indices.values())
    if in_lists or (options and sequences.on_cpu):
        return sequences.read(spec, options)
    return dataclasses.replace(sequences, options=_checked_options(options, Lengths(size))) if options else sequences


def _on_a_device(entries: object) -> bool:
    return any(isinstance(each, Tensor) and not each.is_cpu for each in tree_leaves(entries))


def _checked_options(options: Mapping[str, Any], lengths: Lengths) -> dict[str, Any]:
    """Without those that no request uses."""
    checked = {each.name: each.check(options[each.name], lengths) for each in PLAN_OPTIONS if each.name in options}
    check_together(checked, lengths)
    return {name: entries for name, entries in checked.items() if any(entries)}


def _sorted_arguments(spec: Spec, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The index arguments and the plan options that were passed."""
    indices = {name: value for name, value in arguments.items() if value is not None}
    options = {}
    for option in PLAN_OPTIONS:
        if option.name in indices:
            require_need(spec, option.name, option.feature)
            options[option.name] = indices.pop(option.name)
    required = _REQUIRED[spec.form]
    takes = (*required, "cu_seqlens_q") if spec.paged else required
    for name in sorted(indices.keys() - takes):
        raise AttentionError(f"{name} has no meaning in the {spec.form} form, which takes {listed(takes, 'and')}.")
    if missing := [name for name in required if name not in indices]:
        raise AttentionError(f"The {spec.form} form needs {listed(missing, 'and')}.")
    return indices, options


def _bounds(spec: Spec, max_q_len: int | None, max_kv_len: int | None) -> tuple[int, int]:
    if spec.form == "dense":
        raise AttentionError("max_q_len and max_kv_len have no meaning in the dense form, whose shapes say both.")
    if max_q_len is None or max_kv_len is None:
        raise AttentionError("A device plan needs both max_q_len and max_kv_len. For an ordinary plan, pass neither.")
    queries, keys = (
        min(whole(name, value, least=0), INT32_MAX)
        for name, value in (("max_q_len", max_q_len), ("max_kv_len", max_kv_len))
    )
    return 1 if spec.form == "decode" else queries, keys


def _within_bounds(sequences: HostSequences, max_q_len: int, max_kv_len: int) -> HostSequences:
    for name, bound in (("max_q_len", max_q_len), ("max_kv_len", max_kv_len)):
        if (found := getattr(sequences, name)) > bound:
            raise AttentionError(f"{name} is {bound}, but a sequence has {found}. Pass a bound of at least that.")
    return sequences


def _length_tensors(indices: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: integers(name, values, 1) for name, values in indices.items()}


def _sequence_count(lengths: Mapping[str, Tensor]) -> int:
    counts = {name: values.shape[0] - (name != "kv_lens") for name, values in lengths.items()}
    for name in (name for name, count in counts.items() if count < 0):
        raise AttentionError(f"{name} must start with 0, but is empty. For no sequences, pass [0].")
    keys = "kv_lens" if "kv_lens" in counts else "cu_seqlens_k"
    if counts.get("cu_seqlens_q", counts[keys]) != counts[keys]:
        raise AttentionError(
            f"cu_seqlens_q describes {counts['cu_seqlens_q']} sequences, but {keys} describes {counts[keys]}. "
            "Offsets have one entry more than there are sequences."
        )
    return counts[keys]


def _read_lengths(
    spec: Spec, lengths: Mapping[str, Tensor], options: Mapping[str, Any], table: Tensor | None = None
) -> HostSequences:
    found = {
        name: _key_lengths(values) if name == "kv_lens" else _differences(name, values)
        for name, values in lengths.items()
    }
    size = _sequence_count(lengths)
    for name, values in found.items():
        if sum(values) > INT32_MAX:
            raise AttentionError(f"{name} covers {sum(values):,} tokens; the limit is {INT32_MAX:,}. Split the batch.")
    q_lens, kv_lens = found.get("cu_seqlens_q", (1,) * size), found["kv_lens" if spec.paged else "cu_seqlens_k"]
    if spec.form == "decode" and q_lens != (1,) * size:
        raise AttentionError("cu_seqlens_q must give each request one query in the decode form. Use 'prefill'.")
    checked = _checked_options(options, Lengths(size, q_lens, kv_lens)) if options else {}
    return HostSequences(q_lens, kv_lens, table, checked)


def _key_lengths(values: Tensor) -> tuple[int, ...]:
    lengths = tuple(values.tolist())
    if min(lengths, default=0) < 0:
        raise AttentionError(f"kv_lens[{lengths.index(min(lengths))}] is {min(lengths)}. An empty request has 0.")
    return lengths


def _differences(name: str, values: Tensor) -> tuple[int, ...]:
    offsets = values.tolist()
    example = "For lengths 3 and 2, pass [0, 3, 5]."
    if offsets[:1] != [0]:
        raise AttentionError(f"{name} must start with 0, but starts with {offsets[:1]}. {example}")
    lengths = tuple(map(operator.sub, offsets[1:], offsets))
    if min(lengths, default=0) < 0:
        at = lengths.index(min(lengths))
        raise AttentionError(f"{name} must never fall, but goes from {offsets[at]} to {offsets[at + 1]}. {example}")
    return lengths
