"""Spans and trees as tables on the device."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._data.options import PLAN_OPTIONS
from ._kernel import RequestTable


def request_tables(options: Mapping[str, Any], device: torch.device) -> dict[str, RequestTable]:
    """By the name of their field in `Batch`."""
    tables = {}
    for option in PLAN_OPTIONS:
        if option.table is None or option.name not in options:
            continue
        requests = [option.table.rows(entry) for entry in options[option.name]]
        offsets = [0, *itertools.accumulate(map(len, requests))]
        # One copy takes both to the device. The rows start on a 16-byte boundary.
        start = -(-len(offsets) // 4) * 4
        values = np.zeros(start + offsets[-1] * option.table.columns, np.int32)
        values[: len(offsets)], values[start:] = offsets, [each for rows in requests for row in rows for each in row]
        both = torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")
        tables[option.table.field] = RequestTable(both[: len(offsets)], both[start:].view(-1, option.table.columns))
    return tables
