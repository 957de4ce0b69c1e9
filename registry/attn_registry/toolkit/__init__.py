"""The half of the backend contract that needs torch. Import it from kernel code, not from a declaration."""

from ._empty_rows import EmptyRowFilter, Sighted, dense_batch
from ._first_order import first_order_only
from ._kernel import Batch, Call, Indices, Kernel, RequestTable, Result, Shortcut
from ._slices import run_in_slices
from ._tensors import aligned, merge_stacked, visible_keys, with_sinks, without_keys
from ._trees import tree_visibility
from ._vendor import Workspace, addressable, check_cache_strides, rounded_query, workspace

__all__ = [
    "Batch",
    "Call",
    "EmptyRowFilter",
    "Indices",
    "Kernel",
    "RequestTable",
    "Result",
    "Shortcut",
    "Sighted",
    "Workspace",
    "addressable",
    "aligned",
    "check_cache_strides",
    "dense_batch",
    "first_order_only",
    "merge_stacked",
    "rounded_query",
    "run_in_slices",
    "tree_visibility",
    "visible_keys",
    "with_sinks",
    "without_keys",
    "workspace",
]
