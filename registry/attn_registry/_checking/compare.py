"""Compares one call's result with the float64 reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import reference
from .._data.errors import PluginError
from .._data.options import SPEC_OPTIONS
from .._data.spec import Spec
from .._select.assess import Assessment
from ..toolkit import Result
from .samples import Sample

#: The largest error allowed, as a share of 1 plus the reference's magnitude.
TOLERANCES = {"float64": 1e-9, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}
# A kernel that takes its query in fp8 multiplies the weights in fp8 too.
_FP8_TOLERANCE = 0.1
# Over n keys an output shrinks as 1 / sqrt(n), soon to below the tolerance. So each row is also held to its own length,
# within this many tolerances. Short rows are left out, because they can vanish by chance.
_ROW_TOLERANCES, _SHORTEST_ROW = 4, 8


class MismatchError(AssertionError):
    """A backend's result is wrong."""


def check_against_reference(assessment: Assessment, sample: Sample, run: Callable[[], Result]) -> None:
    """Checks the output, the LSE and gradients where the spec needs them, and that no input changed."""
    spec, tolerance = assessment.setup.spec, tolerance_of(assessment)
    before = {name: _bits(tensor) for name, tensor in sample.tensors.items()}
    expected = expected_result(spec, sample)
    try:
        result = run()
    except PluginError as error:
        raise MismatchError(str(error)) from error
    for name, tensor in sample.tensors.items():
        if not torch.equal(_bits(tensor), before[name]):
            raise MismatchError(f"the call changed its input {name}")

    compare_output("the output", result[0], expected[0], sample.q, assessment)
    count = 2 if "lse" in spec.needs else 1
    if count == 2:
        coarser = tolerance and max(tolerance, TOLERANCES["float32"])
        compare("the LSE", result[1], expected[1], sample.q, torch.float32, coarser)
    if "grad" in spec.needs:
        _check_gradients(sample, [each for each in result[:count] if each is not None], expected[:count], tolerance)


def tolerance_of(assessment: Assessment) -> float | None:
    """None for an approximate backend that states none: its numbers need only be finite."""
    spec, backend = assessment.setup.spec, assessment.candidate.backend
    if backend.approximate:
        return backend.tolerance
    return (
        _FP8_TOLERANCE
        if spec.kv_dtype and assessment.capability and assessment.capability.rounds_query
        else TOLERANCES[spec.dtype]
    )


def expected_result(spec: Spec, sample: Sample) -> tuple[Tensor, Tensor]:
    function: Callable[..., tuple[Tensor, Tensor]] = reference.paged_attention
    if not spec.paged:
        function = reference.attention if spec.form == "dense" else reference.varlen_attention
    options = {name: value for name, value in sample.options.items() if name != "return_lse"}
    options |= {
        each.name: getattr(spec, each.name)
        for each in SPEC_OPTIONS
        if not each.training_only and spec.form in each.forms
    }
    with torch.device("cpu"):
        return function(sample.q, sample.k, sample.v, **sample.step, **options)


def compare(
    what: str, found: object, expected: Tensor, q: Tensor, dtype: torch.dtype, tolerance: float | None, floor: float = 1
) -> None:
    if not isinstance(found, Tensor):
        raise MismatchError(f"{what} is {type(found).__name__}, not a tensor")
    if (found.shape, found.dtype, found.device) != (expected.shape, dtype, q.device):
        raise MismatchError(
            f"{what} is {tuple(found.shape)} {found.dtype} on {found.device}, "
            f"and should be {tuple(expected.shape)} {dtype} on {q.device}"
        )
    values, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    near = values.isfinite() if tolerance is None else (values - expected).abs() <= tolerance * (floor + expected.abs())
    wrong = ~torch.where(expected.isfinite(), near, values == expected)
    if wrong.any():
        errors = (values - expected).abs().nan_to_num(nan=torch.inf).masked_fill(~wrong, 0)
        at = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
        raise MismatchError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} places. At {list(at)} it is "
            f"{values[at]:.5g}, and should be {expected[at]:.5g} (tolerance {tolerance})"
        )
    size, wanted = (each[expected.isfinite()].square().mean().sqrt() for each in (values, expected))
    # Below this, the right value may be all cancellation.
    if wanted > 1e-6 and size < wanted / 10:
        raise MismatchError(f"{what} is all but zero: its root mean square is {size:.3g}, and should be {wanted:.3g}")


def compare_output(what: str, found: object, expected: Tensor, q: Tensor, assessment: Assessment) -> None:
    tolerance = tolerance_of(assessment)
    compare(what, found, expected, q, q.dtype, tolerance)
    if isinstance(found, Tensor) and tolerance and not assessment.candidate.backend.approximate:
        compare_rows(what, found.detach().cpu().double(), expected.detach().cpu().double(), tolerance)


def compare_rows(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Both are finite, and on one device."""
    if expected.shape[-1] < _SHORTEST_ROW:
        return
    # The floor is for rows that a sink leaves almost nothing of.
    lengths = expected.norm(dim=-1).clamp(min=1e-3 * expected.shape[-1] ** 0.5)
    errors, limit = (found - expected).norm(dim=-1) / lengths, _ROW_TOLERANCES * tolerance
    if (wrong := ~(errors <= limit)).any():
        at = [int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]
        raise MismatchError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} rows. "
            f"Row {at} is off by {errors.max():.3g} of its length (limit {limit:.3g})"
        )


def gradients(sample: Sample, results: Sequence[Tensor]) -> dict[str, Tensor]:
    """Of one fixed weighting of the results, for every input that requires one."""
    leaves = {name: tensor for name, tensor in sample.tensors.items() if tensor.requires_grad}
    generator = torch.Generator().manual_seed(1)
    # Weights that are exact in every dtype, so that the backend and the reference get the same.
    weights = [torch.randint(-4, 5, each.shape, generator=generator, device="cpu") / 4 for each in results]
    pairs = [(each, weight.to(each)) for each, weight in zip(results, weights, strict=True) if each.requires_grad]
    if not pairs:
        raise MismatchError("the output does not require gradients, though the inputs do")
    outputs, upstream = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _check_gradients(
    sample: Sample, results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float | None
) -> None:
    found, wanted = gradients(sample, results), gradients(sample, expected)
    for name, gradient in wanted.items():
        # A gradient sums over whole rows, so its error follows the largest entry. Some are float32 in any case.
        floor = max(1.0, float(gradient.abs().max())) if gradient.numel() else 1.0
        coarser = tolerance and max(tolerance, TOLERANCES["float32"] / 10)
        compare(f"the gradient of {name}", found[name], gradient, sample.q, gradient.dtype, coarser, floor)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
