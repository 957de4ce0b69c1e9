"""The limits, and their wording, that the built-in backends share."""

from collections.abc import Iterator

from attn_registry import CallLimit, Extent, Rejection, Spec

#: K and V in the latent cache of DeepSeek, Kimi and GLM-5.
LATENT_SIZES = (576, 512)


def declined(code: str, what: str, hint: str = "Choose another backend.") -> Rejection:
    return Rejection(code, f"does not implement {what}", hint)


def too_many_elements(spec: Spec, most: int) -> CallLimit:
    """For q, k and v behind 32-bit offsets. The adapter compacts a view that passes them by its strides alone."""
    size = max(spec.head_size, spec.head_size_v)

    def exceeded(extent: Extent) -> bool:
        rows = max(sum(extent.q_lens) * spec.num_heads, sum(extent.kv_lens) * spec.num_kv_heads)
        # A device plan's bounds say little about the sum, so there the adapter checks the tensors.
        return rows * size > most and not extent.bounds_only

    return CallLimit("offsets", f"addresses at most {most:,} elements in q, k or v", exceeded)


def other_than_deepseek(spec: Spec) -> Iterator[Rejection]:
    """For a kernel whose only large heads are those of DeepSeek's latent cache."""
    sizes = (spec.head_size, spec.head_size_v)
    if spec.latent and (*sizes, spec.num_kv_heads) != (*LATENT_SIZES, 1):
        yield declined(
            "latent", f"a latent cache of {spec.num_kv_heads} x {sizes}, only of one KV head of {LATENT_SIZES}"
        )
    elif not spec.latent and LATENT_SIZES[0] in sizes:
        yield declined("head_size", f"head size {LATENT_SIZES[0]} without a latent cache", "Pass latent=True.")
