"""Process groups, and the collectives that the schemes use. A group of one rank never communicates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .._data.errors import AttentionError
from .._data.text import describe_error, shown

Linear: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_gloo_groups: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


@contextmanager
def communicating() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise AttentionError(
            f"Communication with another rank failed ({describe_error(error)}). It has probably died, or did not "
            "make this call; its own log should say why."
        ) from error


def _cpu_group(group: dist.ProcessGroup) -> Any:
    """The group itself; or, for one of GPUs alone, a gloo group of the same ranks and timeout."""
    devices = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    if "cpu" in devices:
        return group
    if group not in _gloo_groups:
        # new_group would need the ranks outside this group too.
        store = torch._C._distributed_c10d.PrefixStore("attn_registry", group.get_group_store())
        timeout = group._get_backend(torch.device(devices[0])).options._timeout
        _gloo_groups[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _gloo_groups[group]


@dataclass(frozen=True)
class Axis:
    """One process group."""

    group: dist.ProcessGroup | None = None
    #: The global rank of each member.
    members: tuple[int, ...] = (0,)
    rank: int = 0

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Axis:
        """None is the default group."""
        if not dist.is_available() or not dist.is_initialized():
            raise AttentionError("torch.distributed is not running. Call init_process_group first, under torchrun.")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise AttentionError(f"A group must be a process group that this rank belongs to, not {shown(group)}.")
        return cls(group, tuple(dist.get_process_group_ranks(group)), dist.get_rank(group))

    def __deepcopy__(self, memo: object) -> Axis:
        return self

    @property
    def size(self) -> int:
        return len(self.members)

    def gather(self, tensor: Tensor) -> Tensor:
        """Stacked in rank order. Every rank's must have the same shape."""
        if self.size == 1:
            return tensor[None]
        parts = tensor.new_empty((self.size, *tensor.shape))
        with communicating():
            dist.all_gather(list(parts), tensor.contiguous(), self.group)
        return parts

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """By the CPU, since reading them back from a GPU would make the host wait for it."""
        if self.group is None or self.size == 1:
            return [list(numbers)]
        own, gathered = (
            torch.tensor(numbers, device="cpu"),
            torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu"),
        )
        with communicating():
            _cpu_group(self.group).allgather([list(gathered)], [own]).wait()
        rows: list[list[int]] = gathered.tolist()
        return rows

    def gather_objects(self, value: object) -> list[Any]:
        found = [value] * self.size
        if self.size > 1:
            with communicating():
                dist.all_gather_object(found, value, self.group)
        return found

    def all_to_all(self, outgoing: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
        """Sends one tensor to each rank, and joins what arrives along the first axis: `rows` from each."""
        sent, shape = [each.numel() for each in outgoing], outgoing[self.rank].shape[1:]
        source, target = outgoing[0].new_empty(sum(sent)), outgoing[0].new_empty((sum(rows), *shape))
        for part, tensor in zip(source.split(sent), outgoing, strict=True):
            part.view(tensor.shape).copy_(tensor)
        with communicating():
            dist.all_to_all_single(target.view(-1), source, [each * shape.numel() for each in rows], sent, self.group)
        return target

    def swap(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Callable[[], None]:
        """Starts transfers with the given ranks, and returns the function that waits for them."""
        operations = [
            dist.P2POp(operation, tensor, self.members[peer], self.group)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
        ]
        with communicating():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            with communicating():
                for request in requests:
                    request.wait()

        return wait


@dataclass(frozen=True)
class Mesh:
    """The ring cuts the sequence first, and each of its ranks is a Ulysses group that cuts its part again."""

    ring: Axis = Axis()
    ulysses: Axis = Axis()

    @property
    def size(self) -> int:
        return self.ring.size * self.ulysses.size

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[list[int]]]:
        """By ring rank, and then by Ulysses rank."""
        row = [number for own in self.ulysses.gather_numbers(numbers) for number in own]
        width = len(numbers)
        return [[each[at : at + width] for at in range(0, len(each), width)] for each in self.ring.gather_numbers(row)]

    def gather_objects(self, value: object) -> dict[int, Any]:
        """By global rank."""
        found = {dist.get_rank(): value}
        for axis in (self.ulysses, self.ring):
            found = {rank: each for part in axis.gather_objects(found) for rank, each in part.items()}
        return {rank: found[rank] for rank in sorted(found)}

    def summed(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Over all ranks. Gradients are summed too."""

        def total(parts: Sequence[Tensor]) -> Sequence[Tensor]:
            copies = [each.clone(memory_format=torch.contiguous_format) for each in parts]
            with communicating():
                for axis in (self.ulysses, self.ring):
                    for copy in copies if axis.size > 1 else ():
                        dist.all_reduce(copy, group=axis.group)
            return copies

        return linear(total, total, *tensors)


def linear(function: Linear, adjoint: Linear, *tensors: Tensor) -> Sequence[Tensor]:
    """A linear collective as one node of autograd, so that all ranks run its backward pass, in one order."""
    results: Sequence[Tensor] = _Linear.apply(function, adjoint, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Linear, adjoint: Linear, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.adjoint = function, adjoint
        return tuple(function(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # The adjoint is linear too, which gives derivatives of any order.
        return None, None, *_Linear.apply(ctx.adjoint, ctx.function, *grads)  # type: ignore[no-untyped-call]
