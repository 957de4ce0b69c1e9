"""Measurements written by hand, for an imaginary card."""

import json

import attn_registry as ar

CARD = ar.load_platform("h100").replace(source="detected", packages={"imaginary-fa2": "2.8", "imaginary-fa3": "3.0"})
DEVICE = f"cuda SM90: {CARD.device_name}; torch {CARD.torch}; CUDA {CARD.cuda}; cuDNN {CARD.cudnn}"
SPEC = ar.Spec(num_heads=4, head_size=128, dtype="bfloat16")
SOFTWARE = {"fa2": {"imaginary-fa2": "2.8"}, "fa3": {"imaginary-fa3": "3.0"}, "torch_sdpa": {"torch": CARD.torch}}


def timing(name, value):
    """Milliseconds, milliseconds with their quartiles, or a status."""
    common = {"name": name, "software": SOFTWARE.get(name, {})}
    if isinstance(value, str):
        return common | {"status": value}
    low, middle, high = value if isinstance(value, tuple) else (value * 0.99, value, value * 1.01)
    return common | {"status": "ok", "low": low / 1e3, "seconds": middle / 1e3, "high": high / 1e3}


def run(length=1024, batch=1, spec=SPEC, device=DEVICE, **times):
    sizes = {"batch": batch, "q_len": length, "kv_len": length}
    timings = [timing(name, value) for name, value in times.items()]
    return {"device": device, "spec": spec.to_dict(), "sizes": sizes, "date": "2026-01-01", "timings": timings}


def text(*runs, version=1):
    return json.dumps({"format": "attn-registry-measurements", "version": version, "measurements": runs})
