"""Honest kernels that spend imaginary time, and a clock that only they move."""

import os
import signal
import threading

import attn_registry as ar
from attn_backends.torch_sdpa import attention_backends
from attn_backends.torch_sdpa.kernels import build
from attn_registry.toolkit import Kernel

now = 0.0
FIRST_CALL = 30.0


def clock():
    return now


class Clocked(Kernel):
    """`cost` gives a call's seconds from its number of query rows. `spoil` may change its result, or worse."""

    def __init__(self, setup, cost, spoil):
        super().__init__(setup)
        self.inner, self.cost, self.spoil, self.calls = build(setup), cost, spoil, 0
        self.plan, self.update = self.inner.plan, self.inner.update

    def run(self, call):
        global now
        rows = call.q.shape[:-2].numel()
        now += self.cost(rows) + FIRST_CALL * (self.calls == 0)
        self.calls += 1
        out, lse = self.inner.run(call)
        return self.spoil(self, out, rows), lse


def backend(name, rank, cost=lambda rows: 0.01, spoil=lambda kernel, out, rows: out, **fields):
    (honest,) = attention_backends()
    fields = {"hardware": "cpu", "capabilities": honest.capabilities, "contract": 2} | fields
    return ar.Backend(name=name, rank=rank, build=lambda setup: Clocked(setup, cost, spoil), **fields)


def registry(*backends):
    made = ar.Registry(installed=False)
    for each in backends:
        made.register(each)
    return made


def wrong_when_long(kernel, out, rows):
    return out * 1.01 if rows > 100 else out


def crash_in_a_round(kernel, out, rows):
    if kernel.calls > 6:
        os.kill(os.getpid(), signal.SIGSEGV)
    return out


def hang(kernel, out, rows):
    threading.Event().wait()


def exhaust_memory(kernel, out, rows):
    return out.new_empty(1 << 55)


def fail(kernel, out, rows):
    raise RuntimeError("no kernel image")
