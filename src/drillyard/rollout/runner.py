"""A live episode, with the seats that the policy does not take played by script."""

from collections import Counter

from drillyard.envs import Environment, Episode, Scenario, Turn
from drillyard.errors import InputError
from drillyard.records.scores import Limit
from drillyard.rollout.trajectory import Answer, Transition
from drillyard.seeds import derive_rng

#: Turns in a row that are not the policy's: other seats', or its own after it has forfeited.
MAX_UNATTENDED_TURNS = 100_000


class EpisodeRunner:
    def __init__(self, env: Environment, scenario: Scenario, sample: int, episode: Episode, every_seat: bool) -> None:
        self.scenario = scenario
        self.sample = sample
        self.episode = episode
        self.transitions: list[Transition] = []
        self.ran_out_of: Limit | None = None
        self._env = env
        self._every_seat = every_seat
        self._turns_taken: Counter[str] = Counter()
        #: The turn that waits for the policy.
        self.turn = self._next_turn()

    def advance(self, answer: Answer) -> None:
        assert self.turn is not None
        if answer.out_of_context:
            self.ran_out_of = "context"
        else:
            if answer.reasoning:
                self.episode.note_reasoning(answer.reasoning)
            self.transitions.append(Transition(self.turn, answer, self.episode.act(answer.text)))
            self._turns_taken[self.turn.seat] += 1
        self.turn = self._next_turn()

    def _next_turn(self) -> Turn | None:
        for _ in range(MAX_UNATTENDED_TURNS):
            turn = self.episode.turn()
            if turn is None:
                return None
            if not self._every_seat and turn.seat != self.scenario.seat:
                self.episode.act(self._scripted(turn))
            elif self.ran_out_of is None and self._turns_taken[turn.seat] < self._env.max_turns:
                return turn
            else:
                self.ran_out_of = self.ran_out_of or "turns"
                if self.episode.forfeit():
                    return None
                self.episode.act("")
            self._turns_taken[turn.seat] += 1
        raise InputError(f"Scenario {self.scenario.id} does not end. Make it end, or define its episode's forfeit().")

    def _scripted(self, turn: Turn) -> str:
        script = self._env.scripts().others
        if script is None:
            raise InputError(f"Nobody plays the seat {turn.seat}. Add `others` to the environment's scripts().")
        # Neither the run's seed nor the sample counts, so that all policies and rollouts meet the same opponents.
        return script(turn, derive_rng(self.scenario.id, turn.seat, self._turns_taken[turn.seat]))
