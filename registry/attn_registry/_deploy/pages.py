"""The page size that both phases' backends take, and the chunk size that it must divide."""

from collections.abc import Mapping, Sequence

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.rules import Pages
from .._data.text import listed, sizes_text
from .._select.assess import Assessment, reassess
from .._select.cache_layout import agree_on_cache
from .candidates import PhaseCandidate
from .state import State


def default_chunk(platform: Platform) -> int | None:
    """The server's, by the card's memory. None where it goes by the host's."""
    if platform.memory_bytes is None or platform.kind not in ("cuda", "rocm"):
        return None
    return next(
        (size for gib, size in ((20, 2048), (60, 4096), (160, 8192)) if platform.memory_bytes < gib << 30), 16384
    )


def resolve_pages(state: State, chosen: Mapping[str, PhaseCandidate]) -> None:
    settings, winners = state.settings, list(chosen.values())
    rules = {each.candidate.name: rule for each in winners for rule in each.says(Pages)}
    all_rules = [rule for each in winners for rule in each.says(Pages)]

    def kept(size: int) -> bool:
        return all(size in rule.sizes for rule in all_rules)

    # The server's default, its rules' defaults, and whatever else the backends name.
    named = {size for rule in all_rules for size in rule.sizes} | {1 << power for power in range(11)}
    named |= {
        min(one.capability.page_sizes)
        for each in winners
        for one in each.assessments
        if one.capability and one.capability.page_sizes
    }
    options = [
        size for size in dict.fromkeys([1, *sorted(rule.default for rule in all_rules), *sorted(named)]) if kept(size)
    ]
    working = [size for size in options if not _objections(winners, size)]
    size = settings["page_size"]
    if size is None or not kept(size):
        if not options:
            wants = "; ".join(f"{name} takes {sizes_text(rule.sizes)}" for name, rule in rules.items())
            state.findings.error(
                "page_size", "--page-size", f"No page size suits both phases: {wants}", "Use one backend for both"
            )
            return
        new = (working or options)[0]
        settings["page_size"] = size or 1
        wants = listed((f"{name} takes pages of {sizes_text(rule.sizes)}" for name, rule in rules.items()), "and")
        state.change("page_size", new, wants if rules else "the backends take no smaller page")
    if objections := _objections(winners, settings["page_size"]):
        hint = f"Use --page-size {working[0]}" if working else "Use one backend for both phases"
        state.findings.error("page_size", "--page-size", "; ".join(objections), hint)


def _objections(winners: Sequence[PhaseCandidate], size: int) -> list[str]:
    found: list[str] = []
    # Each kind of layer has a cache of its own, which both phases read.
    for readers in zip(*(each.assessments for each in winners), strict=True):
        sized: list[Assessment] = [reassess(each, each.setup.spec.replace(page_size=size)) for each in readers]
        refusals = [f"{each.candidate.name} {one.message}" for each in sized for one in each.rejections]
        found += refusals
        try:
            if not refusals:
                agree_on_cache([[each] for each in sized])
        except AttentionError as error:
            found.append(str(error).partition(". Request")[0])
    return list(dict.fromkeys(found))


def check_chunks(state: State) -> None:
    settings = state.settings
    page, chunk = settings["page_size"], settings["chunked_prefill_size"]
    if not state.known("page_size", "chunked_prefill_size") or not page or settings["disaggregation_mode"] == "decode":
        return
    if chunk is None and page > 1:
        state.findings.assumed.append(
            "the server's own chunked prefill size, which it takes from the host's memory, fits the page"
        )
    elif chunk is not None and chunk > 0 and chunk % page:
        message = f"chunked_prefill_size {chunk} must be divisible by page_size {page}"
        hint = f"Use --chunked-prefill-size {max(1, chunk // page) * page}"
        state.findings.error("divisible", "--chunked-prefill-size", message, hint)
