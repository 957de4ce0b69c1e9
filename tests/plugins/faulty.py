"""torch_sdpa's kernels, each with one planted fault, and declarations just wide enough to show it."""

import dataclasses
import math
import os
import time

import torch

import attn_registry as ar
from attn_backends.torch_sdpa.kernels import build as honest
from attn_registry.toolkit import Kernel


class Tampered(Kernel):
    """`respec` changes what the honest kernel is built for, and `around` stands between it and the host."""

    def __init__(self, setup, respec, around):
        super().__init__(setup)
        self.inner = honest(dataclasses.replace(setup, spec=setup.spec.replace(**respec(setup.spec))))
        self.around = around

    def plan(self, batch):
        self.latest = self.inner.plan(batch)
        return self.latest

    def update(self, state, batch):
        self.inner.update(state, batch)

    def run(self, call):
        return self.around(self, call)


def plainly(kernel, call):
    return kernel.inner.run(call)


def planted(features=(), respec=lambda spec: {}, around=plainly, kind=Tampered, form="dense", can=None, **fields):
    capability = ar.Capability(
        **{"forms": form, "dtypes": "bfloat16", "features": features, "head_sizes": [16]} | (can or {})
    )
    return ar.Backend(
        name="planted",
        hardware="cpu",
        capabilities=[capability],
        build=lambda setup: kind(setup, respec, around),
        **{"rank": 50} | fields,
    )


def changed(**changes):
    """Runs with some of the call's fields replaced by functions of the call."""
    return lambda kernel, call: kernel.inner.run(dataclasses.replace(call, **{k: f(call) for k, f in changes.items()}))


def after(function):
    return lambda kernel, call: function(call, *kernel.inner.run(call))


def top_left(kernel, call):
    keys = slice(call.q.shape[1] if kernel.spec.causal else None)
    return changed(k=lambda call: call.k[:, keys], v=lambda call: call.v[:, keys])(kernel, call)


def scales_q_in_place(kernel, call):
    result = kernel.inner.run(call)
    call.q.mul_(0.5)
    return result


def cannot_launch(kernel, call):
    raise RuntimeError("no kernel image is available")


def crashes_on_one_query(kernel, call):
    return os.abort() if call.q.shape[1] == 1 else kernel.inner.run(call)


def hangs_with_the_causal_rule(kernel, call):
    if kernel.spec.causal and call.q.shape[1] == 33:
        time.sleep(600)
    return kernel.inner.run(call)


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride(), 0)


class NeverUpdates(Tampered):
    def update(self, state, batch):
        pass


WINDOWS = ("causal", "window")

#: Name: the backend, a part of the message, and a part of the smallest call.
FAULTS = {
    "ignored window": (planted(WINDOWS, lambda spec: {"window": None}), "the output is wrong", "window=(3, 0)"),
    "window off by one": (
        planted(WINDOWS, lambda spec: {"window": spec.window and (spec.window[0] + 1, 0)}),
        "the output is wrong",
        "kv_lens=[5]",
    ),
    "top-left causal": (planted(["causal"], around=top_left), "the output is wrong", "q_lens=[1], kv_lens=[2]"),
    "base-2 LSE": (
        planted(["lse"], around=after(lambda call, out, lse: (out, lse if lse is None else lse / math.log(2)))),
        "the LSE is wrong",
        "needs=('lse',)",
    ),
    "LSE of 0 without keys": (
        planted(
            ["lse", "causal"], around=after(lambda c, out, lse: (out, lse if lse is None else lse.nan_to_num(neginf=0)))
        ),
        "should be -inf",
        "causal=True",
    ),
    "wrong head grouping": (
        planted(
            ["gqa"],
            around=changed(
                **{n: lambda c, n=n: getattr(c, n).repeat(1, 1, c.q.shape[2] // c.k.shape[2], 1) for n in "kv"}
            ),
        ),
        "the output is wrong",
        "num_kv_heads=2",
    ),
    "ignored scale": (planted(respec=lambda spec: {"scale": None}), "the output is wrong", "scale=0.5"),
    "ignored sinks": (planted(["sinks"], around=changed(sinks=lambda call: None)), "is wrong", "needs=('sinks',)"),
    "cap dropped beside a window": (
        planted([*WINDOWS, "softcap"], lambda spec: {"softcap": None} if spec.window else {}),
        "the output is wrong",
        "window=(3, 0), softcap=1.0",
    ),
    "ignored fp8 scale": (
        planted(form="decode", can={"kv_dtypes": ["fp8_e4m3"]}, around=changed(k_scale=lambda call: 1.0)),
        "the output is wrong",
        "kv_dtype='fp8_e4m3'",
    ),
    "leak from unused slots": (
        planted(form="decode", around=after(lambda call, out, lse: (out + 0 * call.v[1:].sum(), lse))),
        "it is nan",
        "form='decode'",
    ),
    "changed input": (planted(around=scales_q_in_place), "changed its input q", "q_lens=[1], kv_lens=[1]"),
    "misread strides": (planted(around=changed(k=lambda call: as_if_contiguous(call.k))), "is wrong", "strided=True"),
    "wrong gradient": (
        planted(["grad"], around=changed(k=lambda call: 0.5 * call.k + 0.5 * call.k.detach())),
        "the gradient of k is wrong",
        "needs=('grad',)",
    ),
    "no gradient through the LSE": (
        planted(
            ["grad", "lse", "lse_grad"], around=after(lambda c, out, lse: (out, lse if lse is None else lse.detach()))
        ),
        "the gradient of q is wrong",
        "needs=('grad', 'lse')",
    ),
    "not deterministic": (
        planted(
            ["deterministic"],
            can={"dtypes": "float32"},
            around=after(lambda call, out, lse: (out + 1e-6 * torch.rand_like(out), lse)),
        ),
        "different bits",
        "needs=('deterministic',)",
    ),
    "ignored dropout": (planted(["dropout"], around=changed(dropout=lambda call: 0.0)), "changed nothing", "dropout="),
    "unscaled dropout": (
        planted(["dropout"], around=after(lambda call, out, lse: (out * (1 - call.dropout), lse))),
        "the weights add up to",
        "dropout=",
    ),
    "keeps only its latest plan": (
        planted(form="decode", around=lambda kernel, call: changed(state=lambda _: kernel.latest)(kernel, call)),
        "the output is wrong",
        "form='decode'",
    ),
    "stale graph plan": (planted(["cuda_graph"], form="decode", kind=NeverUpdates), "after update()", "'cuda_graph'"),
    "wrong dtype": (
        planted(around=after(lambda call, out, lse: (out.float(), lse))),
        "should be (1, 1, 1, 16)",
        "q_lens",
    ),
    "exception": (
        planted(around=cannot_launch),
        "RuntimeError: no kernel image is available (faulty.py",
        "q_lens",
    ),
    "crash": (planted(around=crashes_on_one_query), "killed by signal 6", "q_lens=[1]"),
}
