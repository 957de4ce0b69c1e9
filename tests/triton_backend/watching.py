"""Sees every address that a kernel touches in the interpreter."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from attn_backends.triton.launch import Launch


def extent(tensor):
    """From its first byte to past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


class Watch:
    """Fails a load or a store outside the launch's tensors, before it happens."""

    def __init__(self, monkeypatch):
        self.launches, self._extents, self._loads = [], [], []
        real, through_triton = interpreter._interpreter, Launch.through_triton

        def launch(own, arguments, only_compile):
            tensors = [getattr(each, "base", each) for each in tree_leaves(arguments)]
            self._extents = [extent(each) for each in tensors if torch.is_tensor(each)]
            self.launches.append((own._kernel.__name__, arguments))
            return through_triton(own, arguments, only_compile)

        def load(addresses, mask, *rest):
            self._loads.append(self._checked(addresses, mask))
            return real.load(addresses, mask, *rest)

        def store(addresses, values, mask):
            self._checked(addresses, mask)
            return real.store(addresses, values, mask)

        monkeypatch.setattr(Launch, "through_triton", launch)
        monkeypatch.setattr(interpreter, "_interpreter", SimpleNamespace(load=load, store=store))

    def _checked(self, addresses, mask):
        used = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)]
        inside = np.zeros(used.shape, bool)
        for start, end in self._extents:
            inside |= (used >= start) & (used < end)
        assert inside.all(), "a stray access"
        return used

    def reads_of(self, tensor):
        """How often each element of a contiguous tensor was loaded."""
        (start, end), used = extent(tensor), np.concatenate(self._loads)
        places = ((used[(used >= start) & (used < end)] - start) // tensor.element_size()).astype(np.int64)
        return torch.from_numpy(np.bincount(places, minlength=tensor.numel())).view(tensor.shape)
