"""The benchmark's own tasks. Neither is worth learning; each has the shape of a kind of work."""

from collections.abc import Mapping
from random import Random
from typing import Any

from drillyard.envs import Environment, Episode, Outcome, Scenario, Span, Turn, Verdict

GOODS = ("lamp", "kettle", "drill", "tent", "mirror", "printer", "jacket", "router", "chair")
PLACES = ("harbour", "desert", "library", "glacier", "market", "forest", "station", "island")


class Warehouse:
    """For TRL's environment_factory, which Drillyard runs unchanged."""

    def reset(self, seed: int, **_: Any) -> str:
        rng = Random(seed)
        self._shelves = [(good, rng.randint(1, 99)) for good in rng.sample(GOODS, len(GOODS))]
        self._wanted, self._found = rng.choice(GOODS), 0
        return f" Order {seed} needs a {self._wanted}."

    def look(self, shelf: int) -> str:
        """See what a shelf holds.

        Args:
            shelf: Its number, from 1 to 9.
        """
        good, count = self._shelves[shelf - 1]
        self._found += count if good == self._wanted else 1
        return f"Shelf {shelf} holds {count} of: {good}."

    def get_reward(self) -> float:
        return float(self._found)


class Story(Episode):
    def __init__(self, prompt: str) -> None:
        self._prompt, self._text = prompt, None

    def turn(self) -> Turn | None:
        # An empty system message keeps the template from adding a shared one.
        messages = [{"role": "system", "content": ""}, {"role": "user", "content": self._prompt}]
        return Turn(messages=messages) if self._text is None else None

    def act(self, text: str) -> Verdict:
        self._text = text
        return Verdict(True)

    def outcome(self) -> Outcome:
        return Outcome({"agent": {"words": len(set(self._text.split()))}})


class Stories(Environment):
    """Short prompts that share almost nothing, and long free answers."""

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        return {"prompt": f"{rng.choice(GOODS).title()} and {rng.choice(PLACES)}: write a long story."}

    def start(self, scenario: Scenario) -> Episode:
        return Story(scenario.payload["prompt"])


class Letters(Stories):
    """Prompts of about 160 tokens that differ from their first word on, and free answers."""

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        orders = [
            f"{rng.choice(GOODS).title()} number {rng.randint(100, 999)} reached the {rng.choice(PLACES)} "
            f"{rng.randint(2, 9)} days late."
            for _ in range(9)
        ]
        return {"prompt": " ".join([*orders, "Write to the customer about these orders."])}
