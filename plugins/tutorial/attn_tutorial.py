"""A whole backend: attention by its formula, a few queries at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attn_registry as ar

if TYPE_CHECKING:
    from attn_registry.toolkit import Call, Kernel, Result


def build(setup: ar.Setup) -> Kernel:
    # Imported here, so that listing and selecting stay free of torch.
    import torch

    from attn_registry.toolkit import Kernel, visible_keys

    class Formula(Kernel):
        def run(self, call: Call) -> Result:
            k, v = (each.repeat_interleave(self.spec.group_size, dim=2) for each in (call.k, call.v))
            visible = visible_keys(self.spec.reach, call.q.shape[1], k.shape[1], self.device)
            rows, outs = setup.options["rows"], []
            for q, seen in zip(call.q.split(rows, dim=1), visible.split(rows), strict=True):
                scores = torch.einsum("bihd,bjhd->bhij", q, k) * self.spec.softmax_scale
                weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
                # A query that sees no key must give 0, not NaN.
                outs.append(torch.einsum("bhij,bjhd->bihd", weights.masked_fill(~seen, 0), v))
            return torch.cat(outs, dim=1), None

    return Formula(setup)


@ar.hookimpl
def attention_backends() -> Iterator[ar.Backend]:
    yield ar.Backend(
        name="tutorial",
        summary="attention by its formula",
        contract=1,
        hardware=["cpu", "cuda"],
        capabilities=[
            ar.Capability(forms=["dense"], dtypes=["float32"], features=["causal", "gqa", "window", "grad"]),
        ],
        options=[ar.Option("rows", int, default=128)],
        rank=ar.Rank(1, "written to be read, not to be fast"),
        build=build,
    )
