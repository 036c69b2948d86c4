"""The processes that train one model together. Each plays its share of a step; alone, all of this is a no-op."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from accelerate.utils import gather_object
from torch import distributed

Item = TypeVar("Item")


def _size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_rank_zero() -> bool:
    return _size() == 1 or distributed.get_rank() == 0


def own_share(items: Sequence[Item]) -> list[Item]:
    return list(items if _size() == 1 else items[distributed.get_rank() :: _size()])


def gather(items: Iterable[Item]) -> list[Item]:
    """Every process's items, in the order of their ranks. It waits for all of them."""
    return list(items) if _size() == 1 else gather_object(list(items))


def sum_gradients(parameters: Iterable[torch.nn.Parameter]) -> None:
    """Sums the gradients over all processes.

    It is done by hand, since DistributedDataParallel would need as many backward passes in one process as in the next.
    """
    if _size() > 1:
        for pending in [distributed.all_reduce(p.grad, async_op=True) for p in parameters if p.grad is not None]:
            pending.wait()
