"""A local model as a policy."""

from collections.abc import Sequence
from dataclasses import dataclass

from drillyard.engine.base import Engine
from drillyard.engine.rows import Prompt
from drillyard.errors import InputError
from drillyard.models.chat import Chat
from drillyard.recipe import Recipe
from drillyard.rollout.policy import Request
from drillyard.rollout.trajectory import Answer


def model_policy(
    engine: Engine, chat: Chat, recipe: Recipe, *, temperature: float = 0.0, unconstrained: bool = False
) -> "ModelPolicy":
    grammar = recipe.decoding.grammar and not unconstrained
    return ModelPolicy(engine, chat, recipe.train.max_new_tokens, grammar, temperature)


@dataclass(frozen=True)
class ModelPolicy:
    engine: Engine
    chat: Chat
    max_new_tokens: int
    grammar: bool
    temperature: float = 0.0

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        rows = self.engine.sample([self._prompt(request) for request in requests], self.temperature)
        return [Answer(self.chat.text(row), row) for row in rows]

    def _prompt(self, request: Request) -> Prompt:
        context = self.chat.context(request.turn.messages)
        limit = getattr(self.engine.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(context) + self.max_new_tokens > limit:
            raise InputError(
                f"A prompt of {len(context)} tokens and train.max_new_tokens of {self.max_new_tokens} exceed the "
                f"model's limit of {limit}. Shorten one of them, or use another model."
            )
        return Prompt(context, self.max_new_tokens, request.seed, request.turn.schema if self.grammar else None)
