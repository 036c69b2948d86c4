"""The decoding that a version was judged under. It is saved beside the weights, and servers follow it."""

import datetime
from typing import Any, Self

from drillyard.envs import Environment
from drillyard.recipe import Recipe
from drillyard.recipe.decoding import DecodingSettings
from drillyard.records.base import Record

DECODING = "decoding.json"


class ServedDecoding(Record):
    """The contents of a version's decoding.json."""

    grammar: bool
    tools: str
    reasoning_tokens: int
    max_context_tokens: int | None
    #: What a chat template that prints the date is told.
    date: datetime.date | None = None
    max_new_tokens: int
    #: For requests that bring no schema of their own.
    action_schema: dict[str, Any] | None
    #: For requests that bring no system message, if all the task's turns have the same.
    system_prompt: str | None = None

    @classmethod
    def of(cls, recipe: Recipe, env: Environment, system_prompt: str | None = None) -> Self:
        schema = env.action_schema() if recipe.decoding.grammar else None
        return cls(
            **recipe.decoding.model_dump(),
            max_new_tokens=recipe.train.max_new_tokens,
            action_schema=None if schema is None else dict(schema),
            system_prompt=system_prompt,
        )

    @property
    def settings(self) -> DecodingSettings:
        return DecodingSettings.model_validate(self.model_dump(include=set(DecodingSettings.model_fields)))

    def applied_to(self, recipe: Recipe) -> Recipe:
        """The recipe, with this decoding in place of its own."""
        train = recipe.train.model_copy(update={"max_new_tokens": self.max_new_tokens})
        return recipe.model_copy(update={"decoding": self.settings, "train": train})
