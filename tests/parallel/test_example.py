import sys

import pytest

from sandbox import ROOT, run


@pytest.mark.slow
def test_the_torchrun_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    printed = run(*torchrun, "--nproc-per-node", 4, ROOT / "examples/context_parallel.py", timeout=300)
    assert "Ulysses 2 x ring 2, contiguous) ran on torch_sdpa, and equals one device." in printed
