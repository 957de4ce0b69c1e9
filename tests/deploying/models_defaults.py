"""Writes _models/defaults.json from the installed Transformers. Run it after a change to the reader or to its types."""

import dataclasses
import json
import re
from pathlib import Path

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from attn_registry._models import config

FOLDER = Path(config.__file__).parent
_READER = ("config.py", "stack.py", "transformer.py")
# False is also what the reader takes for these when they are absent.
_OFF = ("is_decoder", "is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention", "alibi")


def known_types():
    return sorted(name for name in " ".join(config.families()["kinds"].values()).split() if name in CONFIG_MAPPING)


def defaults_of(name):
    """Those of the class's signature that the reader names."""
    read = set(re.findall(r'"(\w+)"', "".join((FOLDER / name).read_text() for name in _READER)))
    return {
        field.name: list(field.default) if isinstance(field.default, tuple) else field.default
        for field in dataclasses.fields(CONFIG_MAPPING[name])
        if field.name in read or re.fullmatch(r"swa_.*|(num_)?(en|de)coder_(layers|attention_heads)", field.name)
        if field.default not in (None, dataclasses.MISSING) and not (field.name in _OFF and field.default is False)
    }


def parts_of(name):
    """The types that a whole model gives to nested configs that state none."""
    try:
        whole = CONFIG_MAPPING[name]()
    except (ImportError, ValueError, OSError):
        return {}
    parts = {key: getattr(getattr(whole, key, None), "model_type", None) for key in whole.sub_configs}
    return {
        key: each for key, each in parts.items() if each and key in ("text_config", "vision_config", "audio_config")
    }


def main():
    found = {name: defaults_of(name) for name in known_types()}
    wholes = [*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "qwen2_audio", "voxtral"]
    for name in wholes:
        if (parts := parts_of(name)).get("text_config") in found:
            found[name] = found.get(name, {}) | {"parts": parts}
    lines = (f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    (FOLDER / "defaults.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
