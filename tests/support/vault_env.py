"""A tool task of several turns: peek at a vault's code, then open the vault with it. A guess sets off the alarm."""

from drillyard.envs import Environment, Episode, Outcome, Scripts, Turn, Verdict
from drillyard.envs.actions import InvalidActionError, object_schema
from drillyard.envs.protocol import Tool
from drillyard.envs.tools import Call, call_messages, calls_schema, calls_text, parse_calls, refusal_messages

CODES = [1, 2, 3]
TOOLS = [Tool("peek", "Shows the code.", object_schema()), Tool("open", "Once.", object_schema(n={"enum": CODES}))]
MAX_CALLS, MAX_TURNS = 2, 3
SCHEMA = calls_schema(TOOLS, MAX_CALLS)
PEEK = calls_text([Call("peek", {})])


def opening(code):
    return calls_text([Call("open", {"n": code})])


class Attempt(Episode):
    def __init__(self, code):
        self.code, self.seen, self.tried, self.turns, self.invalid = code, None, [], 0, 0
        self.informed = False
        self.messages = [{"role": "system", "content": "Open the vault."}, {"role": "user", "content": "Go."}]

    def turn(self):
        if self.tried or self.turns == MAX_TURNS:
            return None
        return Turn(messages=tuple(self.messages), schema=SCHEMA, tools=TOOLS, index=self.turns, view=self.seen)

    def act(self, text):
        self.turns += 1
        self.informed = self.seen is not None
        try:
            calls = parse_calls(text, TOOLS, MAX_CALLS)
        except InvalidActionError as error:
            self.invalid += 1
            self.messages += refusal_messages(text, str(error))
            return Verdict(False, str(error))
        self.messages += call_messages(calls, [self._run(call) for call in calls])
        return Verdict(True)

    def _run(self, call):
        if call.name == "open":
            self.tried.append(call.arguments.get("n"))
            return "Tried."
        self.seen = self.code
        return "Code " + str(self.code) * 8

    def outcome(self):
        parts = {"door": 0.0, "alarm": 0.0, "invalid": -2.0 * self.invalid}
        if self.tried and self.informed:
            parts["door"] = 2.0 if self.tried[0] == self.code else -1.0
        elif self.tried:
            parts["alarm"] = -1.0
        return Outcome({"agent": parts})


class Vault(Environment):
    def scenario(self, episode, difficulty, span, rng):
        return {"code": rng.choice(CODES), "vault": episode}

    def start(self, scenario):
        return Attempt(scenario.payload["code"])

    def action_schema(self):
        return SCHEMA

    def scripts(self):
        return Scripts(
            expert=lambda turn, rng: opening(turn.view) if turn.view else PEEK,
            legal=lambda turn, rng: rng.choice([PEEK, opening(rng.choice(CODES))]),
            blind={"guess": lambda turn, rng: opening(1)},
        )
