"""One call that the kit makes, as plain data: it can be sent to a worker, printed as code, and made smaller."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._data.spec import Spec
from ._ignored import without_each_option

_SWITCHES = {"strided": False, "additive_mask": False, "cache_order": None, "out": False, "device_plan": False}


@dataclass(frozen=True)
class Case:
    spec: Spec
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    strided: bool = False
    additive_mask: bool = False
    cache_order: str | None = None
    out: bool = False
    device_plan: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """For `check_call`."""
        switched = {name: getattr(self, name) for name, off in _SWITCHES.items() if getattr(self, name) != off}
        return {"q_lens": list(self.q_lens), "kv_lens": list(self.kv_lens), **switched}

    @property
    def traits(self) -> frozenset[str]:
        """What could be to blame if it fails, other than its sizes."""
        fields = [name for name in ("scale", "kv_dtype") if getattr(self.spec, name) is not None]
        return self.spec.features | {self.spec.form, *fields, *(self.arguments.keys() & _SWITCHES)}

    def code(self, backend: str, device: str, options: Mapping[str, Any]) -> str:
        given = f", backend_options={ {backend: dict(options)}!r}" if options else ""
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return (
            "import attn_registry as ar\n"
            "from attn_registry.testing import check_call\n\n"
            f"spec = ar.{self.spec!r}\n"
            f"attn = ar.Attention(spec, {backend!r}, {device!r}{given})\n"
            f"check_call(attn, {arguments})\n"
        )

    def simpler(self) -> Iterator[Case]:
        """Its neighbours with one thing less, the largest steps first."""
        spec, replace = self.spec, dataclasses.replace
        yield from (replace(self, **{name: off}) for name, off in _SWITCHES.items() if getattr(self, name) != off)
        yield from (replace(self, spec=plainer) for _, plainer in without_each_option(spec))
        shapes: list[dict[str, Any]] = [{"kv_dtype": None, "needs": {*spec.needs} - {"tensor_scales"}}]
        shapes += [{"head_size_v": None}, {"num_kv_heads": None}]
        shapes += [{"num_heads": spec.group_size, "num_kv_heads": 1}]
        yield from (replace(self, spec=new) for changes in shapes if (new := spec.replace(**changes)) != spec)

        count = len(self.q_lens)
        if count > 1:
            parts = [slice(at, at + 1) for at in range(count)] + [slice(1, None), slice(-1)]
            yield from (replace(self, q_lens=self.q_lens[part], kv_lens=self.kv_lens[part]) for part in parts)
        for name in ("kv_lens",) if spec.form == "decode" else ("q_lens", "kv_lens"):
            lengths = getattr(self, name)
            for most in sorted({1, 2, *(max(lengths) - max(1, max(lengths) >> bits) for bits in range(1, 10))}):
                if 0 < most < max(lengths):
                    shorter: dict[str, Any] = {name: tuple(min(length, most) for length in lengths)}
                    yield replace(self, **shorter)
