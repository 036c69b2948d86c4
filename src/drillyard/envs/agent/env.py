"""`env.id: agent`, for a function or a command that talks to a chat API."""

import json
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from random import Random
from typing import Any, Self, cast

from pydantic import Field, field_validator, model_validator

from drillyard.core.credentials import redact
from drillyard.core.errors import InputError, ServiceError
from drillyard.core.rendering.calls import CLOSING_REPLY
from drillyard.core.rendering.defaults import Defaults
from drillyard.core.rendering.messages import read_calls
from drillyard.core.scenario import AGENT, Scenario
from drillyard.envs.adapters.columns import cell_values
from drillyard.envs.adapters.conversation import CallOptions
from drillyard.envs.adapters.formats.rows import Row
from drillyard.envs.adapters.rewards import Reward
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.adapters.row_files import row_text
from drillyard.envs.agent.command import CommandAgent
from drillyard.envs.agent.endpoint import shared_endpoint
from drillyard.envs.agent.episode import AgentEpisode, as_number
from drillyard.envs.agent.function import FunctionAgent
from drillyard.envs.agent.idle import IdleWatch
from drillyard.envs.agent.replay import Habits
from drillyard.envs.agent.run import Agent
from drillyard.envs.boundary import Boundary
from drillyard.envs.callers import CallerEnv
from drillyard.envs.protocol import Episode, Message, Outcome, Turn
from drillyard.envs.rollout.blind import BlindPolicy
from drillyard.envs.rollout.runner import EpisodeRunner
from drillyard.envs.task import Answer

#: The episodes at once, unless the recipe says otherwise. A process costs far more than a thread.
FUNCTIONS_AT_ONCE = 256
COMMANDS_AT_ONCE = 32
#: The trial looks among so many rows for some on which the agent calls, and plays those twice.
TRIAL_ROWS = 16
REPEATED_ROWS = 2
TRIAL_TURNS = 6


