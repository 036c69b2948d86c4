"""Reward functions with TRL's signature."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from types import SimpleNamespace
from typing import Any

from drillyard.envs.adapters.thoughts import mentions_thought, with_thought
from drillyard.envs.protocol import AGENT, Outcome
from drillyard.envs.user_code import awaited, find_object, installed_digest
from drillyard.errors import InputError

#: Arguments that are no columns.
SUPPLIED = frozenset(
    {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "thoughts"}
)


def parameters(function: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter is required, and whether any other keyword is taken too."""
    every = inspect.signature(function).parameters.values()
    named = {
        one.name: one.default is one.empty for one in every if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }
    return named, any(one.kind is one.VAR_KEYWORD for one in every)


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    named, takes_any = parameters(function)
    return function(**{key: value for key, value in arguments.items() if takes_any or key in named})


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    #: The digest of its source, unless that travels with the run.
    installed: str = ""
    #: Its completions begin with the model's thought, as they do in TRL.
    reads_thought: bool = False

    @classmethod
    def load(cls, reference: str, weight: float, thought: bool | None = None) -> "Reward":
        function = find_object(reference, "env.options.reward")
        source, _, name = reference.rpartition(":")
        installed = "" if source.endswith(".py") else installed_digest(source)
        return cls(name, function, weight, installed, mentions_thought(function) if thought is None else thought)


def score_batch(
    rewards: Sequence[Reward],
    arguments: Mapping[str, Sequence[Any]],
    extras: Mapping[str, Sequence[Any]],
    thoughts: Sequence[str] | None,
) -> list[Outcome]:
    """Call each function once, with a list for each argument.

    A function gets one of the `extras` only by naming it. `thoughts` is None where answers have no place for one.
    """
    count = len(arguments["completions"])
    metrics: list[dict[str, float]] = [{} for _ in range(count)]

    def log_extra(column: str, values: Iterable[Any]) -> None:
        for own, value in zip(metrics, values, strict=False):
            if isinstance(value, Real) and abs(float(value)) < float("inf"):
                own[column] = float(value)

    hooks = {
        # It stands still: scores from before and after training must be on one scale.
        "trainer_state": SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * count),
    }
    # Copies, since a scenario is played many times and a function may change what it is given.
    shared = ("environments", "completion_ids")
    given = {key: values if key in shared else deepcopy(values) for key, values in arguments.items()}

    def call(reward: Reward) -> Any:
        own = {name: extras[name] for name in parameters(reward.function)[0] if name in extras} | given | hooks
        if reward.reads_thought and thoughts is not None:
            own["completions"] = list(map(with_thought, arguments["completions"], thoughts))
        return call_with(reward.function, own)

    results = awaited(*map(call, rewards))
    columns = {one.name: _weighted(one, result, count) for one, result in zip(rewards, results, strict=True)}
    return [Outcome({AGENT: {name: part[i] for name, part in columns.items()}}, metrics[i]) for i in range(count)]


def _weighted(reward: Reward, result: Any, count: int) -> list[float | None]:
    try:
        values = [None if value is None else reward.weight * float(value) for value in result]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or isinstance(result, str | Mapping):
        raise InputError(
            f"The reward function {reward.name} returned {reprlib.repr(result)} for {count} completions. "
            "Return a list with a number, or None, for each."
        )
    return values


class TokenIds(Sequence[list[int]]):
    """The `completion_ids` of a batch, worked out only if a reward function looks at them."""

    def __init__(self, texts: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        self._texts, self._encode = texts, encode

    @cached_property
    def _ids(self) -> list[list[int]]:
        return [self._encode(text) for text in self._texts]

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]

    def __len__(self) -> int:
        return len(self._texts)
