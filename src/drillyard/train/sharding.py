"""A model that FSDP2 splits over one machine's processes. Further machines each hold a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from drillyard.core.rows import TokenRow
from drillyard.engine.base import Engine
from drillyard.engine.models.hardware import Hardware
from drillyard.train import distributed

#: The folder of a checkpoint that holds a file from each process.
SHARDS = "shards"
#: The smallest pass that goes through every layer.
FILLER = TokenRow((0,), (0,))


class Shards:
    """The machines and processes that share a model, and what they must do together."""

    def __init__(self, hardware: Hardware) -> None:
        self.count = distributed.local_size()
        self._dtype = hardware.dtype
        machines = distributed.size() // self.count
        self._mesh = init_device_mesh(
            hardware.device, (machines, self.count), mesh_dim_names=("copy", "shard")
        )
        for group in self._mesh.get_all_groups():  # They do not inherit the default group's.
            group.set_timeout(distributed.PATIENCE)

    def split(self, model: Any, dtype: torch.dtype | None = None) -> None:
        """Moves a model to the GPUs a layer at a time, so that none holds all in that `dtype`."""
        network = model.get_base_model() if isinstance(model, PeftModel) else model
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        layers = [
            module
            for module in network.get_decoder().modules()
            if type(module).__name__ in network._no_split_modules
        ]
        for module in (*layers, network):
            for parameter in module.parameters():
                if dtype and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(dtype)
            fully_shard(
                module, mesh=self._mesh["shard"], mp_policy=precision, reshard_after_forward=True
            )

    @contextmanager
    def in_step(self, engine: Engine) -> Iterator[None]:
        """Lets the processes make unequal numbers of passes without gradients.

        A pass needs every process's part of each layer, so one that is done makes idle passes.
        """

        def announce(*_: object) -> None:
            self.most(1)

        with engine.network.register_forward_pre_hook(announce, prepend=True):
            yield
        while self.most(0):
            engine.score_all([FILLER])

    def most(self, number: int) -> int:
        """The largest of the numbers that this machine's processes bring."""
        numbers = torch.tensor(number, device=self._mesh.device_type)
        torch.distributed.all_reduce(
            numbers, torch.distributed.ReduceOp.MAX, self._mesh.get_group("shard")
        )
        return int(numbers)

    def sum_gradients(self, parameters: list[Any]) -> None:
        """FSDP2 has averaged them within the machine."""
        gradients = [parameter.grad.to_local().mul_(self.count) for parameter in parameters]
        distributed.sum_gradients(gradients, self._mesh.get_group("copy"))

    def save_checkpoint(self, model: Any, optimizer: Any, folder: Path) -> None:
        """The first machine's processes each write their part, into the first process's folder."""
        folder = distributed.from_leader(folder, self.count)
        state = _state(model, optimizer)
        if distributed.rank() < self.count:
            save(state, checkpoint_id=folder / SHARDS, process_group=self._mesh.get_group("shard"))


def is_sharded(checkpoint: Path) -> bool:
    return (checkpoint / SHARDS).is_dir()


def load_checkpoint(model: Any, optimizer: Any, folder: Path) -> None:
    """Loads a sharded checkpoint into any number of processes. Each reads the parts it holds."""
    state = _state(model, optimizer)
    load(state, checkpoint_id=folder / SHARDS, no_dist=True)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every process of the machine must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor, weight: Tensor) -> Tensor:
    """A tensor that every process has whole, sharded as that weight is."""
    if not isinstance(weight, DTensor):
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def _state(model: Any, optimizer: Any) -> dict[str, Any]:
    weights = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    return {"weights": weights, "optimizer": get_optimizer_state_dict(model, optimizer)}
