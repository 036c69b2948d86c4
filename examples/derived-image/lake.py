"""Gymnasium's FrozenLake as a task. Gymnasium is not in Drillyard's image, so the Dockerfile here adds it."""

import json
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from drillyard.envs import Environment, Episode, Outcome, Scenario, Scripts, Span, Turn, Verdict

SIZE = 6
MAX_MOVES = 14
# In the order of Gymnasium's action numbers.
MOVES = ("left", "down", "right", "up")
ACTIONS = [json.dumps({"move": move}) for move in MOVES]
SCHEMA = {
    "type": "object",
    "properties": {"move": {"enum": list(MOVES)}},
    "required": ["move"],
    "additionalProperties": False,
}
RULES = 'Cross the ice to the goal at the bottom right, and avoid the holes. Answer like {"move": "down"}.'
CELLS = {"S": "ice", "F": "ice", "H": "hole", "G": "goal"}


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
        """In words, since a small model cannot read a grid."""
        reached = [self.lake.P[self.cell][action][0][1] for action in range(len(MOVES))]
        sights = ["edge" if cell == self.cell else CELLS[self.cells[cell]] for cell in reached]
        return "\n".join(f"{move}: {sight}" for move, sight in zip(MOVES, sights, strict=True))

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

    def episodes(self, difficulty: str, rng: Random) -> Iterator[str]:
        """Named by their maps, so that no lake is both trained on and held out."""
        while True:
            yield "-".join(generate_random_map(SIZE, p=0.7, seed=rng.getrandbits(31)))

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        return {"rows": episode.split("-")}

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
