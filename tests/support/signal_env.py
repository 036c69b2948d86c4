"""An environment that a tiny random model learns in seconds: repeat the number shown."""

import json

from drillyard.envs import Environment, Episode, Outcome, Scripts, Turn, Verdict

DIGITS = [1, 2, 3]
SCHEMA = {"type": "object", "properties": {"n": {"enum": DIGITS}}, "required": ["n"], "additionalProperties": False}


def answer(digit):
    return json.dumps({"n": digit})


class Round(Episode):
    def __init__(self, digit, reward):
        self.digit, self.reward, self.text = digit, reward, None

    def turn(self):
        if self.text is None:
            return Turn(messages=[{"role": "user", "content": str(self.digit) * 8}], schema=SCHEMA, view=self.digit)
        return None

    @property
    def valid(self):
        return self.text in map(answer, DIGITS)

    def act(self, text):
        self.text = text
        return Verdict(self.valid)

    def outcome(self):
        correct = self.text == answer(self.digit)
        earned = {"skill": correct, "valid": self.valid, "length": len(self.text), "nan": float("nan")}[self.reward]
        return Outcome({"agent": {"answer": float(earned), "invalid": self.valid - 1.0}}, {"correct": correct})


class Signal(Environment):
    class Options(Environment.Options):
        reward: str = "skill"

    def scenario(self, episode, difficulty, span, rng):
        return {"digit": rng.choice(DIGITS)}

    def start(self, scenario):
        return Round(scenario.payload["digit"], self.options.reward)

    def action_schema(self):
        return SCHEMA

    def scripts(self):
        return Scripts(
            expert=lambda turn, rng: answer(turn.view),
            legal=lambda turn, rng: answer(rng.choice(DIGITS)),
            bad=lambda turn, rng: answer(turn.view % 3 + 1),
            blind={f"always_{digit}": lambda turn, rng, digit=digit: answer(digit) for digit in DIGITS},
        )
