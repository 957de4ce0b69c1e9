"""What Transformers' own classes hand to attention: one forward pass at full size, on the meta device."""

import inspect
import re
from collections import Counter

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from sweep_models import model_class

NAME = "observed"
# They keep the shape of their input, and are slow or impossible without values.
_SKIPPED = re.compile(r".*(Experts|GatedDeltaNet|DeltaAttention|Mamba2?Mixer|FalconH1Mixer|BambaMixer)")
_calls = []


def _mask(batch_size, q_length, kv_length, local_size=None, **_):
    builder = next(each.function for each in inspect.stack(0) if re.fullmatch(r"create_\w+_mask", each.function))
    mask = torch.ones(batch_size, 1, q_length, kv_length, dtype=torch.bool, device="meta")
    mask.made = builder, local_size
    return mask


def _attend(module, q, k, v, attention_mask, scaling=None, softcap=None, s_aux=None, sliding_window=None, **others):
    builder, size = getattr(attention_mask, "made", ("", sliding_window))
    causal = "causal" in builder if builder else others.get("is_causal", getattr(module, "is_causal", None))
    _calls.append(
        {
            "heads": q.shape[1],
            "kv_heads": k.shape[1],
            "head_size": q.shape[-1],
            "head_size_v": v.shape[-1],
            "scale": float(f"{q.shape[-1] ** -0.5 if scaling is None else scaling:.5g}"),
            "causal": causal,
            "window": None if "chunked" in builder else size,
            "chunk": size if "chunked" in builder else None,
            "softcap": softcap,
            "sinks": s_aux is not None,
        }
    )
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[-1]), None


def weightless(config, attention="eager"):
    with torch.device("meta"):
        return model_class(config.model_type)._from_config(config, attn_implementation=attention).eval()


def head_counts(model):
    """For a model that needs more than token ids: the heads and head size that each attention module keeps."""
    found = Counter()
    for module in model.modules():
        heads = _first(module, "num_heads", "num_attention_heads", "n_heads")
        size = _first(module, "head_dim", "attention_head_size", "key_value_proj_dim")
        if "Attention" in type(module).__name__ and size:
            found[heads or module.config.num_attention_heads, size] += 1
    return found


def _first(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def observe(config):
    """Each different call of the text model with its count, and the values that its cache holds for one token."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    model = weightless(config, NAME).base_model
    for module in model.modules():
        if _SKIPPED.fullmatch(type(module).__name__):
            module.forward = lambda hidden_states, *_, **__: hidden_states
    _calls.clear()
    with torch.no_grad():
        output = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device="meta"), use_cache=True)
    layers = getattr(getattr(output, "past_key_values", None), "layers", ())
    cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return Counter(tuple(each.items()) for each in _calls), sum(
        each.numel() for each in cached if each is not None
    ) // 2
