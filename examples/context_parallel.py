"""One attention layer over a video and its text, across all ranks, checked against one device.

    torchrun --standalone --nproc-per-node 4 examples/context_parallel.py

It uses NCCL where each rank has a GPU, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import attn_registry as ar
from attn_registry import parallel

TEXT, VIDEO = 77, 2001


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    ulysses = 2 if dist.get_world_size() % 2 == 0 else 1
    mesh = init_device_mesh(
        device.type, (dist.get_world_size() // ulysses, ulysses), mesh_dim_names=("ring", "ulysses")
    )

    spec = ar.Spec(num_heads=8, num_kv_heads=2, head_size=64, dtype="float32", needs=["mask"])
    attn = parallel.Attention(spec, mesh.get_group("ulysses"), mesh.get_group("ring"), device=device)

    # Every rank draws the whole problem here, only so that the result can be checked.
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, TEXT + VIDEO, heads, 64, device=device) for heads in (8, 2, 2))
    keep = torch.ones(1, TEXT + VIDEO, dtype=torch.bool, device=device)
    keep[:, 20:TEXT] = False  # The prompt has 20 tokens, and the rest of the text is padding.

    def own(tensor: torch.Tensor) -> torch.Tensor:
        """All of the text, and this rank's slice of the video."""
        return torch.cat([tensor[:, :TEXT], attn.shard(tensor[:, TEXT:])], dim=1)

    out = attn(own(q), own(k), own(v), mask=own(keep), leading=TEXT)

    whole = torch.cat([out[:, :TEXT], attn.unshard(out[:, TEXT:])], dim=1)
    torch.testing.assert_close(whole, ar.attention(q, k, v, mask=keep[:, None, None]), atol=2e-5, rtol=2e-5)
    if dist.get_rank() == 0:
        print(f"{attn} ran on {attn.selection.backend}, and equals one device.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
