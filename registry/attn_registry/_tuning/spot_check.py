"""Checks a call at full size, where the whole float64 reference would not fit in memory."""

import torch

from .._checking.compare import MismatchError, compare, expected_result, tolerance_of
from .._checking.samples import Sample
from .._select.assess import Assessment

_ROWS = 8


def spot_check(assessment: Assessment, sample: Sample, out: object, q_len: int, kv_len: int) -> None:
    """Under bottom-right alignment, the last queries of the last sequence are a whole problem of their own."""
    spec, rows = assessment.setup.spec, min(_ROWS, q_len)
    shape = (*sample.q.shape[:-1], spec.head_size_v)
    if not isinstance(out, torch.Tensor) or out.shape != shape:
        raise MismatchError(f"the output is no tensor of shape {shape}")
    if not out.isfinite().all():
        raise MismatchError("the output is not finite everywhere")

    q, k, v, step, options = sample.q, sample.k, sample.v, dict(sample.step), dict(sample.options)
    if spec.form == "dense":
        q, k, v, out = q[-1:, -rows:], k[-1:], v[-1:], out[-1:, -rows:]
        options |= {"mask": options["mask"][-1:, :, -rows:]} if "mask" in options else {}
    elif spec.form == "varlen":
        q, k, v, out = q[-rows:], k[-kv_len:], v[-kv_len:], out[-rows:]
        step = {"cu_seqlens_q": [0, rows], "cu_seqlens_k": [0, kv_len]}
    else:
        pages = [page for page in step["page_table"][-1] if page >= 0]
        # Through bytes, because fp8 tensors cannot be indexed on every device.
        k, v = (cache.view(torch.uint8)[pages].view(cache.dtype) for cache in (k, v))
        q, out = q[-rows:], out[-rows:]
        step = {name: values[-1:] for name, values in step.items()}
        step |= {"page_table": [list(range(len(pages)))], "cu_seqlens_q": [0, rows]}
    with torch.no_grad():
        expected, _ = expected_result(spec, Sample(q, k, v, step, options))
    compare("the end of the output", out, expected, q, q.dtype, tolerance_of(assessment))
