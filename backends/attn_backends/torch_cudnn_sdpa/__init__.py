"""torch_cudnn_sdpa: cuDNN's fused attention, called as torch's op and not through its process-wide switches."""

import sys
from collections.abc import Iterator

from packaging.version import Version

from attn_registry import (
    Backend,
    CallLimit,
    Capability,
    Deny,
    Extent,
    Hardware,
    Package,
    Rank,
    Rejection,
    Setup,
    hookimpl,
)

from .._declining import declined

_NEWEST = "9.99"


def _release(version: str | None) -> tuple[int, ...]:
    """Some builds of torch bundle cuDNN without saying which, and an unknown version is no evidence against it."""
    return (*Version(version or _NEWEST).release, 0, 0)[:3]


def _head_sizes(setup: Setup) -> Iterator[Rejection]:
    spec, platform = setup.spec, setup.platform
    sizes, cudnn = (spec.head_size, spec.head_size_v), _release(platform.cudnn)
    large = platform.cudnn is not None and (platform.sm or 0) // 10 in (9, 10)
    if max(sizes) <= 128 or (large and sizes == (192, 128) and cudnn >= (9, 11)):
        return
    if not (large and cudnn >= (9, 23) and _release(platform.torch) >= (2, 14)):
        yield declined(
            "head_size", f"head sizes {sizes} here: above 128 takes SM90 or SM10x, cuDNN 9.23 and torch 2.14"
        )
    elif "grad" in spec.needs and sizes != (256, 256):
        yield declined("head_size", f"gradients for head sizes {sizes}: above 128, only (192, 128) and (256, 256)")


def _limits(setup: Setup) -> Iterator[Rejection | CallLimit]:
    spec, cudnn = setup.spec, _release(setup.platform.cudnn)
    yield from _head_sizes(setup)
    if spec.dropout * 16 % 1:
        yield declined("dropout", f"dropout {spec.dropout:g}, only multiples of 1/16")
    message = "takes at least 2 queries and 2 keys (one query has given wrong results), in batches up to 65,535"
    yield CallLimit("lengths", f"{message}, outside torch's deterministic mode", _refused)
    if cudnn <= (9, 15, 0) and spec.features & {"grad", "cuda_graph"}:
        message = f"has memory faults in cuDNN {setup.platform.cudnn} unless the queries are a multiple of 128"
        yield CallLimit("known_fault", message, lambda extent: any(length % 128 for length in extent.q_lens[:1]))
    if "grad" in spec.needs and setup.platform.sm == 90 and cudnn <= (9, 25, 1):

        def masked_at_64(extent: Extent) -> bool:
            lengths = (*extent.q_lens[:1], *extent.kv_lens[:1])
            biased = extent.mask_shape is not None or (spec.causal and len(set(lengths)) > 1)
            return biased and any(length % 128 == 64 for length in lengths)

        message = "can give NaN gradients under a mask when a length is 64 past a multiple of 128"
        yield CallLimit("known_fault", message, masked_at_64)


def _refused(extent: Extent) -> bool:
    # Extents come from calls, so torch is loaded by now.
    strict = sys.modules["torch"].are_deterministic_algorithms_enabled()
    return strict or 1 in (*extent.q_lens[:1], *extent.kv_lens[:1]) or len(extent.q_lens) > 65_535


def _rank(setup: Setup) -> Rank:
    spec = setup.spec
    if (setup.platform.sm or 0) // 10 not in (9, 10):
        return Rank(8, "torch itself prefers its flash kernel on this card")
    # It builds a plan for each shape. Text keeps changing its length; images and CUDA graphs do not.
    if (spec.causal or "mask" in spec.needs) and "cuda_graph" not in spec.needs:
        return Rank(8, "it plans anew for each length, and those of causal or padded layers keep changing")
    return Rank(70, "torch's own first choice on this card, at lengths that stay")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="torch_cudnn_sdpa",
        aliases=("cudnn_sdpa", "cudnn"),
        summary="cuDNN through torch; dense, with masks",
        hardware=(Hardware("cuda", sm=(80, 86, 87, 89, 90, 100, 103, 110, 120, 121), cudnn=">=9"),),
        packages=(Package("torch", checked="2.13.0", versions=">=2.10", module="torch"),),
        capabilities=(
            Capability(
                forms="dense",
                dtypes=("float16", "bfloat16"),
                head_sizes=range(8, 257, 8),
                features=("causal", "gqa", "head_size_v", "mask", "lse", "grad", "dropout", "cuda_graph"),
            ),
        ),
        deny=(
            Deny("torch refuses 16-bit attention on it", platform={"cudnn": ">=9.10,<9.10.2"}),
            Deny("its dropout fails", platform={"cudnn": ">=9.11,<9.14"}, spec={"features": "dropout"}),
        ),
        limits=_limits,
        rank=_rank,
        build="attn_backends.torch_cudnn_sdpa.kernel:Cudnn",
    )
