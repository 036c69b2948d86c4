"""A local model under evaluation."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from drillyard.core.recipe.decoding import DecodingSettings
from drillyard.core.recipe.training import ComputeSettings, TrainSettings, VllmSettings
from drillyard.core.rows import TokenRow
from drillyard.core.scenario import Scenario
from drillyard.envs.adapters.rewarded_env import load_reward_models
from drillyard.envs.task import Trajectory, Watcher
from drillyard.release.evaluation.as_served import AsServed
from drillyard.release.evaluation.player import Player
from drillyard.storage.keys import Identified
from drillyard.storage.records.decoding import ServedDecoding

if TYPE_CHECKING:
    from drillyard.engine.base import Engine
    from drillyard.engine.chat import Chat
    from drillyard.engine.models.hardware import Hardware
    from drillyard.engine.policy import ModelPolicy
    from drillyard.engine.sampler import Sampler

#: A model's folder, and the trained weights for it if there are any.
ModelFolders = tuple[Path, Path | None]


class Serving(NamedTuple):
    """How a published model is served."""

    decoding: ServedDecoding
    as_served: AsServed


@dataclass(frozen=True, eq=False)
class ModelPlayer(Player):
    """A local model. It is never quantised, since that would hand the gate a weakened base."""

    model: Identified[ModelFolders]
    decoding: DecodingSettings
    max_new_tokens: int
    #: These two are the run's, so that a candidate and its rivals have the same sampler.
    compute: ComputeSettings
    vllm: VllmSettings | None
    serving: Identified[Serving] | None = None
    #: By default it plays greedily, beside scripted seats.
    temperature: float = 0.0
    every_seat: bool = False

    @property
    def uses_grammar(self) -> bool:
        return self.decoding.grammar

    @property
    def train(self) -> TrainSettings:
        """The training settings that sampling reads, with which it is a `SamplingSettings`."""
        return TrainSettings(max_new_tokens=self.max_new_tokens, vllm=self.vllm)

    @cached_property
    def chat(self) -> "Chat":
        from drillyard.engine.chat import Chat

        folder, _ = self.model.value
        return Chat(folder, self.decoding)

    @cached_property
    def engine(self) -> "Engine":
        from drillyard.engine.models.loading import load_for_play
        from drillyard.engine.selection import build_engine

        folder, weights = self.model.value
        model = load_for_play(folder, self._hardware(), weights)
        return build_engine(model, self.chat, self.compute)

    def policy(self, grammar: bool) -> "ModelPolicy":
        return self._policy(self._sampler, grammar, self.temperature)

    def engine_policy(self, temperature: float) -> "ModelPolicy":
        """Its policy on the built-in engine, for answers that the same engine will score."""
        return self._policy(self.engine, self.uses_grammar, temperature)

    def play(
        self, scenarios: Sequence[Scenario], grammar: bool, watch: Watcher
    ) -> list[Trajectory]:
        task = self.setup.task.value
        try:
            return self.policy(grammar).play(
                task, scenarios, seed=self.setup.seed, every_seat=self.every_seat, watch=watch
            )
        except BaseException:
            with self._vllm_server:  # A failure ends the server instead of putting it to sleep.
                raise

    def sampler_name(self) -> str:
        return self._sampler.name

    def release(self) -> None:
        self._vllm_server.close()
        self._free_answers.clear()
        self.__dict__.pop("_sampler", None)
        if self.__dict__.pop("engine", None):
            from drillyard.engine.models.hardware import release_memory

            release_memory()

    def _policy(self, sampler: "Sampler", grammar: bool, temperature: float) -> "ModelPolicy":
        from drillyard.engine.policy import ModelPolicy

        # Cached keys differ by rounding from fresh ones, and no play may depend on an earlier one.
        sampler.reset_cache()
        policy = ModelPolicy(sampler, self.chat, self.max_new_tokens, grammar, temperature)
        if not temperature:
            policy = replace(policy, free_answers=self._free_answers)
        if self.serving:
            policy = replace(policy, prompts_must_fit=False, as_served=self.serving.value.as_served)
        return policy

    def _hardware(self) -> "Hardware":
        from drillyard.engine.models.hardware import served_hardware

        folder, _ = self.model.value
        decoding = self.serving.value.decoding if self.serving else None
        return served_hardware(folder, self.compute, decoding)

    @cached_property
    def _sampler(self) -> "Sampler":
        from drillyard.engine.vllm.launching import playing_with_vllm

        load_reward_models(self.setup.task.value.env, training=False)
        vllm = playing_with_vllm(self, self._hardware(), self.chat, *self.model.value)
        return self._vllm_server.enter_context(vllm) or self.engine

    @cached_property
    def _vllm_server(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def _free_answers(self) -> dict[Hashable, TokenRow]:
        """Its greedy answers without the grammar, which most answers under the grammar repeat."""
        return {}
