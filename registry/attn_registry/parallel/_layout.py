"""Which tokens each rank holds."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._batch.integers import sent_to
from .._data.errors import AttentionError
from .._data.text import one_of
from .._run.binding.shapes import require_tensor
from ._mesh import Axis, Mesh

LAYOUTS = ("contiguous", "zigzag")


def even_split(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def runs_by_rank(lengths: Sequence[int], layout: str, leading: int = 0, trailing: int = 0) -> list[list[range]]:
    """The positions that each ring rank holds, given how many it has.

    In zigzag, the ranks' first halves come in order, and their second halves in reverse. `leading` and
    `trailing` more positions join the ranks that hold the two ends.
    """
    chunks = list(enumerate(lengths))
    if layout == "zigzag":
        chunks = [(rank, -(-n // 2)) for rank, n in chunks] + [(rank, n // 2) for rank, n in reversed(chunks)]
    sizes = [size for _, size in chunks]
    sizes[0] += leading
    sizes[-1] += trailing

    held: list[list[range]] = [[] for _ in lengths]
    for (rank, _), size, end in zip(chunks, sizes, itertools.accumulate(sizes), strict=True):
        adjoins = held[rank] and held[rank][-1].stop == end - size
        if size:
            held[rank].append(range(held[rank].pop().start if adjoins else end - size, end))
    return held


def shard(
    tensor: Tensor, *, dim: int = 1, group: dist.ProcessGroup | None = None, layout: str = "contiguous"
) -> Tensor:
    """Cut this rank's slice out of a whole sequence. The length need not divide evenly.

    Args:
        tensor: The whole sequence, the same on every rank.
        dim: The axis of the sequence.
        group: The process group; by default, the world.
        layout: "contiguous" or "zigzag".

    Returns:
        The slice.

    Raises:
        AttentionError: torch.distributed is not running, or an argument is invalid.
    """
    return shard_on(Mesh(ring=Axis.of(group)), tensor, dim, layout)


def unshard(
    tensor: Tensor, *, dim: int = 1, group: dist.ProcessGroup | None = None, layout: str = "contiguous"
) -> Tensor:
    """Join the ranks' slices. A slice's gradient is the sum of those that all ranks give it.

    Args:
        tensor: This rank's slice.
        dim: The axis of the sequence.
        group: The process group; by default, the world.
        layout: "contiguous" or "zigzag".

    Returns:
        The whole sequence, on every rank.

    Raises:
        AttentionError: torch.distributed is not running, or an argument is invalid.
    """
    return unshard_on(Mesh(ring=Axis.of(group)), tensor, dim, layout)


def shard_on(mesh: Mesh, tensor: Tensor, dim: int, layout: str) -> Tensor:
    lengths = [even_split(n, mesh.ulysses.size) for n in even_split(_length(tensor, dim), mesh.ring.size)]
    return tensor.index_select(dim, sent_to(tensor.device, _positions(mesh, lengths, layout)))


def unshard_on(mesh: Mesh, tensor: Tensor, dim: int, layout: str) -> Tensor:
    one_of("layout", layout, LAYOUTS)
    lengths = [[own for (own,) in row] for row in mesh.gather_numbers([_length(tensor, dim)])]
    shape = list(tensor.shape)
    shape[dim] = sum(map(sum, lengths))
    spread = tensor.new_zeros(shape).index_copy(dim, sent_to(tensor.device, _positions(mesh, lengths, layout)), tensor)
    return mesh.summed(spread)[0]


def _positions(mesh: Mesh, lengths: Sequence[Sequence[int]], layout: str) -> Tensor:
    runs = runs_by_rank([sum(row) for row in lengths], one_of("layout", layout, LAYOUTS))[mesh.ring.rank]
    positions = torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs or [range(0)]])
    return positions.tensor_split(list(itertools.accumulate(lengths[mesh.ring.rank])))[mesh.ulysses.rank]


def _length(tensor: Tensor, dim: int) -> int:
    if not -require_tensor("The sequence", tensor).ndim <= dim < tensor.ndim:
        raise AttentionError(f"dim is {dim}, but the tensor has {tensor.ndim} axes. Name the axis of the sequence.")
    return tensor.shape[dim]
