"""models/ holds published configs, cut down to what bears on attention. models.json is model-labelled."""

import json
from pathlib import Path

import pytest

from attn_registry._models.layers import read_model
from attn_registry._models.source import load_config

MODELS = Path(__file__).with_name("models")
LABELS = json.loads(MODELS.with_suffix(".json").read_text())


@pytest.mark.parametrize("name", LABELS)
def test_published_configs(name):
    model = read_model(load_config(str(MODELS / name)))
    cached = [each for each in model.layers if each.kv_bytes_per_token]
    kinds = {each.kind for each in cached} | {"latent" for each in cached if each.latent}
    assert {
        "attention_layers": sum(each.count for each in cached),
        "kv_bytes_per_token": model.kv_bytes_per_token,
        "kinds": sorted([*kinds, *["state"] * bool(model.state_layers)]),
    } == LABELS[name]
    assert (model.unmodelled, model.caveats, model.side_caveats) == ((), (), ())
