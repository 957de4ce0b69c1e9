"""The compiled library, and the structs of its C interface in csrc/problem.h. It does not import torch."""

import ctypes
from functools import cache
from importlib.util import find_spec
from struct import Struct

#: Each of these is in the order of its enum.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
FORMS = ("dense", "varlen", "paged")
DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float64", "bool", "int32", "int64")

#: A Problem is a layer, six layouts, the numbers and the addresses, end to end.
LAYER = Struct("11q2d")
LAYOUT = Struct("9q")
NUMBERS = Struct("3q2d")
ADDRESSES = Struct("19Q")


@cache
def load() -> ctypes.CDLL:
    """The library. A call through ctypes releases the GIL."""
    found = find_spec(f"{__package__}._kernels")
    if found is None:
        raise OSError(f"{__package__} was installed without its compiled library")
    library = ctypes.CDLL(found.origin)
    library.attn_attend.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)
    library.attn_attend.restype = ctypes.c_char_p
    return library


def cpu_features() -> list[str]:
    """The instruction sets that this CPU runs, and the 16-bit dtypes that it multiplies natively."""
    bits = load().attn_cpu_features()
    return [name for bit, name in enumerate((*INSTRUCTION_SETS, "bfloat16", "float16")) if bits >> bit & 1]
