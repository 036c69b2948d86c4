"""Any generated task of reasoning-gym, through Drillyard's own protocol. pip install reasoning-gym"""

from importlib.metadata import version

import reasoning_gym

from drillyard.envs import Environment, Episode, Outcome, Scripts, Turn, Verdict

INSTRUCTION = {"role": "system", "content": "Give the final answer and nothing else."}


class Problem(Episode):
    def __init__(self, dataset):
        self.dataset, self.entry, self.answer = dataset, dataset[0], None

    def turn(self):
        messages = [INSTRUCTION, {"role": "user", "content": self.entry["question"]}]
        return Turn(messages=messages, view=self.entry["answer"]) if self.answer is None else None

    def act(self, text):
        self.answer = text.strip()
        return Verdict(bool(self.answer))

    def outcome(self):
        score = self.dataset.score_answer(self.answer, self.entry)
        return Outcome({"agent": {"score": score}}, {"solved": float(score == 1)})


class Gym(Environment):
    class Options(Environment.Options):
        task: str
        config: dict = {}

    version = version("reasoning-gym")

    def scenario(self, episode, difficulty, span, rng):
        return {"seed": rng.getrandbits(31)}

    def start(self, scenario):
        task, config = self.options.task, self.options.config
        return Problem(reasoning_gym.create_dataset(task, size=1, seed=scenario.payload["seed"], **config))

    def scripts(self):
        return Scripts(expert=lambda turn, rng: turn.view)
