"""Stands in for the compiled operators of vLLM's CPU build. None of them is attention."""

import torch

LIBRARY = torch.library.Library("_C", "FRAGMENT")


def experts(out, x, w13, w2, bias13, bias2, weights, chosen, weighted_already, activation, isa):
    """GPT-OSS's experts, whose gate and up columns alternate."""
    assert (activation, weighted_already) == ("swigluoai", False)
    both = torch.einsum("td,tkfd->tkf", x, w13[chosen]) + bias13[chosen]
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    each = torch.einsum("tkf,tkdf->tkd", (up + 1) * gate * torch.sigmoid(1.702 * gate), w2[chosen]) + bias2[chosen]
    out.copy_((each * weights[..., None]).sum(1))


def keep_weights(weights, packed, isa):
    packed.copy_(weights)


OPERATORS = {
    "init_cpu_memory_env(int[] nodes)": lambda nodes: None,
    "prepack_moe_weight(Tensor weights, Tensor(a!) packed, str isa)": keep_weights,
    "cpu_fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor? bias13, Tensor? bias2, Tensor weights,"
    " Tensor chosen, bool weighted_already, str activation, str isa)": experts,
}


def register():
    for schema, function in OPERATORS.items():
        LIBRARY.impl(LIBRARY.define(f"{schema} -> ()"), function, "CompositeExplicitAutograd")
