"""Tiny models with random weights, and Transformers' verdict on what an engine generated from them."""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

VOCABULARY = 256
# The weights are large, so that a wrong mask or a lost option moves the result far more than rounding does.
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
IMAGE_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}

CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER
    | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24}
    | {"hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": DECODER | {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 64},
    "llama4_text": DECODER
    | {"attention_chunk_size": 32, "num_hidden_layers": 4, "intermediate_size_mlp": 64, "num_local_experts": 2}
    | {"interleave_moe_layer_step": 8, "attn_temperature_tuning": False, "use_qk_norm": False},
    "deepseek_v3": SMALL
    | LATENT
    | {"intermediate_size": 64, "num_key_value_heads": 4, "first_k_dense_replace": 2, "max_position_embeddings": 256}
    | {"rope_parameters": YARN, "moe_layer_freq": 1},
    "gemma3": {
        "text_config": DECODER | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "boi_token_index": 3,
        "eoi_token_index": 4,
        "image_token_index": 5,
    },
    "bloom": SMALL,
    "bert": SMALL | {"position_embedding_type": "absolute", "intermediate_size": 64, "max_position_embeddings": 256},
}


def save(kind, folder, **changes):
    """The model, with eager attention, after writing it to the folder."""
    torch.manual_seed(0)
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(1, 4)
        elif name.endswith("mm_input_projection_weight"):
            parameter.data.normal_()
    model.save_pretrained(folder)
    if kind == "gemma3":  # The names in the published checkpoints, which SGLang expects.
        weights = load_file(path := f"{folder}/model.safetensors")
        save_file(
            {name.replace("_tower.", "_tower.vision_model."): each.clone() for name, each in weights.items()}, path
        )
    if kind == "bert":  # Neither engine runs an encoder without a tokenizer.
        words = ["[PAD]", "[CLS]", "[SEP]", *(f"t{at}" for at in range(3, VOCABULARY - 2)), "[UNK]", "[MASK]"]
        transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder)
    return model


def image_prompt(folder):
    """Writes Gemma 3's processor. Gives a text with one image in it, that image, and the model's inputs for them."""
    special = ["<pad>", "<bos>", "<eos>", *IMAGE_TOKENS.values(), "<unk>"]
    breaks = ["\n" * count for count in range(1, 5)]
    words = [*special, *breaks, *(f"t{at}" for at in range(11, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_tokens(breaks)
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": IMAGE_TOKENS}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    processor.save_pretrained(folder)
    text = "t20 t21 t22<start_of_image>t30 t31"
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    inputs = processor(text=text, images=[image], return_tensors="pt")
    return text, image, inputs.input_ids[0].tolist(), inputs.pixel_values


def round_cache_to_fp8(model, k_scale, v_scale, dtype=torch.float8_e4m3fn):
    def rounded(module, q, k, v, *arguments, **options):
        k, v = ((each / scale).to(dtype).float() * scale for each, scale in ((k, k_scale), (v, v_scale)))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("rounded", rounded)
    model.set_attn_implementation("rounded")


def prompts():
    """Three requests, and then one that goes on from the first."""
    tokens = torch.randint(3, VOCABULARY, (4, 70), generator=torch.Generator().manual_seed(0)).tolist()
    return [tokens[0], tokens[1][:5], tokens[2][:37]], [tokens[0] + tokens[3][:9]]


@torch.no_grad()
def assert_greedy(model, prompt, tokens, logprobs=None, tolerance=1e-3, pixels=None):
    """Each token is Transformers' first choice after those before it, with the same probability."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]])
    image = {} if pixels is None else {"pixel_values": pixels, "token_type_ids": (ids == 5).long()}
    logits = model(ids, **image).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert list(tokens) == best.indices.tolist(), (tokens, best.indices)
    if logprobs is not None:
        torch.testing.assert_close(torch.tensor(logprobs), best.values, rtol=0, atol=tolerance)


def register_with_vllm(model):
    """Once the class is loaded, vLLM does not start a process to inspect it."""
    from vllm import ModelRegistry

    name = type(model).__name__
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
