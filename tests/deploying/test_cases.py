"""Launch flags with known verdicts. Without `differs`, they are those of SGLang 1.0.1's own argument code."""

import json
from pathlib import Path

import pytest

import attn_registry as ar
from attn_registry._cli.main import main

CASES = [json.loads(line) for line in Path(__file__).with_name("deployments.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case["platform"], *case["argv"]]))
def test_case(case, capsys, monkeypatch):
    for name, value in case.get("env", {}).items():
        monkeypatch.setenv(name, value)
    status = main(["check", "--platform", case["platform"], "--json", "--", *case["argv"]])
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["ok"], status) == (case["ok"], int(not case["ok"])), result["errors"]
    for key, wanted in case.get("resolved", {}).items():
        assert result["resolved"][key] in (wanted if isinstance(wanted, list) else [wanted]), key
    if case["ok"]:
        again = ar.check_deployment(result["launch_args"], case["platform"], strict=True)
        assert (again.errors, again.resolved, again.launch_args) == ([], result["resolved"], result["launch_args"])
    else:
        assert any(case["error"].lower() in f"{each['flag']} {each['message']}".lower() for each in result["errors"])
        assert all(each["flag"] and each["hint"] for each in result["errors"])
