"""Whitening what an adapter reads, so that it learns from what tells prompts apart.

A pretrained layer's inputs have most of their energy in a few directions that all tokens share.
Random first factors see little else. So they are scaled, in each direction, by the inverse root of
its energy on the task's own turns. The second factors are still zero, so no output changes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from drillyard.core.seeds import derive_seed
from drillyard.engine.trie import Tokens, Trie
from drillyard.envs.rollout.environment_task import legal_script
from drillyard.envs.rollout.policy import ScriptedPolicy
from drillyard.envs.task import jobs_for
from drillyard.train import distributed
from drillyard.train.batch_sampler import TrainingTask, shares_of
from drillyard.train.learner import TRAINED, Learner
from drillyard.train.sharding import own_part, whole

#: So many of a layer's strongest directions are told apart. The others count as equally weak.
DIRECTIONS = 256
#: It is added to each direction's energy, in units of the mean, so that noise is not amplified.
DAMPING = 0.1
#: The measuring takes the first, middle and last turns of so many episodes, or fewer if the model
#: has then read so many tokens.
MOST_EPISODES = 16
MOST_TOKENS = 8192


class Moments:
    """The second moments of a layer's inputs, as a Nyström sketch. All would not fit in memory."""

    def __init__(self, probes_ik: Tensor) -> None:
        self._probes_ik = probes_ik
        self._sketch_ik = torch.zeros_like(probes_ik)
        self._energy = probes_ik.new_zeros(())

    def add(self, inputs_ni: Tensor) -> None:
        self._sketch_ik.addmm_(inputs_ni.T, inputs_ni @ self._probes_ik)
        self._energy += inputs_ni.square().sum()

    def whitened(self, factor_ri: Tensor) -> Tensor:
        """A random factor as if it read whitened inputs of the same energy."""
        if not 0 < self._energy < torch.inf:
            return factor_ri
        directions_ik, energies_k, rest = self._spectrum
        width, others = len(directions_ik), len(directions_ik) - len(energies_k)
        scales_k, scale = (energies_k + DAMPING).rsqrt(), (rest + DAMPING).rsqrt()
        kept = (energies_k * scales_k**2).sum() + others * rest * scale**2
        along_rk = factor_ri @ directions_ik * (scales_k - scale)
        return (factor_ri * scale + along_rk @ directions_ik.T) * (width / kept).sqrt()

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor, Tensor]:
        """The strongest directions, their energies and that of any other, in units of the mean."""
        width = len(self._sketch_ik)
        sketch_ik = self._sketch_ik * width / self._energy
        values_k, vectors_kk = torch.linalg.eigh(self._probes_ik.T @ sketch_ik)
        root_ik = sketch_ik @ vectors_kk / values_k.clamp(min=1e-5 * values_k[-1]).sqrt()
        directions_ik, spreads_k, _ = torch.linalg.svd(root_ik, full_matrices=False)
        rest = (1 - spreads_k.square().sum() / width).clamp(min=0)
        return directions_ik, spreads_k.square() + rest, rest


@torch.no_grad()
def whiten(learner: Learner, tasks: Sequence[TrainingTask]) -> None:
    """Whitens an adapter, unless it has learnt something already. Every process must call it."""
    layers = [
        layer
        for layer in learner.engine.model.modules()
        if isinstance(layer, lora.LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear)
    ]
    if not layers or any(whole(layer.lora_B[TRAINED].weight).any() for layer in layers):
        return
    sequences = distributed.from_leader(list(_sequences(learner, tasks)), distributed.size())
    moments = _Recorder(learner).measure(layers, sequences)
    while moments:  # Each is freed once it is used.
        layer, own = moments.popitem()
        weight = layer.lora_A[TRAINED].weight
        whitened_ri = own.whitened(whole(weight).float())
        distributed.broadcast(whitened_ri)  # Rounding may give another process a different one.
        weight.copy_(own_part(whitened_ri, weight))


def _sequences(learner: Learner, tasks: Sequence[TrainingTask]) -> Iterator[Tokens]:
    """Prompts with their answers, from legal play that calls no reward and asks no expert."""
    seed, limit = derive_seed(learner.settings.seed, "whitening"), learner.chat.context_limit
    tokens = 0
    for number in range(1, MOST_EPISODES + 1):
        [share] = shares_of(tasks, 1, seed, number)
        policy = ScriptedPolicy(legal_script(share.task.env))
        [episode] = share.task.play(jobs_for(share.choose(), seed), policy, scored=False)
        turns = episode.transitions
        for place in sorted({0, len(turns) // 2, len(turns) - 1} if turns else ()):
            row = learner.chat.demonstration(turns[place].turn, turns[place].answer.text)
            sequence = (row.context + row.sampled)[:limit]
            yield sequence
            tokens += len(sequence)
        if tokens >= MOST_TOKENS:
            return


class _Recorder:
    def __init__(self, learner: Learner) -> None:
        self._engine = learner.engine
        self._generator = torch.Generator().manual_seed(learner.settings.seed)
        self._probes: dict[int, Tensor] = {}
        self._moments: dict[Any, Moments] = {}
        #: The latest inputs with their moments, which layers that read the same inputs share.
        self._latest: tuple[Tensor, Moments] | None = None
        self._fresh_tokens = 0

    def measure(self, layers: Sequence[Any], sequences: Sequence[Tokens]) -> dict[Any, Moments]:
        engine, trie = self._engine, Trie()
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._record))
            for sequence in sequences:
                # A shared beginning counts once. The very first token is an outlier in most models.
                self._fresh_tokens = min(len(trie.add(sequence).tokens), len(sequence) - 1)
                if self._fresh_tokens:
                    ids_1l = torch.tensor([sequence], device=engine.device)
                    with engine.precision():
                        engine.network(input_ids=ids_1l, use_cache=False, logits_to_keep=1)
        return self._moments

    def _record(self, layer: Any, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0]
        if self._latest and self._latest[0] is inputs:
            self._moments.setdefault(layer, self._latest[1])
            return
        if layer not in self._moments:
            self._moments[layer] = Moments(self._probes_for(inputs.shape[-1]))
        self._latest = inputs, self._moments[layer]
        with torch.autocast(inputs.device.type, enabled=False):
            self._moments[layer].add(inputs.flatten(end_dim=-2)[-self._fresh_tokens :].float())

    def _probes_for(self, width: int) -> Tensor:
        if width not in self._probes:
            drawn_ik = torch.randn(width, min(width, DIRECTIONS), generator=self._generator)
            self._probes[width] = torch.linalg.qr(drawn_ik).Q.to(self._engine.device)
        return self._probes[width]
