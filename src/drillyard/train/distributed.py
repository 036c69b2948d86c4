"""The processes that train one model together. For a process that is alone, it does nothing."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import pairwise
from math import ceil
from typing import TypeVar

import torch
from accelerate import PartialState
from torch import distributed

Value = TypeVar("Value")

#: One process may wait this long for another's slow tools, or for its vLLM to start.
PATIENCE = timedelta(hours=1)

#: Carries Python's objects, and waits. In NCCL a process waits by spinning on its GPU, which vLLM
#: may need meanwhile for the others' rollouts.
_over_host: distributed.ProcessGroup | None = None


def join(device: str) -> None:
    """Joins the processes that the launcher started with this one."""
    global _over_host
    if os.environ.get("WORLD_SIZE", "1") != "1" and _over_host is None:
        PartialState(cpu=device == "cpu", timeout=PATIENCE)
        _over_host = distributed.new_group(backend="gloo", timeout=PATIENCE)


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def local_size() -> int:
    """The number of processes on this machine. Their ranks follow one another."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", size())) if size() > 1 else 1


def is_rank_zero() -> bool:
    return rank() == 0


def on_rank_zero(value: Value) -> Value | None:
    return value if is_rank_zero() else None


def own_share(values: Sequence[Value]) -> list[Value]:
    """This process's even stretch. Neighbours stay together, as they may share a prompt."""
    start = ceil(len(values) * rank() / size())
    stop = ceil(len(values) * (rank() + 1) / size())
    return list(values[start:stop])


def balanced(alone: Sequence[int], following: Sequence[int], count: int) -> list[range]:
    """Cuts a sequence into that many stretches, so that the dearest is as cheap as it can be.

    A member costs `alone` at the start of a stretch, and `following` after the member before it.
    """
    if not alone:
        return [range(0)] * count

    def starts_within(limit: int) -> list[int]:
        starts = [0]
        cost = alone[0]
        for index in range(1, len(alone)):
            cost += following[index]
            if cost > limit:
                starts.append(index)
                cost = alone[index]
        return starts

    limits = range(max(alone), sum(alone) + 1)
    least = bisect_left(limits, True, key=lambda limit: len(starts_within(limit)) <= count)
    starts = starts_within(limits[least])
    bounds = starts + [len(alone)] * (count + 1 - len(starts))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def gather(values: Iterable[Value]) -> list[Value]:
    """Every process's values, in the order of their ranks. It waits for all of them."""
    if size() == 1:
        return list(values)
    parts: list[list[Value]] = [[] for _ in range(size())]
    distributed.all_gather_object(parts, list(values), _over_host)
    return [value for part in parts for value in part]


def from_team(value: Value, team: int) -> list[Value]:
    """The values of the processes in this one's team. Each run of that many is a team."""
    first = rank() - rank() % team
    return gather([value])[first : first + team]


def from_leader(value: Value, team: int) -> Value:
    """The value of the first process in this one's team."""
    return from_team(value, team)[0]


def broadcast(tensor: torch.Tensor) -> None:
    """Fills every process's tensor with the first one's values."""
    if size() > 1:
        distributed.broadcast(tensor, 0)


def barrier() -> None:
    gather(())


def sum_gradients(
    gradients: Iterable[torch.Tensor], group: distributed.ProcessGroup | None = None
) -> None:
    """Sums gradients over a group of processes; by default, over all.

    DistributedDataParallel would need as many backward passes in one process as in the next.
    """
    if size() == 1:
        return
    sums = [distributed.all_reduce(gradient, group=group, async_op=True) for gradient in gradients]
    for pending in sums:
        pending.wait()
