"""The half of the backend contract that needs torch. Import it from kernel code, not from a declaration."""

from ._kernel import Batch, Call, Indices, Kernel, Result
from ._tensors import aligned, is_aligned, merge_stacked, visible_keys, with_sinks, without_keys

__all__ = [
    "Batch",
    "Call",
    "Indices",
    "Kernel",
    "Result",
    "aligned",
    "is_aligned",
    "merge_stacked",
    "visible_keys",
    "with_sinks",
    "without_keys",
]
