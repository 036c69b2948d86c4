"""The lengths of a typical training step, found without a model's weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import ceil

from drillyard.core.rows import TokenRow
from drillyard.engine.chat import Chat
from drillyard.envs.rollout.policy import ScriptedPolicy
from drillyard.envs.task import Transition, jobs_for
from drillyard.release.context.run import Context

#: The scenarios that are really played. A larger step repeats their lengths.
PLAYED = 16
#: It stands for a token of an answer, which differs from one rollout to the next.
_ANSWER = -1


def typical_step(context: Context) -> list[list[TokenRow]]:
    """Each episode of a step as its turns, with stand-ins for the tokens of the answers.

    A script plays. Every answer uses all its reasoning tokens, and an episode's last is as long as
    the recipe allows.
    """
    size = context.recipe.train.scenarios_per_step
    total = sum(task.task_plan.weight for task in context.trained)
    step = []
    for task in context.trained:
        step += _typical_share(task, ceil(size * task.task_plan.weight / total))
    return step


def _typical_share(context: Context, count: int) -> list[list[TokenRow]]:
    recipe, task = context.recipe, context.task
    train = recipe.train
    chat = Chat(context.tokenizer_folder, recipe.decoding)
    scripts = task.scripts()
    policy = ScriptedPolicy(scripts.legal or scripts.expert or (lambda turn, rng: "?"))
    scenarios = task.draw("train", min(PLAYED, count), recipe.seed)
    played = task.play(jobs_for(scenarios, recipe.seed, every_seat=task.self_play), policy)
    shown = [
        _turns(chat, episode.transitions, train.max_new_tokens)
        for episode in played
        if episode.transitions
    ]
    choice = context.plan.choice
    # The other methods pass each prompt through the model once.
    rollouts = train.group_size if choice is None or choice.method == "grpo" else 1
    step = []
    for place, rows in enumerate(islice(cycle(shown), count)):
        repeat = place // len(shown)
        for rollout in range(rollouts):
            step.append([_set_apart(row, repeat, rollout) for row in rows])
    return step


def _turns(chat: Chat, transitions: Sequence[Transition], max_new_tokens: int) -> list[TokenRow]:
    rows: list[TokenRow] = []
    earlier: tuple[int, ...] = ()
    for transition in transitions:
        shown = chat.demonstration(transition.turn, transition.answer.text)
        context = shown.context
        if rows and context[: len(earlier)] == earlier:
            context = rows[-1].context + rows[-1].sampled + context[len(earlier) :]
        earlier = shown.context + shown.sampled
        is_last = len(rows) == len(transitions) - 1
        action_tokens = max_new_tokens if is_last else min(max_new_tokens, len(shown.sampled))
        length = chat.preamble_tokens + action_tokens
        if rows and chat.context_limit and len(context) + length > chat.context_limit:
            break
        rows.append(TokenRow(context, (_ANSWER,) * length))
    return rows


def _set_apart(row: TokenRow, repeat: int, rollout: int) -> TokenRow:
    """The row with tokens that tell it from other rollouts, and from a scenario's other repeats."""
    context = [rollout if token == _ANSWER else token for token in row.context]
    context[0] += repeat
    return replace(row, context=tuple(context), sampled=(rollout,) * len(row.sampled))
