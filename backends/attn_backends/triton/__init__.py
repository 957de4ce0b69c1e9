"""triton: our own kernels, for the options that vendor kernels refuse, on NVIDIA and AMD cards."""

import os
import shutil
from collections.abc import Iterator

from attn_registry import Backend, Capability, Fact, Hardware, Package, Platform, Rank, Rejection, Setup, hookimpl

from .._declining import declined
from .options import OPTIONS

_AMD = Hardware("rocm", archs=("gfx90a", "gfx942", "gfx950"))
_DTYPES = ("float16", "bfloat16", "float32")
_HEAD_SIZES = range(1, 257)
# A latent row may be wider: a V of up to 512, and up to 64 columns more.
_LATENT_V, _LATENT_REST = 512, 64
_SCORING = (
    *("causal", "gqa", "head_size_v", "window", "noncausal_window", "chunk", "nonpositive_scale"),
    *("softcap", "alibi", "sinks", "lse", "deterministic", "cuda_graph"),
)
_PAGED = ("latent", "spans", "tree", "selected_keys", "tensor_scales")
_TRAINING = ("grad", "lse_grad", "dropout")
_UNFUSED_IN_TORCH = ("window", "softcap", "alibi", "sinks", "lse_grad", "spans", "selected_keys")
# What the smallest tile of the kernel for dK and dV takes, at head size 256 in float32.
_WIDEST_BACKWARD_BYTES = 66_560


def _interpreter_switch() -> str | None:
    # The spellings that Triton itself takes for true.
    return "on" if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y") else None


def _c_compiler() -> str | None:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"]
    return next((os.path.basename(name) for name in names if shutil.which(name)), None)


def _requires(platform: Platform) -> Iterator[Rejection]:
    if platform.facts["triton_interpreter"]:
        return
    if platform.kind == "cpu":
        hint = "To try its kernels there, slowly, set TRITON_INTERPRET=1 and request it by name."
        yield Rejection("hardware", "runs on a CPU only in Triton's interpreter, which is off", hint)
    elif not platform.facts["triton_c_compiler"]:
        message = "needs a C compiler for Triton's launcher, and found none"
        yield Rejection("missing_compiler", message, "Install gcc or clang, or name one in CC.")


def _limits(setup: Setup) -> Iterator[Rejection]:
    spec, platform = setup.spec, setup.platform
    fits_latent = spec.latent and spec.head_size_v <= _LATENT_V and spec.head_size - spec.head_size_v <= _LATENT_REST
    if (size := max(spec.head_size, spec.head_size_v)) not in _HEAD_SIZES and not fits_latent:
        yield declined(
            "head_size",
            f"head size {size}: it takes up to {_HEAD_SIZES[-1]}, or a latent cache with a V of up to {_LATENT_V} "
            f"and up to {_LATENT_REST} columns more",
        )
    if "selected_keys" in spec.needs and "grad" in spec.needs:
        yield declined("grad", "gradients with selected keys")
    room = platform.shared_memory_bytes or _WIDEST_BACKWARD_BYTES
    widest = spec.dtype == "float32" and max(spec.head_size, spec.head_size_v) > 128
    if widest and "grad" in spec.needs and room < _WIDEST_BACKWARD_BYTES:
        message = (
            f"needs {_WIDEST_BACKWARD_BYTES:,} B of shared memory for float32 gradients above head size 128, "
            f"found {room:,}"
        )
        yield Rejection("shared_memory", message, "Use float16, or another backend.")
    if spec.dtype == "bfloat16" and platform.facts["triton_interpreter"]:
        yield declined(
            "dtype", "bfloat16 in Triton's interpreter, which multiplies it wrongly", "Use float16 or float32."
        )
    elif spec.dtype == "bfloat16" and platform.sm == 75:
        yield declined("dtype", "bfloat16 on SM75, which has no such type", "Use float16.")


def _rank(setup: Setup) -> Rank | None:
    spec, platform = setup.spec, setup.platform
    if platform.facts["triton_interpreter"]:
        return None
    tensor_cores = spec.dtype != "float32" and platform.sm != 75
    if spec.form == "dense" and spec.features.isdisjoint(_UNFUSED_IN_TORCH):
        return Rank(9, "torch has a fused kernel for this, with nothing to compile")
    if not tensor_cores:
        return Rank(20, "one fused kernel, though without tensor cores")
    return Rank(50, "one fused kernel, with no vendor package")


def _install(platform: Platform) -> str:
    # torch pins its Triton, and brings the right one along.
    if platform.kind == "rocm" and platform.rocm:
        return f"pip install torch --index-url https://download.pytorch.org/whl/rocm{platform.rocm}"
    return "pip install 'triton>=3.6'"


@hookimpl
def attention_backends() -> Iterator[Backend]:
    yield Backend(
        name="triton",
        aliases="triton_attn",
        contract=3,
        summary="our own Triton kernels; every form and every option",
        hardware=(Hardware("cuda", sm=(75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)), _AMD, "cpu"),
        packages=(
            Package(
                "triton",
                checked="3.9.0",
                versions=">=3.6",
                module="triton",
                install=_install,
                also_named=("triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-windows"),
            ),
        ),
        facts=(Fact("triton_interpreter", _interpreter_switch), Fact("triton_c_compiler", _c_compiler, "gcc")),
        requires=_requires,
        capabilities=(
            Capability(
                forms="dense",
                dtypes=_DTYPES,
                head_sizes=_HEAD_SIZES,
                features=(*_SCORING, *_TRAINING, "mask", "spans", "selected_keys"),
            ),
            Capability(
                forms="varlen", dtypes=_DTYPES, head_sizes=_HEAD_SIZES, features=(*_SCORING, *_TRAINING, "spans")
            ),
            Capability(
                forms=("prefill", "decode"),
                dtypes=_DTYPES,
                head_sizes=range(1, _LATENT_V + _LATENT_REST + 1),
                features=(*_SCORING, *_PAGED),
                kv_dtypes=("fp8_e4m3", "fp8_e5m2"),
            ),
        ),
        options=OPTIONS,
        limits=_limits,
        rank=_rank,
        build="attn_backends.triton.adapter:TritonKernel",
    )
