"""Tiny random Transformers models. Their weights are large, so that a dropped soft cap or sink shows."""

import copy
import dataclasses

import torch
import transformers

import attn_registry as ar
from attn_backends.torch_sdpa import attention_backends

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 64, "initializer_range": 0.4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = SIZES | {"image_size": 8, "patch_size": 4, "initializer_range": 0.4}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SEQ2SEQ = {
    f"{part}_{key}": value
    for part in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 32}.items()
}
SEQ2SEQ |= {"d_model": 32, "vocab_size": 64, "init_std": 0.4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 2,
    "num_heads": 4,
    "vocab_size": 64,
    "decoder_start_token_id": 0,
}

DECODERS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "phi3", "gemma", "olmo2", "starcoder2"), LLAMA),
    "mistral": LLAMA | {"sliding_window": 4},
    "mixtral": LLAMA | EXPERTS,
    # Its window is in the mask alone.
    "phimoe": LLAMA | EXPERTS | {"sliding_window": 4, "num_experts_per_tok": 2},
    "granite": LLAMA | {"attention_multiplier": 0.1},
    "gemma2": LLAMA | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": LLAMA | ALTERNATING | {"query_pre_attn_scalar": 4},
    "gpt_oss": LLAMA | EXPERTS | {"sliding_window": 4},
    "llama4_text": LLAMA | EXPERTS | {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
    "gpt2": TEXT,
    "gpt_neox": TEXT,
}
ENCODERS = {
    "bert": TEXT,
    "roberta": TEXT,
    "distilbert": TEXT | {"hidden_dim": 32},
    "modernbert": TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
OTHERS = {
    "t5": T5,
    "bart": SEQ2SEQ,
    "whisper": SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None},
    "vit": VISION,
    "llava": {
        "text_config": LLAMA | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_id": 63,
    },
    "gemma3": {
        "text_config": DECODERS["gemma3_text"],
        "vision_config": VISION | {"vision_use_head": False},
        "image_token_index": 63,
        "mm_tokens_per_image": 4,
    },
}
FAMILIES = DECODERS | ENCODERS | OTHERS
HEADS = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM", "whisper": "SpeechSeq2Seq", "llava": "ImageTextToText"}
HEADS |= {"gemma3": "ImageTextToText", **dict.fromkeys(DECODERS, "CausalLM")}

TOKENS = torch.randint(3, 60, (2, 9), generator=torch.Generator().manual_seed(0))
MASKS = {
    "full": torch.ones_like(TOKENS),
    "left": torch.tensor([[1] * 9, [0] * 4 + [1] * 5]),
    "right": torch.tensor([[1] * 7 + [0] * 2, [1] * 3 + [0] * 6]),
    "holes": torch.tensor([[1, 1, 0, 0, 1, 1, 1, 0, 1], [1] * 9]),
}


def tiny(family="llama", implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]) | changes)
    kind = getattr(transformers, f"AutoModelFor{HEADS[family]}" if family in HEADS else "AutoModel")
    model = kind.from_config(config, attn_implementation=implementation, experts_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if "sinks" in name or "relative_attention_bias" in name or "mm_input_projection" in name:
            torch.nn.init.normal_(weight, 1, 2)
    return model


def inputs_for(family, mask):
    pixels = {"pixel_values": torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))}
    text = {"input_ids": TOKENS, "attention_mask": mask}
    if family == "vit":
        return pixels
    if family == "whisper":
        sound = torch.randn(2, 4, 12, generator=torch.Generator().manual_seed(0))
        return {"input_features": sound, "decoder_input_ids": TOKENS, "decoder_attention_mask": mask}
    if family in ("t5", "bart"):
        return text | {"decoder_input_ids": TOKENS.flip(1)}
    if family in ("llava", "gemma3"):
        image = (torch.arange(9) >= 4) & (torch.arange(9) < 8)
        types = {"token_type_ids": image.long().expand(2, -1)} if family == "gemma3" else {}
        return pixels | text | types | {"input_ids": TOKENS.masked_fill(image, 63)}
    return text


def without_masks(*others):
    """A registry whose one backend is like FlashAttention in this: it takes varlen, and no mask."""
    return without("mask", *others, name="maskless")


def without(*features, name="lesser"):
    (backend,) = attention_backends()
    capabilities = [dataclasses.replace(each, features=each.features - {*features}) for each in backend.capabilities]
    made = ar.Registry(installed=False)
    made.register(dataclasses.replace(backend, name=name, aliases=(), capabilities=capabilities))
    return made
