"""Lists the backends, explains a choice, and checks attention against the float64 reference."""

import sys

import torch

import attn_registry as ar
from attn_registry import reference


def main() -> int:
    device = ar.detect_platforms()[0].device
    print(f"Backends that can run on {device}: {', '.join(ar.available_backends(device))}\n")

    spec = ar.Spec(num_heads=8, num_kv_heads=2, head_size=64, dtype="float32", causal=True, window=(255, 0), softcap=30)
    layer = ar.Attention(spec, device=device)
    choice = layer.selection
    print(f"Layer: {spec}\nBackend: {choice.pin}\nReason: {choice.reason}")
    for name, rejections in choice.rejected.items():
        print(f"Not {name}: {rejections[0].message}")

    q = torch.randn(1, 1024, 8, 64, device=device)
    k, v = torch.randn(2, 1, 1024, 2, 64, device=device)
    expected, _ = reference.attention(q, k, v, causal=True, window=(255, 0), softcap=30)
    error = (layer(q, k, v).cpu() - expected).abs().max().item()
    print(f"\nLargest difference from the float64 reference, over 1,024 tokens: {error:.1e}")
    return 0 if error < 2e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
