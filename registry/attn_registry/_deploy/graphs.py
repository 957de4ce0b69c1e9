"""The kinds of CUDA graph that a phase can have."""

from types import MappingProxyType

from .engine import PHASES

#: "tc_piecewise" is SGLang 0.5.19's, and gone in 1.0.
ALLOWED_BACKENDS_PER_PHASE = MappingProxyType(dict.fromkeys(PHASES, ("full", "breakable", "tc_piecewise", "disabled")))
