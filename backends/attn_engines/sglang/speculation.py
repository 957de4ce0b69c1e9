"""Speculative decoding: with a top-k above 1 the drafts form a tree, which few backends can verify."""

from attn_registry._data.text import listed
from attn_registry._deploy.engine import PHASES, flag_of
from attn_registry._deploy.state import Launch
from attn_registry._deploy.user_flags import respelt

from .kernels import ADAPTER, KERNELS, RENAMED, UNMODELLED
from .names import BASE, backend_of, in_use

_EAGLE = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
_OTHER_ALGORITHMS = ("UNO", "DSPARK", "DFLY", "FROZEN_KV_MTP")
_ALGORITHM, _TOP_K, _DRAFT = (
    "--speculative-algorithm",
    "--speculative-eagle-topk",
    "speculative_draft_attention_backend",
)
_LATENT_CHAINS = ("flashinfer", "flashmla", "trtllm_mla", "cutedsl_mla")
_CANNOT_DRAFT = ("torch_native", "flex_attention")


def check_speculation(launch: Launch) -> None:
    settings, error = launch.settings, launch.findings.error
    if (algorithm := settings["speculative_algorithm"]) is None:
        return
    if algorithm in _OTHER_ALGORITHMS:
        launch.findings.unknown("unmodelled", _ALGORITHM, f"There are no rules here for {algorithm}")
        return
    if algorithm not in (*_EAGLE, "NGRAM", "DFLASH"):
        error("value", _ALGORITHM, f"SGLang has no algorithm {algorithm!r:.100}", f"Use {listed((*_EAGLE, 'NGRAM'))}")
        return
    if settings["attn_dp_size"] > 1 and algorithm in ("STANDALONE", "NGRAM"):
        error("conflict", _ALGORITHM, f"{algorithm} excludes data-parallel attention", "Drop one of them")
    staged = settings["disaggregation_mode"] == "prefill" or launch.enabled("SGLANG_ENABLE_PP_SPEC")
    if settings["pp_size"] > 1 and not (staged and algorithm in ("EAGLE", "NEXTN", "DFLASH")):
        message = "With pipeline stages, only a prefill server speculates, by EAGLE or DFLASH"
        error("speculation", "--pp-size", message, "Use --pp-size 1")
    if settings[BASE] == "flex_attention":
        launch.refuse("speculation", flag_of(BASE), "flex_attention has no speculative decoding")
    if algorithm != "NGRAM":
        launch.findings.assumed.append("the draft model suits its backend as the target model does")
    if algorithm in _EAGLE:
        _eagle(launch)
    elif algorithm == "NGRAM":
        hint = "Use --speculative-ngram-max-bfs-breadth 1"
        _paged_tree(launch, settings["speculative_ngram_max_bfs_breadth"], ("flashinfer",), hint)
    elif settings["speculative_num_steps"] not in (None, 1):
        error("conflict", "--speculative-num-steps", "DFLASH drafts in one step", "Drop that flag")


def _eagle(launch: Launch) -> None:
    settings, keys = (
        launch.settings,
        ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"),
    )
    steps, top_k, tokens = (settings[key] for key in keys)
    if (steps is None and (top_k or tokens)) or (steps is not None and top_k is None):
        if launch.known(*keys):
            message = f"Give it together with {_TOP_K} and --speculative-num-draft-tokens, or none of the three"
            launch.findings.error("conflict", "--speculative-num-steps", message, "Add the others")
        return
    if steps is None:
        tree = launch.architecture == "LlamaForCausalLM" and settings["speculative_algorithm"] != "STANDALONE"
        steps, top_k = (5, 4) if tree else (3, 1)
    launch.resolved["speculative_eagle_topk"] = top_k
    hint, drafter = f"Use {_TOP_K} 1 with --speculative-num-steps {steps}", _drafter(launch)
    if top_k > 1 and "trtllm_mha" in in_use(launch):
        launch.refuse("speculation", _TOP_K, f"trtllm_mha verifies only chains, and the topk is {top_k}", hint)
    elif top_k > 1 and steps > 1 and launch.layers[0].latent and drafter in _LATENT_CHAINS:
        message = f"On a latent model {drafter} drafts only chains, and the topk is {top_k}"
        launch.refuse("speculation", _TOP_K, message, hint)
    else:
        _paged_tree(launch, top_k, ("flashinfer", "fa3", "triton"), hint)


def _drafter(launch: Launch) -> str | None:
    """The draft model's backend for decode."""
    if (own := launch.settings[_DRAFT]) in RENAMED:
        respelt(launch.findings, flag_of(_DRAFT), own, RENAMED[own])
        launch.edit(_DRAFT, own := RENAMED[own])
    names = [own] if own else [backend_of(launch, phase) for phase in PHASES]
    for name in dict.fromkeys(names):
        if name in _CANNOT_DRAFT or name not in (*KERNELS, *UNMODELLED):
            hint = f"Name one of SGLang's own in {flag_of(_DRAFT)}" if own or name == ADAPTER else ""
            launch.refuse(
                "speculation", flag_of(_DRAFT if own else BASE), f"{name} cannot run an EAGLE draft model", hint
            )
    return names[-1]


def _paged_tree(launch: Launch, top_k: int, able: tuple[str, ...], hint: str) -> None:
    name, page = launch.settings[BASE], launch.settings["page_size"] or 1
    if top_k > 1 and page > 1 and name not in able:
        message = f"A topk of {top_k} with a page size of {page} takes {listed(able)}, not {name}"
        launch.refuse("speculation", _TOP_K, message, hint)
