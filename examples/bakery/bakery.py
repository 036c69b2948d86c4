"""A bakery whose only script is a rule of thumb, so a model can do better than by imitating it.

Each morning the model chooses how many trays to bake. The shop has always baked what it sold a week ago. Nobody has
written down what the weather does to demand: only the day's profit shows it.
"""

import calendar
import json
from collections.abc import Mapping
from random import Random
from typing import Any

from drillyard.envs import Environment, Episode, Outcome, Scenario, Scripts, Span, Turn, Verdict

TRAYS = range(10)
PRICE, COST = 2, 1
#: Hidden: the trays that each kind of weather adds to the demand.
WEATHER = {"snow": -2, "rain": -1, "cloud": 0, "sun": 1}
RULES = "Choose how many trays of bread to bake today. Unsold bread is thrown away. Answer in JSON with trays."
SCHEMA = {
    "type": "object",
    "properties": {"trays": {"enum": list(TRAYS)}},
    "required": ["trays"],
    "additionalProperties": False,
}


def bake(trays: int) -> str:
    return json.dumps({"trays": trays})


class Day(Episode):
    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.facts = facts
        self.rewards: dict[str, float] = {}

    def turn(self) -> Turn | None:
        if self.rewards:
            return None
        news = "Sold a week ago: {sold}\nToday, {date}: {weather}, {wind} km/h of wind".format_map(self.facts)
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": news}]
        return Turn(messages=messages, schema=SCHEMA, view=self.facts["sold"])

    def act(self, text: str) -> Verdict:
        trays = next((trays for trays in TRAYS if bake(trays) == text.strip()), None)
        if trays is None:
            self.rewards = {"invalid": -COST * len(TRAYS)}
            return Verdict(False, f"answer like {bake(4)}")
        self.rewards = {"profit": PRICE * min(trays, self.facts["demand"]) - COST * trays}
        return Verdict(True)

    def outcome(self) -> Outcome:
        return Outcome({"agent": self.rewards})


class Bakery(Environment):
    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        sold, weather = rng.randint(1, 9), rng.choice(list(WEATHER))
        demand = max(0, round(rng.gauss(sold + WEATHER[weather], 0.4)))
        date = f"{rng.randint(1, 28)} {calendar.month_name[rng.randint(1, 12)]}"
        return {"sold": sold, "weather": weather, "date": date, "wind": rng.randrange(60), "demand": demand}

    def start(self, scenario: Scenario) -> Day:
        return Day(scenario.payload)

    def action_schema(self) -> Mapping[str, Any]:
        return SCHEMA

    def scripts(self) -> Scripts:
        return Scripts(expert=lambda turn, rng: bake(turn.view), legal=lambda turn, rng: bake(rng.choice(TRAYS)))
