"""`check` against each engine's own argument and selection code, on simulated hardware.

After an engine's release, `UPDATE_FLAG_LISTS=1` rewrites its list of flags. What fails then is what has changed.
"""

import os
import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from combinations import combinations, model_folders
from comparison import LATER_FAULTS, REPAIRED, WEIGHTS, advice, ask_engine, check, classify, described

from attn_engines.sglang import families
from attn_engines.sglang import kernels as sglang_kernels
from attn_engines.vllm import kernels as vllm_kernels
from attn_engines.vllm.model import REMOVED
from attn_registry._deploy.engine import find_engine

COUNT, SEED = 600, int(os.environ.get("COMPARISON_SEED", 0))
DOCS = Path(__file__).parents[3] / "docs" / "deploying.md"


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def run(request, tmp_path_factory):
    engine = request.param
    cases = list(combinations(engine, model_folders(tmp_path_factory.mktemp("models")), COUNT, SEED))
    results = [check(engine, case) for case in cases]
    advised = list(filter(None, map(advice, cases, results)))
    itself = {"platform": "h100", "argv": None, "env": {}}
    *outcomes, facts = ask_engine(engine, [*cases, *advised, itself], tmp_path_factory.mktemp(engine))
    assert facts["ok"], facts["error"]
    return SimpleNamespace(
        engine=engine,
        compared=list(zip(cases, results, outcomes[:COUNT], strict=True)),
        advised=list(zip(advised, outcomes[COUNT:], strict=True)),
        facts=facts,
    )


def test_every_difference_is_unknown_or_listed(run, capsys):
    kinds = [classify(result, outcome) for _, result, outcome in run.compared]
    counts, refused = Counter(kinds), sum(not outcome["ok"] for *_, outcome in run.compared)
    with capsys.disabled():
        print(f"\n{run.engine}: {COUNT} cases, {refused} refused, {len(run.advised)} advised: {dict(counts)}")
    unlisted = [described(*each) for each, kind in zip(run.compared, kinds, strict=True) if kind is None]
    assert not unlisted, "\n".join(unlisted)
    assert counts["unknown"] < 0.1 * COUNT
    # A simulation that refused everything, or nothing, would prove little.
    assert 0.2 * COUNT < refused < 0.8 * COUNT


def test_the_engine_takes_what_we_advise(run):
    def holds(result, outcome):
        kind = classify(result, outcome)
        return not result.errors and (kind == WEIGHTS or (outcome["ok"] and kind in ("same", "unknown")))

    found = [(case, check(run.engine, case), outcome) for case, outcome in run.advised]
    wrong = [each for each in found if not holds(*each[1:])]
    assert found
    assert not wrong, "\n".join(described(*each) for each in wrong)


def test_the_list_of_flags_is_the_parsers(run):
    server = find_engine(run.engine).server("server")
    arities = {name: {0: "", None: "="}.get(count, "+") for name, count in run.facts["flags"].items()}
    if os.environ.get("UPDATE_FLAG_LISTS"):
        words = " ".join(sorted(map("".join, arities.items())))
        server.flag_list.write_text(textwrap.fill(words, 120, break_on_hyphens=False) + "\n")
    else:
        assert replace(server, unlisted=()).arities == arities
    # `sglang serve` takes --model-type before its parser does. The map of components is a runner's.
    absent = {flag.name for flag in server.flags} - arities.keys()
    assert absent <= {"--model-type", "--component-attention-backends"}


def test_every_backend_and_family_is_accounted_for(run):
    backends, architectures = set(run.facts["backends"]), set(run.facts["architectures"])
    if run.engine == "sglang":
        assert {*sglang_kernels.KERNELS, *sglang_kernels.UNMODELLED} == backends - {sglang_kernels.ADAPTER}
        assert architectures <= {*families.RULES, *families.UNMODELLED, *families.UNAFFECTED}
    else:
        assert {*vllm_kernels.KERNELS, *vllm_kernels.UNMODELLED, "CUSTOM", "TORCH_SDPA"} == backends
        assert architectures == REMOVED


@pytest.mark.parametrize("difference", [*LATER_FAULTS, REPAIRED, WEIGHTS])
def test_the_docs_list_the_difference(difference):
    assert f"\n| {difference}" in DOCS.read_text()
