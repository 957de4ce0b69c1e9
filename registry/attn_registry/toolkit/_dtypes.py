"""torch's dtypes, by the names that a spec uses."""

import torch

from .._data.values import DTYPES, TORCH_DTYPE_NAMES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, own) for name, own in TORCH_DTYPE_NAMES.items()}
QUERY_DTYPES = {TORCH_DTYPES[name] for name in DTYPES}
