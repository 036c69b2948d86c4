"""Recording a step's kernels as a CUDA graph, which the host then launches all at once."""

import textwrap
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drillyard.core.progress import say

#: Reads and writes tensors whose shapes and addresses never change, and returns the logits.
Step = Callable[[], Tensor]

_NEEDING_THE_HOST = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount")
_NEEDING_THE_HOST_BY_PREFIX = ("unique", "_unique")


class Graphs:
    """Whether a model's steps can be graphs. After one failure none is tried again."""

    def __init__(self, *, usable: bool) -> None:
        self.usable = usable
        self._inspected = False

    def record(self, step: Step) -> tuple[Tensor, Step | None]:
        """Takes the step. It returns the logits, and a replay if one could be recorded."""
        # A recording that meets a wait for the device can spoil the process, so that is looked for.
        inspector = _Inspector()  # type: ignore[no-untyped-call]
        with nullcontext() if self._inspected else inspector:
            logits_nv = warm_up(step)
        self._inspected = True
        if inspector.obstacle:
            self._give_up(f"the model needs the host within a pass ({inspector.obstacle})")
            return logits_nv, None
        try:
            return logits_nv, capture(step)
        except RuntimeError as failure:
            self._give_up(f"none can be recorded ({textwrap.shorten(str(failure), 200)})")
            return logits_nv, None

    def compare(self, step: Step, replay: Step) -> Tensor:
        """Takes the step both ways, and gives up unless they agree. It returns the plain logits."""
        replayed_nv = replay()
        logits_nv = step()  # It comes last, so that its keys and values stay.
        rounding = max(1e-4, 4 * torch.finfo(logits_nv.dtype).eps)
        error = (replayed_nv - logits_nv).abs().max()
        if not error <= rounding * logits_nv.abs().max():
            self._give_up(f"a replay's logits are off by {error.item():.2g}")
        return logits_nv

    def _give_up(self, reason: str) -> None:
        self.usable = False
        say(f"  Sampling without CUDA graphs, since {reason}.")


def warm_up(step: Step) -> Tensor:
    """Takes the step on the recording's stream, where libraries then set up their workspaces."""
    stream, main = _side_stream(torch.cuda.current_device()), torch.cuda.current_stream()
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        logits_nv = step()
    main.wait_stream(stream)
    logits_nv.record_stream(main)
    return logits_nv


def capture(step: Step) -> Step:
    """A function that runs the step's kernels again, into the same tensor."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    # The outer context brings the main stream back even if the recording cannot be ended.
    with (
        torch.cuda.stream(stream),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        logits_nv = step()

    def replay() -> Tensor:
        graph.replay()
        return logits_nv

    return replay


@cache
def _side_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


class _Inspector(TorchDispatchMode):
    """Notes an operator whose result the host waits for, or that copies from or to the host."""

    obstacle: str | None = None

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        devices = {tensor.device for tensor in (*given, *made) if tensor.ndim}
        by_mask = name == "index" and any(tensor.dtype == torch.bool for tensor in given[1:])
        waits = name in _NEEDING_THE_HOST or name.startswith(_NEEDING_THE_HOST_BY_PREFIX)
        if waits or by_mask or len(devices) > 1:
            self.obstacle = name
        return result
