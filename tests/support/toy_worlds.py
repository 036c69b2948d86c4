"""Small worlds of several turns, each of which tempts a search into one mistake."""

import json
from copy import deepcopy
from random import Random

from drillyard.envs import Environment, Episode, Outcome, Turn, Verdict


class World(Episode):
    """A conversation whose answers are words. `respond` gives the next message, or None to end."""

    words = ()
    most_turns = 4

    def __init__(self, seed):
        self.earned, self.over = 0.0, False
        self.messages = ({"role": "user", "content": self.begin(Random(seed))},)

    def turn(self):
        return None if self.over else Turn(messages=self.messages, schema={"enum": list(self.words)})

    def act(self, text):
        shown = self.respond(json.loads(text))
        self.messages += ({"role": "assistant", "content": text}, {"role": "user", "content": shown})
        self.over = shown is None or len(self.messages) > 2 * self.most_turns
        return Verdict(True)

    def outcome(self):
        return Outcome({"agent": {"earned": self.earned}})


class Corridor(World):
    """Only the far end pays, and a step to the wrong side falls off. Waiting loses nothing."""

    words = ("left", "right", "wait")
    most_turns = 14

    def begin(self, rng):
        self.place, self.sides = 0, "".join(rng.choices("lr", k=8))
        return f"{self.sides} at 0"

    def respond(self, word):
        if word != "wait" and word[0] != self.sides[self.place]:
            return None
        self.place += word != "wait"
        self.earned = float(self.place == len(self.sides))
        return None if self.earned else f"{self.sides} at {self.place}"

    def fork(self):
        return deepcopy(self)


class SilentCorridor(Corridor):
    """After the first turn, the state follows only from the history."""

    words = ("left", "right")

    def respond(self, word):
        return super().respond(word) and "click"


class Parcel(World):
    """The right door shows only on the label, which costs to read. Gossip and waiting are free, and no help."""

    doors = ("red", "green", "blue")
    words = (*doors, "gossip", "wait", "read")

    def begin(self, rng):
        self.door, self.rumour, self.noise = rng.choice(self.doors), rng.choice(self.doors), rng.randrange(10**6)
        return f"Parcel {rng.getrandbits(32)}"

    def label(self):
        return f"Label: {self.door}"

    def respond(self, word):
        if word in self.doors:
            self.earned += word == self.door
            return None
        self.earned -= 0.05 * (word == "read")
        return {"read": self.label(), "gossip": f"Rumour: {self.rumour}", "wait": self.messages[0]["content"]}[word]


class CodedParcel(Parcel):
    """The door is the label's remainder by 3, which no linear policy can read."""

    def label(self):
        return f"Label: {3 * self.noise + self.doors.index(self.door)}"


class Gamble(World):
    """A sure 0.6, or else a call of a hidden coin for 1. Only hindsight gains by the coin."""

    words = ("keep", "bet")

    def begin(self, rng):
        self.coin = rng.choice(["heads", "tails"])
        return f"Table {rng.getrandbits(32)}"

    def respond(self, word):
        if word == "bet":
            self.words = ("heads", "tails")
            return "Call it."
        self.earned = 0.6 if word == "keep" else float(word == self.coin)
        return None


class Lottery(World):
    """The hinted colour pays a little more, but every answer's pay is mostly luck."""

    words = Parcel.doors
    most_turns = 2

    def begin(self, rng):
        self.seed = rng.random()
        return self.hinted()

    def hinted(self):
        rng = Random(f"{self.seed} {self.earned}")
        self.hint = rng.choice(self.words)
        self.pay = {word: rng.gauss(0.7 * (word == self.hint), 1) for word in self.words}
        return f"{' '.join(rng.sample('abcdefghijklmnop', 6))} try {self.hint}"

    def respond(self, word):
        self.earned += self.pay[word]
        return self.hinted()


class Shelf(World):
    """Twice, the full box pays, and each box has a line of its own."""

    words = tuple({"box": number} for number in (1, 2, 3))
    most_turns = 2

    def begin(self, rng):
        self.full = rng.choices(self.words, k=3)
        return self.listed()

    def listed(self):
        lines = [f"box {word['box']}: {'full' if word == self.full[0] else 'empty'}" for word in self.words]
        return "\n".join(["Shelf", *lines])

    def act(self, text):
        if text in map(json.dumps, self.words):
            return super().act(text)
        self.earned, self.over = -1.0, True
        return Verdict(False, "name a box")

    def respond(self, word):
        self.earned += word == self.full.pop(0)
        return self.listed()


class Toy(Environment):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def scenario(self, episode, difficulty, span, rng):
        return {"seed": int(episode)}

    def start(self, scenario):
        return self.world(scenario.payload["seed"])
