"""A kernel's result of the wrong structure is our error, and names the backend."""

import pytest
import torch

import attn_registry as ar
from attn_registry.toolkit import Kernel

FAULTS = {
    "not Tensor": lambda q: q,
    "not NoneType": lambda q: None,
    "not tuple": lambda q: (q, None, None),
    "the output is ndarray": lambda q: (q.numpy(), None),
    r"should be \(2, 3, 4, 8\)": lambda q: (q.transpose(1, 2), None),
    "torch.float64, and should be": lambda q: (q.double(), None),
    "returned no LSE": lambda q: (q, None),
    r"the LSE is \(2, 4, 3\)": lambda q: (q, q[..., 0].transpose(1, 2)),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_wrong_structure_is_named(words):
    class Faulty(Kernel):
        def run(self, call):
            return FAULTS[words](call.q)

    registry, claims = ar.Registry(), ar.Capability(forms="dense", dtypes="float32", features=["lse"])
    registry.register(ar.Backend(name="faulty", hardware="cpu", capabilities=[claims], build=Faulty))
    # A batch of two, so that a bare tensor would unpack as a pair.
    q = torch.randn(2, 3, 4, 8)
    for _ in range(2):
        with ar.use("faulty", registry=registry), pytest.raises(ar.PluginError, match=f"kernel of faulty.*{words}"):
            ar.attention(q, q, q, return_lse="LSE" in words)
