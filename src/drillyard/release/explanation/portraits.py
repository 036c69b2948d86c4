"""What the model does on the held-out scenarios, beside those that it is measured against."""

from collections.abc import Sequence
from dataclasses import dataclass

from drillyard.core.intervals import figure
from drillyard.release.explanation.records import TaskRecords
from drillyard.storage.behaviour import TOOL, Behaviour, Habit

MOST_SEQUENCES, MOST_CHOICES, MOST_VALUES = 5, 6, 4
_BESIDE = ("champion", "start", "expert")


@dataclass(frozen=True)
class Choice:
    """An argument or a field, with its commonest values."""

    place: str
    values: Sequence[Habit]
    #: How many further values it takes.
    further: int

    def __str__(self) -> str:
        values = [
            f"{habit.text} {habit.share:.0%} (return {figure(habit.mean_return) or 'unscored'})"
            for habit in self.values
        ]
        more = [f"and {self.further} more"] if self.further else []
        return f"{self.place}: {', '.join([*values, *more])}"


@dataclass(frozen=True)
class Portrait:
    policy: str
    sequences: Sequence[Habit]
    #: They are given where the commonest sequences do not tell most of its play.
    choices: Sequence[Choice]
    unused_tools: Sequence[str]


def portraits(task: TaskRecords) -> list[Portrait]:
    played = task.behaviours
    names = [task.board.subject, *_BESIDE] if task.board else []
    # With only a warm start, `start` is the trained model itself.
    if not task.run.recipe.train.steps:
        names = ["base" if name == "start" else name for name in names]
    return [
        _portrait(name, played[name]) for name in names if name in played and played[name].episodes
    ]


def _portrait(policy: str, behaviour: Behaviour) -> Portrait:
    sequences = behaviour.sequences[:MOST_SEQUENCES]
    choices = []
    is_one_turn = all(len(episode.turns) == 1 for episode in behaviour.episodes)
    is_one_value = is_one_turn and len(behaviour.choices) == 1
    if sum(habit.share for habit in sequences) < 0.8 and not is_one_value:
        choices = [
            Choice(place, habits[:MOST_VALUES], len(habits[MOST_VALUES:]))
            for place, habits in behaviour.choices.items()
            if habits[0].share >= 0.1 and (place != TOOL or habits[1:])
        ]
    return Portrait(policy, sequences, choices[:MOST_CHOICES], behaviour.unused_tools)
