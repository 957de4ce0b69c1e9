"""Commands that SGLang's and vLLM's users published, cut down to their flags. Each names its `source`.

The labels are model-labelled from excerpts of those sources. Where the engine's present code rules otherwise, the
label follows the code and `corrected` says so. An id that ends in "-rebuilt" was put together from prose.
"""

import json
from pathlib import Path

import pytest

import attn_registry as ar

HERE = Path(__file__).parent
LAUNCHES = [json.loads(line) for line in (HERE / "launches.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", LAUNCHES, ids=lambda case: case["id"])
def test_launch(case):
    words = [word.replace("{model}", str(HERE / "models" / case["model"])) for word in case["argv"]]
    result = ar.check_deployment(words, case["platform"], env=case["env"])
    assert (result.engine, result.verdict) == (case["engine"], "pass" if case["ok"] else "fail"), result
    if "backend" in case:
        assert result.engine_backends == {"prefill": case["backend"], "decode": case["backend"]}
    if not case["ok"]:
        assert any(case["error"] in each.message.lower() for each in result.errors)
        assert all(each.hint for each in result.errors)
        return
    if "spelling" not in [each.code for each in result.warnings]:
        assert result.launch_args == words[3 if words[1] == "-m" else 2 :]
    again = ar.check_deployment(result.launch_args, case["platform"], True, case["env"], engine=result.engine)
    assert (again.ok, again.resolved, again.launch_args) == (True, result.resolved, result.launch_args)
