"""What the benchmarks measure."""

from typing import NamedTuple

from .._data.platform import Platform
from .._data.spec import Spec
from .._data.values import DTYPE_BYTES


class Problem(NamedTuple):
    """Dense attention with a query for each key, or decode."""

    spec: Spec
    batch: int
    length: int

    @property
    def work(self) -> tuple[float, str]:
        """For one call, and the unit that a second of it has."""
        spec, tokens = self.spec, self.batch * self.length
        if spec.paged:
            return 2 * tokens * spec.num_kv_heads * spec.head_size * DTYPE_BYTES[spec.dtype] / 1e9, "GB/s"
        return 4 * tokens * self.length * spec.num_heads * spec.head_size / (1 + spec.causal) / 1e12, "TFLOP/s"

    def __str__(self) -> str:
        return f"{self.batch} x {self.length:,}, {self.spec}"


def prefill(batch: int, length: int, dtype: str, causal: bool = True, heads: int = 16) -> Problem:
    return Problem(Spec(num_heads=heads, head_size=128, dtype=dtype, causal=causal), batch, length)


def decode(batch: int, length: int, dtype: str) -> Problem:
    return Problem(Spec(form="decode", num_heads=32, num_kv_heads=8, head_size=128, dtype=dtype), batch, length)


def problems_for(platform: Platform) -> list[Problem]:
    """The most telling first."""
    if platform.kind in ("cpu", "mps"):
        dtype = "float32" if platform.kind == "cpu" else "float16"
        return [prefill(1, 1024, dtype), decode(4, 2048, dtype)]
    dtype = "bfloat16" if (platform.sm or 80) >= 80 else "float16"
    sizes = [(4, 4096), (16, 1024), (1, 16384)]
    decodes = [decode(batch, length, dtype) for batch, length in ((16, 16384), (1, 131072), (128, 2048))]
    causal = [each for size, other in zip(sizes, decodes, strict=True) for each in (prefill(*size, dtype), other)]
    return [*causal, *(prefill(*size, dtype, causal=False) for size in sizes)]
