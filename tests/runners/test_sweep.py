"""A fixed sample of the sweep, and faults planted to show that it finds them."""

import json
import sys

import pytest
import torch

import sweep
from attn_registry._integrations import transformers_call, transformers_masks
from attn_registry._integrations.structure import Structure
from attn_registry._integrations.survey import Survey
from sandbox import ROOT, run

pytestmark = pytest.mark.slow

DECODING = {"padded left", "gradients", "logits_to_keep", "cached", "static cache", "padded static cache"}
# Each type, with cases that it must get as far as passing.
RIGHT = {
    "gemma4_text": DECODING,
    "gpt_oss": DECODING | {"packed with offsets"},
    "deepseek_v32": DECODING,
    "qwen3_next": {"cached", "packed"},
    "llava": {"image", "packed with offsets"},
    "paligemma": {"image"},
    "kimi_k25": {"image", "packed with offsets"},
    "mllama_text_model": {"cross"},
    "pegasus_x": {"padded right", "cached", "static cache"},
    "bert-generation": {"static cache"},
    "modernbert": {"padded gradients", "packed"},
    "phi4_multimodal_vision": {"gradients"},
    "siglip": {"unpadded"},
    "wav2vec2": {"padded right"},
}
# By selected keys.
WITHOUT_MASKS = {"deepseek_v32": DECODING}


@pytest.mark.parametrize("model_type", RIGHT)
def test_the_sample_is_right(model_type):
    result = sweep.check(model_type)
    assert (result.verdict, result.detail) == ("right", "")
    assert RIGHT[model_type] <= set(result.passed)
    assert WITHOUT_MASKS.get(model_type, set()) <= set(result.maskless)


def without(name):
    attend = transformers_call._attend
    return transformers_call, "_attend", lambda *given, **named: attend(*given, **named | {name: None})


def leaving_the_head(survey, root, model, accounted_for, add_model=Survey._add_model):
    accounted_for.update(each.module for each, _ in add_model(survey, root, model, accounted_for))
    return []


def raising(*given, **named):
    raise RuntimeError("planted")


def torchs_own(module, q, k, v, mask, **named):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2), None


@pytest.mark.parametrize(
    ("model_type", "fault", "verdict", "case"),
    [
        ("gemma2", without("softcap"), "wrong", "unpadded"),
        ("gpt_oss", without("s_aux"), "wrong", "unpadded"),
        ("mistral", (Structure, "cutting_window", None), "wrong", "unpadded"),
        ("bert", (Structure, "key_mask", None), "wrong", "padded right"),
        ("llama", (Structure, "_end", property(lambda own: own.kv_len)), "wrong", "static cache"),
        ("llama", (Structure, "needs_varlen", False), "wrong", "packed"),
        ("vit", (transformers_masks, "_recognise", raising), "failing", "unpadded"),
        ("vit", (transformers_call, "_attend", torchs_own), "unused", "unpadded"),
        ("siglip_vision_model", (Survey, "_add_model", leaving_the_head), "unused", ""),
    ],
)
def test_a_planted_fault_is_found(model_type, fault, verdict, case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(*fault)
        result = sweep.check(model_type)
    transformers_call.register()
    assert result.verdict == verdict
    assert result.detail.startswith(case)


def test_the_command_counts_each_verdict_and_keeps_a_log(tmp_path):
    types = ["vit", "bloom", "sam_prompt_encoder"]
    printed = run(sys.executable, ROOT / "tests/runners/sweep.py", *types, "--log", tmp_path / "log")
    verdicts = [json.loads(line)["verdict"] for line in (tmp_path / "log").read_text().splitlines()]
    assert verdicts == ["right", "refused", "not buildable"]
    assert all(f"    1 {each}\n" in printed for each in verdicts)
