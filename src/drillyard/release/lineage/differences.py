"""What changed between two versions or runs, or between a recorded run and this machine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel, Field

from drillyard.core.intervals import Interval, Returns, paired_difference
from drillyard.core.recipe import Recipe
from drillyard.core.recipe.section import dotted
from drillyard.core.recipe.tasks import ENV_TASK, TaskKey
from drillyard.storage.formats import recorded_recipe
from drillyard.storage.keys import keyed
from drillyard.storage.records.provenance import Provenance
from drillyard.storage.records.scenarios import HELDOUT, dataset_name
from drillyard.storage.records.scores import (
    MERGED,
    PLAYED,
    SCORES,
    TRAINED,
    AllPlays,
    Scoreboard,
    is_headline,
)

if TYPE_CHECKING:
    from drillyard.release.lineage.verifier import Stored


class Compared(Protocol):
    """A version, or a run, which may lack the later steps."""

    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> dict[str, Provenance]: ...

    def load(self, record: type["Stored"], step: str, name: str, key: TaskKey) -> "Stored": ...

    def scenarios(self, name: str, key: TaskKey) -> dict[str, str]: ...


class Change(BaseModel):
    key: str
    before: Any
    after: Any


class ScoreChange(BaseModel):
    key: str
    before: Interval | None
    after: Interval | None


class VersionComparison(BaseModel):
    before: str
    after: str
    recipe: list[Change]
    data: list[Change]
    code: list[Change]
    scores: list[ScoreChange]
    #: The second minus the first, if both played the same scenarios under the same conditions.
    paired_gain: Interval | None
    #: The same for each of the recipes' `tasks`.
    paired_gains: dict[str, Interval] = Field({}, exclude_if=lambda gains: not gains)


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    left, right = dotted(before), dotted(after)
    return [
        Change(key=key, before=left.get(key), after=right.get(key))
        for key in left | right
        if left.get(key) != right.get(key)
    ]


def compare_versions(before: Compared, after: Compared) -> VersionComparison:
    left, right = _scores(before), _scores(after)
    gains = {
        key: paired_difference(_returns(after, key), _returns(before, key))
        for key in _boards(after)
        if key in _boards(before) and _conditions(before, key) == _conditions(after, key)
    }
    return VersionComparison(
        before=before.name,
        after=after.name,
        recipe=changes(_recipe(before), _recipe(after)),
        data=changes(_data(before), _data(after)),
        code=changes(_code(before), _code(after)),
        scores=[
            ScoreChange(key=key, before=left.get(key), after=right.get(key)) for key in left | right
        ],
        paired_gain=gains.pop(ENV_TASK, None),
        paired_gains=gains,
    )


def recorded_tools(train: Provenance) -> dict[str, Any]:
    """A step's toolchain, with the machine that computed its result even if it was reused."""
    machine = train.result.origin or train.toolchain.machine
    return train.toolchain.model_dump() | {"machine": machine.model_dump()}


def _training(metadata: Compared) -> Provenance:
    return metadata.steps.get("train") or metadata.steps["scenarios"]


def _recipe(metadata: Compared) -> dict[str, Any]:
    return recorded_recipe(_training(metadata).recipe or {})


def _scored(metadata: Compared) -> tuple[str, str]:
    """The step whose scores count, and the model's name in them."""
    return ("publish", MERGED) if "publish" in metadata.steps else ("evaluate", TRAINED)


def _returns(metadata: Compared, key: TaskKey) -> Returns:
    step, subject = _scored(metadata)
    return metadata.load(AllPlays, step, PLAYED, key).heldout[subject].returns


def _data(metadata: Compared) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for key, sets in metadata.steps["scenarios"].task_results.items():
        for name, entry in sets.files.items():
            if name.endswith(".parquet"):
                count = len(metadata.scenarios(name, key))
                described[dataset_name(key, name)] = f"{count} scenarios, {entry.sha256[:12]}"
    train = _training(metadata)
    described["base revision"] = train.base.revision if train.base else None
    described["continued from"] = f"version {train.parent.version}" if train.parent else None
    return described


def _code(metadata: Compared) -> dict[str, Any]:
    scenarios = metadata.steps["scenarios"]
    own: dict[str, str] = {}
    for manifest in scenarios.inputs:
        for name, entry in manifest.files.items():
            # Two tasks may each have a file of one name.
            is_other = own.get(name, entry.sha256) != entry.sha256
            own[name] = f"{own[name]} {entry.sha256}" if is_other else entry.sha256
    return recorded_tools(_training(metadata)) | {"environment": scenarios.source | own}


def _boards(metadata: Compared) -> dict[TaskKey, Scoreboard]:
    step, _ = _scored(metadata)
    keys = metadata.steps[step].task_results if step in metadata.steps else ()
    return {key: metadata.load(Scoreboard, step, SCORES, key) for key in keys}


def _scores(metadata: Compared) -> dict[str, Interval]:
    return {
        f"{key}: {name}" if key else name: score
        for key, board in _boards(metadata).items()
        for name, score in _scores_on(board).items()
    }


def _scores_on(board: Scoreboard) -> dict[str, Interval]:
    scores: dict[str, Interval] = {
        f"held-out {name}": score for name, score in board.heldout.items() if is_headline(name)
    }
    own = board.heldout[board.subject]
    for groups in (own.by_difficulty, own.by_role):
        if len(groups) > 1:
            scores |= {f"held-out {board.subject}, {name}": groups[name] for name in groups}
    whole = board.episodes.get(board.subject)
    if whole:
        figures = {"return": whole, **whole.metrics}
        scores |= {f"whole-episode {name}": score for name, score in figures.items()}
    return scores


def _conditions(metadata: Compared, key: TaskKey) -> list[Any]:
    """All but the weights that decides how a model's held-out episodes go."""
    scenarios = metadata.steps["scenarios"].task_results[key]
    recipe = Recipe.model_validate(_recipe(metadata)).for_task(key)
    return [
        _scored(metadata),
        scenarios.inputs["env"],
        scenarios.digest_under(HELDOUT),
        recipe.decoding,
        recipe.train.max_new_tokens,
        keyed([recipe.compute, recipe.train.vllm]),
    ]
