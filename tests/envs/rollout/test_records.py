import json

from drillyard.envs import Outcome, Scenario, Turn, Verdict
from drillyard.envs.rollout.records import explained_transcript
from drillyard.envs.task import Answer, Trajectory, Transition
from tests.support.tasks import answered, open_task

SAFE = '''
from typing import Literal

class Safe:
    def reset(self, **_):
        self.done = False
        return "Open it."

    def listen(self) -> str:
        """Listens to the lock."""
        return "It clicks on the left."

    def turn(self, way: Literal["left", "right"], times: int) -> str:
        """Turns the dial."""
        self.done = True
        return "It opens."

    def get_reward(self):
        return float(self.done)
'''


def test_a_transcript_has_the_system_prompt_and_the_tools_once_and_every_calls_result(tmp_path):
    env = open_task(tmp_path, {"id": "safe.py:Safe", "options": {"system_prompt": "Be quiet."}}, {"safe.py": SAFE}).env
    calls = [{"name": "listen", "arguments": {}}, {"name": "turn", "arguments": {"way": "left", "times": 2}}]
    [episode, *_] = answered(env, *map(json.dumps, calls))
    first, last = explained_transcript(episode, credit=[0.5, None])["turns"]
    assert (first["system"], first["credit"], first["results"]) == ("Be quiet.", 0.5, ["It clicks on the left."])
    assert first["tools"] == {
        "listen": "() Listens to the lock.",
        "turn": '(way: "left" | "right", times: integer) Turns the dial.',
    }
    assert last["results"] == ["It opens."] and not last.keys() & {"system", "tools", "credit"}


def test_a_transcript_keeps_the_messages_before_the_prompt_and_each_turns_reward():
    said = [("system", "Add."), ("user", "1+1"), ("assistant", "2"), ("user", "2+2")]
    turn = Turn(messages=[{"role": role, "content": text} for role, text in said])
    steps = [Transition(turn, Answer("4"), Verdict(True, rewards={"sum": earned, "time": -1})) for earned in (3, 0)]
    episode = Trajectory(Scenario("s", "s", "default", {}), 0, tuple(steps), Outcome({}))
    turns = explained_transcript(episode)["turns"]
    assert (turns[0]["history"], turns[0]["prompt"]) == ("user: 1+1\nassistant: 2", "2+2")
    assert [turn["reward"] for turn in turns] == [2, -1]
