"""torch's own thread pool, which the kernels borrow."""

import ctypes
import os

import torch

# A library's handle also finds the symbols of the libraries that it depends on.
_torch = ctypes.CDLL(torch._C.__file__)

#: The address of a function in torch's stable C interface.
PARALLEL_FOR = ctypes.cast(_torch.torch_parallel_for, ctypes.c_void_p)

_OMP_PAUSE_SOFT = 1

# A forked child inherits GNU OpenMP's record of its threads but not the threads, and waits for them for ever.
if hasattr(_torch, "omp_pause_resource_all"):
    # With the pool dismissed, parent and child each start a new one when they next need it.
    os.register_at_fork(before=lambda: _torch.omp_pause_resource_all(_OMP_PAUSE_SOFT))
else:
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
