"""Whether a declared capability covers a spec, and with which caveats."""

from collections.abc import Collection, Iterator

from .._data.contract import Capability
from .._data.findings import CallLimit, Extent, Note, Rejection
from .._data.options import FEATURES, NEEDS
from .._data.platform import Platform
from .._data.spec import Spec
from .._data.text import listed, sizes_text
from .._data.values import FORMS
from .requirements import unfit_hardware

_ANOTHER = "Choose another backend."


def best_capability(
    capabilities: Collection[Capability], spec: Spec, platform: Platform
) -> tuple[Capability | None, list[Rejection]]:
    """The first capability that covers the spec; or else the nearest, and what it lacks."""
    for_form = [each for each in capabilities if spec.form in each.forms]
    if not for_form:
        forms = listed((form for form in FORMS if any(form in each.forms for each in capabilities)), "and")
        return None, [Rejection("form", f"does not implement the {spec.form} form, only {forms}", _ANOTHER)]

    here = [each for each in for_form if not unfit_hardware(each.hardware, platform)]
    if not here:
        unfit = unfit_hardware([option for each in for_form for option in each.hardware], platform)
        prefix = f"does not implement the {spec.form} form here: it "
        return None, [Rejection(each.code, prefix + each.message, each.hint) for each in unfit]
    # One for another cache type is further off than one for this type that lacks something.
    return min(
        ((each, list(_gaps(each, spec, here))) for each in here),
        key=lambda pair: (any(gap.code == "kv_dtype" for gap in pair[1]), len(pair[1])),
    )


def _gaps(capability: Capability, spec: Spec, siblings: Collection[Capability]) -> Iterator[Rejection]:
    if spec.dtype not in capability.dtypes:
        dtypes = listed(capability.dtypes)
        yield Rejection("dtype", f"does not implement {spec.dtype}, only {dtypes}", f"Use {dtypes}.")
    for size in dict.fromkeys((spec.head_size, spec.head_size_v)):
        if capability.head_sizes is not None and size not in capability.head_sizes:
            message = f"does not implement head size {size}, only {sizes_text(capability.head_sizes)}"
            yield Rejection("head_size", message, _ANOTHER)
    if spec.page_size and capability.page_sizes is not None and spec.page_size not in capability.page_sizes:
        message = f"does not implement page size {spec.page_size}, only {sizes_text(capability.page_sizes)}"
        yield Rejection("page_size", message, "Use one of those, or leave page_size open.")
    if spec.kv_dtype and spec.kv_dtype not in capability.kv_dtypes:
        others = dict.fromkeys(dtype for each in siblings for dtype in each.kv_dtypes if dtype != spec.kv_dtype)
        caches = listed([*others, spec.dtype])
        yield Rejection(
            "kv_dtype",
            f"does not implement an {spec.kv_dtype} cache, only {caches}",
            f"Store the cache as {caches}.",
        )
    if spec.kv_dtype and capability.rounds_query and "exact_query" in spec.needs:
        message = f"does not implement exact_query: it rounds the query to {spec.kv_dtype}"
        yield Rejection("exact_query", message, f"Store the cache as {spec.dtype}, or choose another backend.")
    if spec.paged and capability.cache_orders and "any_cache_order" in spec.needs:
        message = f"does not implement any_cache_order: it reads caches in the order {listed(capability.cache_orders)}"
        yield Rejection("any_cache_order", message, _ANOTHER)
    for feature, description in FEATURES.items():
        if feature in spec.features and feature not in capability.features:
            message = f"does not implement {description.words} ('{feature}') for the {spec.form} form"
            unwanted = " If none are wanted, call it under torch.no_grad()." if feature == "grad" else ""
            yield Rejection(feature, message, _ANOTHER + unwanted)


def newer_than_contract(contract: int, spec: Spec) -> Iterator[Rejection]:
    """A plugin cannot have meant a feature that came after it, even if its list includes the name."""
    for feature in sorted(spec.features):
        if (since := FEATURES[feature].since) > contract:
            message = f"does not implement '{feature}', which takes contract {since}: it is written for {contract}"
            yield Rejection("contract", message, "Upgrade its plugin, or choose another backend.")


def takes_device_plans(contract: int) -> bool:
    return contract >= NEEDS["device_plan"].since


def needs_host_lengths(contract: int, capability: Capability | None) -> bool:
    return not takes_device_plans(contract) or bool(capability and capability.needs_host_lengths)


def host_lengths(contract: int, capability: Capability, spec: Spec, platform: Platform) -> Iterator[Rejection | Note]:
    """On a CPU the lengths are on the host in any case."""
    if spec.form == "dense" or platform.kind == "cpu" or not needs_host_lengths(contract, capability):
        return
    if "device_plan" in spec.needs:
        message = f"does not implement {NEEDS['device_plan'].words} ('device_plan') for the {spec.form} form"
        yield Rejection(
            "device_plan", message, "Drop that need and pass plans their lengths as lists, or choose another."
        )
    elif capability.needs_host_lengths:
        yield Note("host_lengths", "needs the lengths on the host, also in a device plan; 'device_plan' rules that out")


def caveats(capability: Capability, spec: Spec) -> Iterator[Note | CallLimit]:
    if not spec.paged:
        return
    if spec.kv_dtype and capability.rounds_query:
        yield Note("rounds_query", f"rounds the query to {spec.kv_dtype}; the need 'exact_query' rules that out")
    if capability.needs_zeroed:
        yield Note("needs_zeroed", "needs a cache without NaN in unused slots; cache_layout allocates zeros")

    sizes, most = capability.page_sizes, capability.max_cache_elements
    if sizes is not None and spec.page_size is None:
        yield CallLimit(
            "page_size",
            f"takes only pages of {sizes_text(sizes)}",
            lambda extent: extent.page_size is not None and extent.page_size not in sizes,
        )
    if most is not None:

        def too_large(extent: Extent) -> bool:
            return bool(extent.page_size) and (extent.num_pages or 0) > max_pages(most, spec, extent.page_size or 1)

        pages = f" ({max_pages(most, spec, spec.page_size):,} pages)" if spec.page_size else ""
        yield CallLimit("cache_size", f"addresses at most {most:,} cache elements{pages}", too_large)


def max_pages(max_elements: int, spec: Spec, page_size: int) -> int:
    return max_elements // (page_size * spec.num_kv_heads * max(spec.head_size, spec.head_size_v))
