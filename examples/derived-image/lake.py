"""Gymnasium's FrozenLake as a task. Gymnasium is not in Drillyard's image, so the Dockerfile here adds it."""

import json
from collections.abc import Mapping
from random import Random
from typing import Any

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from drillyard.envs import Environment, Episode, Outcome, Scenario, Scripts, Span, Turn, Verdict

SIZE = 6
MAX_MOVES = 20
# In the order of Gymnasium's action numbers.
MOVES = ("left", "down", "right", "up")
ACTIONS = [json.dumps({"move": move}) for move in MOVES]
SCHEMA = {
    "type": "object",
    "properties": {"move": {"enum": list(MOVES)}},
    "required": ["move"],
    "additionalProperties": False,
}
RULES = 'You are @. Reach G over the frozen cells F and S, and avoid the holes H. Answer like {"move": "down"}.'


class Crossing(Episode):
    def __init__(self, rows: list[str]) -> None:
        self.lake = FrozenLakeEnv(desc=rows, is_slippery=False)
        self.cells = "".join(rows)
        self.cell, _ = self.lake.reset(seed=0)
        self.moves = self.invalid = 0

    def turn(self) -> Turn | None:
        if self.cells[self.cell] in "GH" or self.moves == MAX_MOVES:
            return None
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": self.render()}]
        return Turn(messages=messages, schema=SCHEMA, index=self.moves, view=(self.lake.P, self.cell))

    def render(self) -> str:
        cells = f"{self.cells[: self.cell]}@{self.cells[self.cell + 1 :]}"
        return "\n".join(" ".join(cells[start : start + SIZE]) for start in range(0, len(cells), SIZE))

    def act(self, text: str) -> Verdict:
        self.moves += 1
        try:
            action = MOVES.index(json.loads(text)["move"])
        except (ValueError, KeyError, TypeError, RecursionError):
            self.invalid += 1
            return Verdict(False, "That is no move.")
        self.cell = self.lake.step(action)[0]
        return Verdict(True)

    def outcome(self) -> Outcome:
        progress = sum(divmod(self.cell, SIZE)) / (2 * SIZE - 2)
        arrived = self.cells[self.cell] == "G"
        return Outcome({"agent": {"goal": float(arrived), "progress": progress / 2, "invalid": -0.1 * self.invalid}})


def shortest_way(turn: Turn, rng: Random) -> str:
    transitions, start = turn.view
    queue, first_action = [start], {start: None}
    for cell in queue:
        for action, [(_, reached, reward, _)] in transitions[cell].items():
            if reached not in first_action:
                first_action[reached] = first_action[cell] or ACTIONS[action]
                queue.append(reached)
            if reward:
                return first_action[reached]
    raise AssertionError("Gymnasium draws only lakes that can be crossed.")


class Lake(Environment):
    """Cross a frozen lake."""

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        return {"rows": generate_random_map(SIZE, seed=int(episode))}

    def start(self, scenario: Scenario) -> Episode:
        return Crossing(scenario.payload["rows"])

    def action_schema(self) -> Mapping[str, Any]:
        return SCHEMA

    def scripts(self) -> Scripts:
        return Scripts(
            expert=shortest_way,
            legal=lambda turn, rng: rng.choice(ACTIONS),
            bad=lambda turn, rng: ACTIONS[MOVES.index("up")],
            blind={"down_or_right": lambda turn, rng: rng.choice(ACTIONS[1:3])},
        )
