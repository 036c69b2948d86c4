"""Copies of the weights in the layout that a CPU's kernels read, for passes of a few tokens.

oneDNN otherwise lays a matrix out anew for each product, which takes as long as multiplying a
dozen tokens by it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from drillyard.core.progress import say
from drillyard.engine.tree.stacks import Stack

#: Packing costs about what this many passes gain from it, so it waits until they have run.
PASSES_BEFORE_PACKING = 6
#: The weights of a larger model are packed only in part.
MOST_PACKED_BYTES = 1024**3
_TYPICAL_TOKENS = 16


class PackedWeights:
    """The copies hold the adapters' first factors too, so they last as long as keys and values."""

    def __init__(self) -> None:
        self.copies: dict[Stack, Tensor] = {}
        self._passes = 0
        self._checked: set[torch.Size] = set()
        self._usable = torch.backends.mkldnn.is_available()

    def clear(self) -> None:
        self.copies = {}
        self._passes = 0

    def before_pass(self, stacks: Sequence[Stack]) -> None:
        self._passes += 1
        if self._passes != PASSES_BEFORE_PACKING + 1 or not self._usable:
            return
        room = MOST_PACKED_BYTES
        try:
            for stack in stacks:
                if stack.matrix.is_cpu and stack.matrix.nbytes <= room:
                    room -= stack.matrix.nbytes
                    self.copies[stack] = self._packed(stack)
        except (AttributeError, RuntimeError) as failure:
            self._usable = False
            self.clear()
            say(f"  Sampling without packed weights: {str(failure).partition(chr(10))[0]}")

    def _packed(self, stack: Stack) -> Tensor:
        """The stack's copy. The first of each shape must give the outputs of the original."""
        matrix = stack.matrix
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_TOKENS)
        if matrix.shape not in self._checked:
            inputs_ni = matrix[:_TYPICAL_TOKENS]
            expected_no = stack.outputs(inputs_ni)
            error = (stack.outputs(inputs_ni, packed) - expected_no).abs().max()
            rounding = max(1e-4, 2 * torch.finfo(matrix.dtype).eps) * expected_no.abs().max()
            if not error <= rounding:
                raise RuntimeError(f"their products are off by {error:.2g}.")
            self._checked.add(matrix.shape)
        return packed
