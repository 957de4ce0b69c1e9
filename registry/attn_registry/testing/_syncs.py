"""Finds a call that makes the host wait for the GPU."""

import os
import traceback
from collections.abc import Callable

import torch

from .._checking.compare import MismatchError


class HostSyncError(MismatchError):
    """The host waited for the device, though the backend declares 'cuda_graph'."""


def check_no_host_sync(what: str, call: Callable[[], object], device: torch.device) -> None:
    """It sees the syncs that go through torch. A kernel package's own show when the call is captured."""
    if device.type != "cuda":
        return
    with torch.no_grad():
        # A first call may compile and allocate.
        call()
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            raise HostSyncError(f"{what} makes a host sync ({where}), though 'cuda_graph' is declared") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)