class AgentEnv(RowEnv, CallerEnv):
    """An agent that gets a row and an endpoint, and returns its result."""

    class Options(RowEnv.Options, CallOptions):
        path: str
        agent: str | None = None
        command: tuple[str, ...] | None = Field(None, min_length=1)
        #: How many episodes run at once.
        concurrency: int | None = Field(None, ge=1, le=1024)
        #: What an episode earns if the agent is cut off, or gives up, without a result.
        forfeit_reward: float | None = Field(None, allow_inf_nan=False)

        @field_validator("command", mode="before")
        @classmethod
        def _split(cls, command: Any) -> Any:
            return shlex.split(command) if isinstance(command, str) else command

        @model_validator(mode="after")
        def _require_one_agent(self) -> Self:
            if (self.agent is None) == (self.command is None):
                raise ValueError("Give either `agent`, as file.py:function, or `command`.")
            if self.system_prompt:
                raise ValueError("An agent sends its own system message. Remove system_prompt.")
            return self

    rows_are_prompts = False
    live_arguments = ("results",)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._agent: Agent
        if options.agent:
            self._agent = FunctionAgent(options.agent)
            self.version += self._agent.installed
            self.capacity = options.concurrency or FUNCTIONS_AT_ONCE
        else:
            self._agent = CommandAgent(options.command, Path(options.path))
            self.starts_processes = True
            self.capacity = options.concurrency or COMMANDS_AT_ONCE
        self.rewards.append(Reward.of(self._unused_name(), _own_rewards))
        self.in_lockstep = options.replayable
        #: How a version that is trained here reads requests.
        self.defaults = Defaults(
            for_agent=True, require_calls=options.require_calls, max_calls=options.max_calls
        )
        self.habits = Habits()
        self.habits.are_steady = options.replayable
        self._idle = IdleWatch()
        self._idle_at_event = -1
        self._passed_trial: bool | None = None
        self._has_forfeited = False
        self._lowest_total = 0.0

    @property
    def replayable(self) -> bool:
        """It turns false whenever the agent is seen to go another way on the same answers."""
        return self.passed_trial and self.habits.are_steady

    @replayable.setter
    def replayable(self, _: bool) -> None:
        """The option counts through `habits`."""

    @property
    def passed_trial(self) -> bool:
        """Whether the agent repeated itself when it was first tried. Later plays change nothing."""
        if self._passed_trial is None:
            self._passed_trial = False  # The trial's own episodes ask too.
            try:
                self._try_agent()
            except BaseException:
                self._passed_trial = None
                raise
            self._passed_trial = self.habits.are_steady
        return self._passed_trial

    @property
    def call_seconds(self) -> float:
        return Boundary.of(self).call_seconds

    def columns_read(self) -> dict[str, str | None]:
        read = super().columns_read()
        read.pop("results", None)
        return read

    def checked(self, row: Row) -> Row:
        """A row without a prompt stands for itself, wherever rows are shown or compared."""
        if self.options.prompt_column in row:
            return super().checked(row)
        return super().checked(row) | {"prompt": row.get("prompt") or _spelt(cell_values(row))}

    def first_turn(self, row: Mapping[str, Any]) -> Turn:
        return Turn(messages=self.opening(row))

    def start(self, scenario: Scenario) -> Episode:
        _ = self.passed_trial
        line = shared_endpoint().open(self.defaults)
        try:
            run = self._agent.start(self._own_row(scenario.payload), line)
        except BaseException:
            line.close()
            raise
        return AgentEpisode(self, scenario.payload, line, run)

    def wait_until_idle(self) -> None:
        """Waits until every running agent has made all the requests that it will make for now."""
        endpoint = shared_endpoint()
        if self.habits.are_steady and self._idle_at_event != endpoint.events:
            self._idle.wait(self._agent.processes())
            self._idle_at_event = endpoint.events

    def score(self, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        played = cast(Sequence[AgentEpisode], episodes)
        finished = [episode for episode in played if episode.has_result]
        outcomes = dict(zip(finished, self._score_results(finished), strict=True))
        self._has_forfeited |= len(finished) < len(played)
        self._require_forfeits_not_to_pay(list(outcomes.values()))
        forfeit = Outcome({AGENT: {self.gate_rewards[0].name: self.options.forfeit_reward or 0.0}})
        return [outcomes.get(episode, forfeit) for episode in played]

    def _score_results(self, episodes: Sequence[AgentEpisode]) -> list[Outcome]:
        if not episodes:
            return []
        for episode in episodes:
            if as_number(episode.result) is None and len(self.gate_rewards) == 1:
                raise InputError(
                    f"The agent's result is {redact(reprlib.repr(episode.result))}. Return a "
                    "number as its reward, or name a function of `results` in env.options.reward."
                )
        answers = [episode.answers for episode in episodes]
        return self.call_rewards(
            self.rewards if self.stage == "training" else self.gate_rewards,
            rows=[episode.row for episode in episodes],
            texts=["".join(answer.text for answer in own) for own in answers],
            thoughts=["\n".join(answer.reasoning for answer in own).strip() for own in answers],
            prompts=[self._prompt(episode) for episode in episodes],
            completions=list(map(_completion, episodes)),
            results=[episode.result for episode in episodes],
        )

    def _require_forfeits_not_to_pay(self, outcomes: Sequence[Outcome]) -> None:
        totals = (sum(filter(None, outcome.rewards[AGENT].values())) for outcome in outcomes)
        self._lowest_total = min([self._lowest_total, *totals])
        if self._has_forfeited and self._lowest_total < 0 and self.options.forfeit_reward is None:
            raise InputError(
                "An episode in which the agent is cut off, or fails on a malformed answer, earns "
                f"0, and others earn as little as {self._lowest_total:g}. The model would learn to "
                "fail. Set env.options.forfeit_reward to the lowest reward, or below."
            )

    def _prompt(self, episode: AgentEpisode) -> list[Message]:
        return list(episode.turns[0].messages) if episode.turns else self.opening(episode.row)

    def _own_row(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A row as its file has it."""
        row = deepcopy(cell_values(stored))
        prompt = row.pop("prompt")
        if prompt != _spelt(row):
            row |= {"prompt": prompt, self.options.prompt_column: prompt}
        return row

    def _unused_name(self) -> str:
        return AGENT if all(reward.name != AGENT for reward in self.rewards) else "agent_result"

    def _try_agent(self) -> None:
        """Plays a few rows twice by chance, which shows whether it calls and repeats itself."""
        rows = self.first_rows(TRIAL_ROWS)
        repeated = 0
        for row in rows:
            scenario = Scenario("trial", "trial", self.difficulties[0], row)
            if self._play_by_chance(scenario):
                self._play_by_chance(scenario)
                repeated += 1
            if repeated == REPEATED_ROWS:
                return
        if rows and not repeated:
            how = "OPENAI_BASE_URL and OPENAI_API_KEY"
            if self.options.agent:
                how = "llm.base_url and llm.api_key"
            raise InputError(
                f"The agent ended without a request to the model on each of {len(rows)} rows. "
                f"Give its client {how}, and let no `except` hide the client's errors."
            )

    def _play_by_chance(self, scenario: Scenario) -> bool:
        """Whether the agent made a request."""
        rng = Random(0)
        with closing(EpisodeRunner(self, scenario)) as runner:
            has_called = runner.turn is not None
            while runner.turn and len(runner.transitions) < TRIAL_TURNS:
                self._agent.observe_waiting()
                text = BlindPolicy(position="any").answer(runner.turn, rng)
                try:
                    runner.advance(Answer(text or CLOSING_REPLY))
                except ServiceError:
                    raise
                except Exception:
                    break  # The check reports it, together with the answer that causes it.
        return has_called


def _spelt(row: Row) -> str:
    """A row as text, which is the same after it has been stored."""
    return json.dumps(json.loads(row_text(row)), ensure_ascii=False, sort_keys=True)


def _own_rewards(results: Sequence[Any]) -> list[float | None]:
    return list(map(as_number, results))


def _completion(episode: AgentEpisode) -> list[Message]:
    """The last conversation that was answered, from the model's first answer in it."""
    if not episode.answers:
        return [{"role": "assistant", "content": ""}]
    turn = episode.turns[len(episode.answers) - 1]
    text = episode.answers[-1].text
    last: dict[str, Any] = {"role": "assistant", "content": text}
    calls = read_calls(text) if turn.tools else None
    if calls:
        listed = [{"type": "function", "function": call} for call in calls]
        last |= {"content": "", "tool_calls": listed}
    opening = list(episode.turns[0].messages)
    messages = list(turn.messages)
    has_grown = messages[: len(opening)] == opening
    return [*messages[len(opening) :], last] if has_grown else [last]


ENVIRONMENT = AgentEnv
