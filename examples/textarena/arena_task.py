"""Any one-player game of TextArena, through Drillyard's own protocol. pip install textarena"""

import random
import re
from importlib.metadata import version

import textarena

from drillyard.envs import Environment, Episode, Outcome, Scripts, Turn, Verdict


class Match(Episode):
    def __init__(self, name, seed):
        self.game, self.done = textarena.make(name), False
        self.game.reset(num_players=1, seed=seed)
        # Games draw from Python's global generator, and many are played at once: each keeps its own state.
        self.chance = random.getstate()
        self.seen = self.game.get_observation()[1]

    def turn(self):
        return None if self.done else Turn(messages=[{"role": "user", "content": self.seen}])

    def act(self, text):
        random.setstate(self.chance)
        errors = self.game.state.error_count
        # The game would pick a move out of any text; an answer here is one move and nothing else.
        self.done, _ = self.game.step(text if re.fullmatch(r"\s*\[[^][]*]\s*", text) else "")
        self.chance, self.seen = random.getstate(), self.game.get_observation()[1]
        return Verdict(self.game.state.error_count <= errors and not self.game.state.game_info[0]["invalid_move"])

    def forfeit(self):
        self.done = True
        return True

    def outcome(self):
        rewards, about = self.game.close()
        progress = rewards[0] if rewards else 0.0
        # The game pays for progress even where an invalid move ended it.
        return Outcome({"agent": {"progress": progress, "invalid": -1.0 if about[0]["invalid_move"] else 0.0}})


class Arena(Environment):
    class Options(Environment.Options):
        game: str
        #: Well-formed moves, for the warm start and as the baseline of random play.
        moves: list[str]

    version = version("textarena")

    def scenario(self, episode, difficulty, span, rng):
        return {"seed": rng.getrandbits(31)}

    def start(self, scenario):
        return Match(self.options.game, scenario.payload["seed"])

    def scripts(self):
        return Scripts(legal=lambda turn, rng: rng.choice(self.options.moves))
