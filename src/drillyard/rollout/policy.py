"""Whatever answers turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Protocol

from drillyard.envs import Environment, Script, Scripts, Turn
from drillyard.rollout.trajectory import Answer, Exchange

BLIND_PREFIX = "blind:"


@dataclass(frozen=True)
class Request:
    turn: Turn
    seed: int
    history: Sequence[Exchange] = ()


class Policy(Protocol):
    def answer(self, requests: Sequence[Request]) -> list[Answer]: ...


@dataclass(frozen=True)
class ScriptedPolicy:
    script: Script
    blind: bool = False

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        return [Answer(self.script(self._shown(request.turn), Random(request.seed))) for request in requests]

    def _shown(self, turn: Turn) -> Turn:
        return replace(turn, messages=(), view=None) if self.blind else turn


def scripted_policies(scripts: Scripts) -> dict[str, ScriptedPolicy]:
    """Every scripted policy of an environment, under the name that commands and reports use."""
    sighted = {"expert": scripts.expert, "bad": scripts.bad, **scripts.baselines, "random": scripts.legal}
    policies = {name: ScriptedPolicy(script) for name, script in sighted.items() if script}
    return policies | {BLIND_PREFIX + name: ScriptedPolicy(script, True) for name, script in scripts.blind.items()}


def blind_by_role(env: Environment, names: Mapping[str, str]) -> ScriptedPolicy:
    """Plays each role with the blind policy named for it."""
    policies = scripted_policies(env.scripts())
    return ScriptedPolicy(lambda turn, rng: policies[names[env.seats[turn.seat]]].script(turn, rng), blind=True)
