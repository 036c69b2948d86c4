"""`env.id: file.py:Class`, for a class written for TRL's `environment_factory`."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from random import Random
from typing import Any, ClassVar, cast

import numpy as np
from pydantic import Field

from drillyard.envs.actions import InvalidActionError
from drillyard.envs.adapters.columns import cell_values
from drillyard.envs.adapters.conversation import CallOptions, ToolConversation
from drillyard.envs.adapters.formats.rows import Row
from drillyard.envs.adapters.rewards import Reward, call_with, parameters
from drillyard.envs.adapters.row_task import RowTask
from drillyard.envs.adapters.schemas import MethodTool
from drillyard.envs.protocol import Environment, Episode, Outcome, Scenario, Schema, Span, Turn
from drillyard.envs.tools import Call
from drillyard.envs.user_code import awaited
from drillyard.errors import InputError
from drillyard.seeds import derive_seed


class ToolClassTask(RowTask):
    class Options(RowTask.Options, CallOptions):
        #: Above 1, that many episodes advance at once, in threads.
        threads: int = Field(1, ge=1, le=1024)

    factory: ClassVar[Callable[[], Any]]

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        if options.threads > 1:
            self.blocking, self.capacity = True, options.threads
        instance = type(self).factory()
        #: TRL builds instances once and resets them often, and classes count on that.
        self.idle = [instance]
        name, methods = type(instance).__name__, dict(inspect.getmembers(type(instance), inspect.isfunction))
        if "reset" not in methods:
            raise InputError(f"env.id gives a {name}, which has no reset method. Add one.")
        self._reset_reads = parameters(instance.reset)[0]
        public = [key for key in methods if not key.startswith("_") and key not in ("reset", "get_reward")]
        self.methods = {key: MethodTool(key, getattr(instance, key)) for key in public}
        self.tools = [method.tool for method in self.methods.values()]
        if "get_reward" in methods:
            self.rewards.append(Reward(name, lambda environments: awaited(*(one.get_reward() for one in environments))))
        if not self.rewards:
            raise InputError(f"{name} has no reward. Give it get_reward(), or name a function in env.options.reward.")
        if not options.path and (needed := [column for column, user in self.columns_read().items() if user]):
            raise InputError(f"env.options.path is missing, but the task needs rows with {', '.join(needed)}. Add it.")

    def columns_read(self) -> dict[str, str | None]:
        read = super().columns_read()
        read |= {name: "reset" if required else read.get(name) for name, required in self._reset_reads.items()}
        read.pop("environments", None)
        return read | {self.options.prompt_column: None}

    def checked(self, row: Row) -> Row:
        row = super().checked(row)
        if isinstance(row["prompt"], list) and row["prompt"][-1]["role"] == "assistant":
            raise ValueError(
                "has a prompt that ends with the assistant's message, so reset has nowhere to add its text."
            )
        return row

    def first_turn(self, row: Mapping[str, Any]) -> Turn:
        return Turn(messages=self.opening(row), tools=self.tools)

    def identity(self, row: Row) -> Any:
        """What decides a row's split. Many rows may share a prompt, and leave the task to `reset`."""
        own = {name.casefold(): value for name, value in cell_values(row).items() if name != self.options.split_column}
        return [(name, own[name]) for name in sorted(own) if own[name] is not None]

    def episodes(self, difficulty: str, rng: Random) -> Iterator[str]:
        return (RowTask if self.options.path else Environment).episodes(self, difficulty, rng)

    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        return super().scenario(episode, difficulty, span, rng) if self.options.path else {"prompt": ""}

    def start(self, scenario: Scenario) -> Episode:
        try:
            instance = self.idle.pop()
        except IndexError:
            instance = type(self).factory()
        return _Rollout(self, scenario, instance)

    def score(self, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        played = cast(Sequence[_Rollout], episodes)
        completions = [one.messages[len(one.prompt) :] or [{"role": "assistant", "content": ""}] for one in played]
        return self.judge(
            [one.row for one in played],
            ["".join(one.answers) for one in played],
            ["\n".join(one.thoughts) for one in played],
            prompts=[one.prompt for one in played],
            completions=completions,
            environments=[one.instance for one in played],
        )

    def action_schema(self) -> Schema | None:
        return self.options.schema_of(self.tools)


class _Rollout(ToolConversation):
    def __init__(self, task: ToolClassTask, scenario: Scenario, instance: Any) -> None:
        self._task, self._episode, self._calls = task, scenario.episode, 0
        self.row, self.instance = scenario.payload, instance
        self.thoughts: list[str] = []
        *earlier, last = opening = task.opening(self.row)
        columns = deepcopy({task.options.prompt_column: self.row["prompt"], **cell_values(self.row), "prompt": opening})
        with self._seeded():
            (observation,) = awaited(call_with(instance.reset, columns))
        if not isinstance(observation, str | None):
            raise InputError(f"reset returned a {type(observation).__name__}. Return text, or None.")
        self.prompt = [*earlier, {**last, "content": last["content"] + (observation or "")}]
        super().__init__(self.prompt, task.tools, task.options)

    def note_reasoning(self, thought: str) -> None:
        self.thoughts.append(thought)

    def run(self, call: Call) -> str:
        self._calls += 1
        arguments = self._task.methods[call.name].typed(call.arguments)
        try:
            with self._seeded():
                (result,) = awaited(getattr(self.instance, call.name)(**arguments))
        except (ConnectionError, MemoryError):
            raise  # An outage is not the model's mistake.
        except Exception as error:
            raise InvalidActionError(str(error)) from error
        return str(result)

    def outcome(self) -> Outcome:
        return self._task.score([self])[0]

    def close(self) -> None:
        if self.instance is not None:
            self._task.idle.append(self.instance)
            self.instance = None

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """A class that draws from the global generators must still give each rollout of a scenario the same world."""
        if self._task.blocking:  # Threads would share them.
            yield
            return
        plain, numeric, seed = random.getstate(), np.random.get_state(), derive_seed(self._episode, self._calls)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(plain)
            np.random.set_state(numeric)
