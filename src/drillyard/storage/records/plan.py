"""What a run fixes when it begins, and its record of each finished step."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from drillyard.core.recipe import Recipe
from drillyard.core.recipe.methods import Method
from drillyard.core.recipe.tasks import ENV_TASK, TaskKey
from drillyard.core.recipe.training import Optimiser
from drillyard.storage.records.base import Record
from drillyard.storage.records.manifest import Manifest


class PinnedBase(BaseModel):
    """A model or adapter, fixed for a run."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["hub", "folder", "s3"]
    source: str
    #: A commit of the Hub, or the digest of a folder's files.
    revision: str
    #: The store's copy, after which nothing reads `source` again.
    archive: Manifest | None = None
    #: The user's own adapter for this base, which training starts from.
    adapter: "PinnedBase | None" = None
    #: The recipe named a 4-bit copy of this base.
    four_bit: bool = False

    @property
    def archives(self) -> list[Manifest]:
        return [pinned.archive for pinned in (self, self.adapter) if pinned and pinned.archive]

    @property
    def start_identity(self) -> str:
        """Tells the weights that training starts from, adapter included, from all others."""
        return f"{self.revision}+{self.adapter.revision}" if self.adapter else self.revision


class Parent(BaseModel):
    """The registered version that a run continues from."""

    model_config = ConfigDict(frozen=True)

    name: str
    version: int
    digest: str
    run_id: str
    #: Holds its adapter, which is trained on; its merged weights have been rounded.
    train: Manifest


@dataclass(frozen=True)
class Choice:
    """The method and the optimiser of a training, and why it has that method."""

    method: Method
    optimiser: Optimiser
    reason: str
    #: Whether `auto` made the choice by today's rule.
    automatic: bool = False
    #: Whether ranking searches longer episodes. In earlier plans it does not.
    may_search: bool = False
    #: Whether GRPO credits each turn and keeps exploring. In earlier plans it is plain.
    credits_turns: bool = False

    @property
    def ranks_episodes(self) -> bool:
        """Whether scripts play on in longer episodes. That can teach waiting, so `auto` won't."""
        return self.method == "ranking" and not self.automatic


class PlannedTask(BaseModel):
    """What a run has fixed about one task, beside its settings."""

    model_config = ConfigDict(frozen=True)

    user_code: Manifest | None = None
    footprint: str | None = None
    #: It is guarded, and an earlier champion trained on it, so not all of its rows are held out.
    keeps_splits: bool = False
    #: The recipe did not name it. It is guarded because a champion has learnt it.
    inherited: bool = False


class Plan(Record):
    """Everything that could drift, fixed once. Every step and retry reads it."""

    format: int = 3
    run_id: str
    #: With every default filled in, including those of the method and of the task's options.
    recipe: Recipe
    #: None when no step of the run needs a model.
    base: PinnedBase | None
    #: The user's own files: the environment's, a chat template and supervised examples.
    user_code: Manifest | None
    parent: Parent | None = None
    #: The key of what the code of `env` was seen to depend on.
    footprint: str | None = None
    #: For each of the recipe's `tasks`.
    tasks: dict[str, PlannedTask] = {}
    #: None when no step of the run needs a model, and in plans before format 3.
    choice: Choice | None = None

    # A run that began in an earlier release is reproduced and resumed under that release's rules.
    #: Under 1, copies of a row may cross the splits, and 512 rows are trained on by default.
    dataset_rules: Literal[1, 2] = 2
    #: Under 1, no form steps follow, the drift term leaves out the task's system prompt, and
    #: Adam's settings have no say in the optimiser.
    training_rules: Literal[1, 2] = 2
    #: Whether what the user left out got the defaults from before format 3.
    earlier_defaults: bool = False

    def task(self, key: TaskKey) -> PlannedTask:
        if key:
            return self.tasks.get(key, PlannedTask())
        return PlannedTask(user_code=self.user_code, footprint=self.footprint)

    def with_task(self, key: TaskKey, **changes: Any) -> Self:
        if not key:
            return self.model_copy(update=changes)
        changed = self.task(key).model_copy(update=changes)
        return self.model_copy(update={"tasks": self.tasks | {key: changed}})

    @property
    def own_files(self) -> list[Manifest]:
        """The user's stored files, of all tasks."""
        stored = [self.user_code, *(task.user_code for task in self.tasks.values())]
        return [files for files in stored if files]


class StepRecord(Record):
    """A run's record of a step that it has finished."""

    manifest: Manifest
    seconds: float
    reused: bool
    #: The key of the step's statement.
    statement: str
    model_uri: str | None = None
    metrics: dict[str, float | None] = {}
    #: Where a recipe has `tasks` and the step makes a result for each. `manifest` is the first.
    tasks: dict[TaskKey, Manifest] = {}

    @property
    def results(self) -> dict[TaskKey, Manifest]:
        """The step's result for each task."""
        return self.tasks or {ENV_TASK: self.manifest}


#: `run-names/RECIPE/N.json` exists once a run has been named RECIPE-N.
RUN_NAMES = "run-names"


def run_folder(run_id: str) -> str:
    return f"runs/{run_id}"


def run_key(run_id: str, name: str) -> str:
    return f"{run_folder(run_id)}/{name}.json"
