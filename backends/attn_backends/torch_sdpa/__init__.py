"""torch_sdpa: the fallback that serves every form and option on every device, with torch alone."""

from collections.abc import Iterator

from attn_registry import Backend, Capability, Package, Rank, Rejection, Setup, hookimpl

from .._declining import declined

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_FP8 = ("fp8_e4m3", "fp8_e5m2")
_SCORING = (
    *("causal", "gqa", "head_size_v", "window", "noncausal_window", "chunk", "nonpositive_scale"),
    *("softcap", "alibi", "sinks", "lse", "deterministic"),
)
_UNPAGED = (*_SCORING, "spans", "grad", "lse_grad", "bias_grad", "dropout")


def _paged(
    form: str, features: tuple[str, ...], hardware: tuple[str, ...] = (), *, needs_host_lengths: bool
) -> Capability:
    return Capability(
        forms=form,
        dtypes=_DTYPES,
        features=(*_SCORING, "latent", "selected_keys", "tensor_scales", *features),
        kv_dtypes=_FP8,
        hardware=hardware,
        needs_host_lengths=needs_host_lengths,
    )


def _limits(setup: Setup) -> Iterator[Rejection]:
    spec = setup.spec
    if setup.platform.kind == "mps" and spec.dtype == "float64":
        yield declined("dtype", "float64 on mps, which has no such type", "Use float32.")
    if setup.platform.kind == "mps" and spec.kv_dtype:
        what = f"an {spec.kv_dtype} cache on mps, which has no such type"
        yield declined("kv_dtype", what, f"Store the cache as {spec.dtype}.")
    if spec.dropout and "cuda_graph" in spec.needs:
        what = "dropout in a CUDA graph: every replay would drop the same weights"
        yield declined("cuda_graph", what, "Set dropout to 0, or do not capture this layer.")


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="torch_sdpa",
        aliases=("sdpa", "torch_native"),
        contract=3,
        summary="torch's own kernels, in tiles; every form and option",
        hardware=("cpu", "cuda", "rocm", "mps"),
        packages=(Package("torch", checked="2.13.0", versions=">=2.10", module="torch"),),
        capabilities=(
            Capability(forms="dense", dtypes=_DTYPES, features=(*_UNPAGED, "mask", "selected_keys", "cuda_graph")),
            # Varlen and prefill loop over the host's lengths, so they cannot be captured.
            Capability(forms="varlen", dtypes=_DTYPES, features=_UNPAGED, needs_host_lengths=True),
            _paged("prefill", ("multi_item", "spans", "tree"), needs_host_lengths=True),
            # Without lengths, decode reads as many keys as the bound says, which only a GPU can afford.
            _paged("decode", ("cuda_graph",), ("cpu",), needs_host_lengths=True),
            _paged("decode", ("cuda_graph",), ("cuda", "rocm", "mps"), needs_host_lengths=False),
        ),
        limits=_limits,
        rank=Rank(10, "the portable fallback"),
        build="attn_backends.torch_sdpa.kernels:build",
    )
