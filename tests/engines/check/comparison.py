"""Runs cases through an engine's own code on simulated hardware, and sets its verdicts beside those of `check`."""

import json
import os
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import attn_registry as ar

HERE = Path(__file__).parent
PROGRAMS = {"sglang": ["sglang", "serve"], "vllm": ["vllm", "serve"]}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
}

#: Where `check` fails what an engine's argument and selection code lets through. Each key begins a row in
#: docs/deploying.md, and its pattern must match one of our errors.
LATER_FAULTS = {
    "A backend on hardware without its kernels": r"\w needs (cuda|rocm)|has prefill kernels only",
    "A cache type that the kernel cannot read": (
        r"reads no \w+ cache|reads an fp8_e4m3 cache|MLA reads an fp8 cache|no fp8_e5m2 cache with|A 16-bit cache"
    ),
    "A latent or sparse backend on another kind of model": r"(flashmla|dsa) is for ",
    "A draft model that the backend cannot run": r"cannot run an EAGLE draft|drafts only chains|does not speculate",
    "Heads or pages that do not fit": r"not divisible among|latent heads on a rank|pages of 128 only|heads above 256",
}
REPAIRED, WEIGHTS = "A command that one more flag repairs", "Weights that the card cannot load"


def ask_engine(engine, cases, scratch):
    """An engine reads AMD's architecture once, when it is imported, so each gets a process of its own."""

    def architecture(at):
        return ar.load_platform(cases[at]["platform"]).arch or ""

    outcomes, (asked, answered) = {}, (scratch / "cases.json", scratch / "outcomes.json")
    for _, group in groupby(sorted(range(len(cases)), key=architecture), architecture):
        places = list(group)
        own = [cases[at] | {"platform": ar.load_platform(cases[at]["platform"]).to_dict()} for at in places]
        asked.write_text(json.dumps(own))
        env = os.environ | OFFLINE | {"VLLM_CACHE_ROOT": str(scratch), "SGLANG_CACHE_DIR": str(scratch)}
        command = [sys.executable, HERE / f"{engine}_child.py", asked, answered]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        outcomes |= zip(places, json.loads(answered.read_text()), strict=True)
    return [outcomes[at] for at in range(len(cases))]


def check(engine, case):
    return ar.check_deployment([*PROGRAMS[engine], *case["argv"]], case["platform"], env=case["env"])


def advice(case, result):
    """The commands that we say will work: a changed launch line, or one with the backend that the errors advise."""
    if result.ok and result.launch_args != case["argv"]:
        return case | {"argv": result.launch_args}
    found = [re.search(r"[Uu]se (--[\w-]*attention-backend) (\w+)", each.hint) for each in result.errors]
    return case | {"argv": [*case["argv"], *found[0].groups()]} if found and all(found) else None


def classify(result, outcome):
    """ "same", "unknown", a listed difference, or None for one that is not listed."""
    if result.verdict == "unknown":
        return "unknown"
    if outcome["ok"] is None:
        return None
    if (
        result.ok
        and {"default_fails", "overridden"} & {each.code for each in result.warnings}
        and not _same(result, outcome)
    ):
        repaired = any(each.flag.endswith("attention-backend") for each in result.changes)
        return REPAIRED if repaired else None
    if result.ok and "Unknown quantization method" in outcome.get("error", ""):
        return WEIGHTS if "weights" in [each.code for each in result.warnings] else None
    if result.ok or not outcome["ok"]:
        return "same" if _same(result, outcome) else None
    messages = [each.message for each in result.errors]
    reasons = [
        next((key for key, pattern in LATER_FAULTS.items() if re.search(pattern, each)), None) for each in messages
    ]
    return reasons[0] if all(reasons) else None


def _same(result, outcome):
    if not (result.ok and outcome["ok"]):
        return result.ok == outcome["ok"]
    page_size = outcome.get("page_size", result.resolved["page_size"])
    return (result.engine_backends, result.resolved["page_size"]) == (outcome["backends"], page_size)


def described(case, result, outcome):
    command = " ".join([*map("=".join, case["env"].items()), *case["argv"]])
    ours = [each.message for each in result.errors] or (result.engine_backends, result.resolved["page_size"])
    return f"{case['platform']}: {re.sub(r'/[^ ]*/', '', command)}\n  check: {ours}\n  engine: {outcome}"
