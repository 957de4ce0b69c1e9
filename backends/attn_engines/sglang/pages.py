"""The page size that the backends take, and the chunk size that it must divide."""

from collections.abc import Collection, Iterator

from attn_registry._data.text import listed, sizes_text
from attn_registry._deploy.registered import Served, page_objections
from attn_registry._deploy.state import Launch
from attn_registry.rules import Pages

_PAGES = {
    "flashmla": Pages((64,), 64),
    "trtllm_mla": Pages((32, 64), 64),
    "cutedsl_mla": Pages((32, 64), 64),
    "trtllm_mha": Pages((16, 32, 64, 128), 64),
}


def _rules_for(launch: Launch, names: Collection[str | None]) -> Iterator[tuple[str, Pages]]:
    """In the server's order: a later one overrides an earlier one."""
    yield from ((name, rule) for name, rule in _PAGES.items() if name in names)
    chain = (launch.settings.get("speculative_eagle_topk") or 1) == 1
    if "fa4" in names and launch.family == 10 and chain and not launch.model.layers[0].latent:
        yield "fa4", Pages((128,), 128)


def server_pages(launch: Launch) -> None:
    """The server goes by --attention-backend even where both phases have another."""
    settings = launch.settings
    names = {settings["attention_backend"], settings["decode_attention_backend"]}
    names |= {settings["prefill_attention_backend"]} - {"flashmla", "trtllm_mla"}
    names |= {settings["speculative_draft_attention_backend"]} & {"trtllm_mha"}
    size, reason = settings["page_size"], ""
    for name, rule in _rules_for(launch, names):
        if size not in rule.sizes:
            size, reason = rule.default, f"{name} takes pages of {sizes_text(rule.sizes)}"
    layout = launch.variable("SGLANG_AITER_KV_CACHE_LAYOUT") if launch.platform.kind == "rocm" else None
    if size is None and (layout or "").lower() == "vectorized_5d":
        size, reason = 64, "SGLANG_AITER_KV_CACHE_LAYOUT asks for vectorized pages"
    settings["page_size"] = settings["page_size"] or 1
    launch.change("page_size", size or 1, reason)


def agree_on_pages(launch: Launch, phases: Collection[Served]) -> None:
    """For the registered backends and the plugins' rules, of which the server knows nothing."""
    settings = launch.settings
    rules = [(str(each.target), rule) for each in phases for rule in each.effects.of(Pages)]
    if not rules and not any(each.assessments for each in phases):
        return
    rules += _rules_for(launch, [name for each in phases for name in each.target])
    wants = listed(dict.fromkeys(f"{name} takes pages of {sizes_text(rule.sizes)}" for name, rule in rules), "and")
    named = {size for _, rule in rules for size in rule.sizes} | {1 << power for power in range(11)}
    capabilities = (one.capability for each in phases for one in each.assessments if one.capability)
    named |= {min(each.page_sizes) for each in capabilities if each.page_sizes}
    sizes = dict.fromkeys([settings["page_size"] or 1, *sorted(rule.default for _, rule in rules), *sorted(named)])
    kept = [size for size in sizes if all(size in rule.sizes for _, rule in rules)]
    if not kept:
        message = f"No page size suits both phases: {wants}"
        launch.findings.error("page_size", "--page-size", message, "Use one backend for both")
        return
    working = next((size for size in kept if not page_objections(phases, size)), None)
    if not launch.typed("page_size") or settings["page_size"] not in kept:
        settings["page_size"], new = settings["page_size"] or 1, working or kept[0]
        launch.edits |= {"page_size": new} if new != settings["page_size"] else {}
        launch.change("page_size", new, wants if rules else "the backends take no smaller page")
    if objections := page_objections(phases, settings["page_size"]):
        hint = f"Use --page-size {working}" if working else "Use one backend for both phases"
        launch.findings.error("page_size", "--page-size", "; ".join(objections), hint)


def default_chunk(launch: Launch) -> None:
    """By the card's memory. It stays None where the server goes by the host's."""
    memory = launch.platform.memory_bytes if launch.platform.kind in ("cuda", "rocm") else None
    if launch.settings["chunked_prefill_size"] is None and memory:
        steps = ((20, 2048), (60, 4096), (160, 8192))
        launch.settings["chunked_prefill_size"] = next((size for gib, size in steps if memory < gib << 30), 16384)


def check_chunks(launch: Launch) -> None:
    settings = launch.settings
    page, chunk, ranks = settings["page_size"], settings["chunked_prefill_size"], settings["attn_dp_size"]
    if not launch.known("page_size", "chunked_prefill_size") or not page or settings["disaggregation_mode"] == "decode":
        return
    if chunk is None and page > 1:
        launch.findings.assumed.append("the server's own chunked prefill size, which goes by memory, fits the page")
    elif chunk is not None and chunk > 0 and chunk // ranks % page:
        each = f", or {chunk // ranks} for each of {ranks} ranks," if ranks > 1 else ""
        message = f"chunked_prefill_size {chunk}{each} must be divisible by page_size {page}"
        hint = f"Use --chunked-prefill-size {max(1, chunk // ranks // page) * page * ranks}"
        launch.findings.error("divisible", "--chunked-prefill-size", message, hint)
