"""What a run fixed when it began, and the services that its steps work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from drillyard.core.charsets import decode
from drillyard.core.errors import InputError
from drillyard.core.recipe import Recipe
from drillyard.core.recipe.task_files import NO_TEMPLATE, own_files, relocated
from drillyard.core.recipe.tasks import ENV_TASK, TaskKey
from drillyard.engine.models.assembly import assemble
from drillyard.engine.models.base import base_folder
from drillyard.engine.models.files import folder_entries
from drillyard.engine.models.sources import find_sources
from drillyard.envs import Environment
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.catalogue import digest_of_installed, make_environment
from drillyard.envs.check.supply import Demand
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.release.context.footprint import Footprint
from drillyard.release.context.identity import task_identity
from drillyard.release.context.prompting import PromptMeter, leave_out_long_rows, token_encoder
from drillyard.release.context.rewards import equip_rewards
from drillyard.release.context.secrets import guard_secrets
from drillyard.release.context.task_plan import TaskPlan
from drillyard.release.context.training_size import training_size
from drillyard.release.context.working_copy import link_packages, working_copy
from drillyard.storage.records.manifest import FileEntry, digest_of
from drillyard.storage.records.plan import PinnedBase, Plan
from drillyard.storage.store import Store
from drillyard.storage.workspace import Workspace


@dataclass
class Context:
    """A run's plan and workspace, and what follows from them: its tasks, and the model's files.

    It is on the task of `env`. Each of the recipe's `tasks` has a context of its own.
    """

    plan: Plan
    workspace: Workspace
    #: A person has asked for the run's version to be judged.
    on_request: bool = False
    #: Hears the whole history after each training step.
    report_training: Callable[[Sequence[dict[str, float]]], None] = lambda _: None
    task_key: TaskKey = ENV_TASK
    #: The recipe as the user named it, and then each `KEY=VALUE` that changed it.
    invocation: Sequence[str] = ()
    _of_tasks: dict[TaskKey, "Context"] = field(default_factory=dict, init=False, repr=False)

    @property
    def recipe(self) -> Recipe:
        """The run's recipe, or for one of its `tasks` the recipe that has only this task."""
        return self.plan.recipe.for_task(self.task_key) if self.task_key else self.plan.recipe

    @property
    def store(self) -> Store:
        return self.workspace.store

    def own_file(self, key: str) -> Path | None:
        """The stored copy of the file that a recipe's key names, such as `model.chat_template`."""
        named = own_files(self.recipe).get(key)
        files = self.plan.user_code if key.startswith("model.") else self.task_plan.user_code
        if named is None or files is None:
            return None
        return self.store.open(files, named[1])

    # The run's tasks.

    def for_task(self, key: TaskKey) -> "Context":
        """The same run, on one of its tasks, whose environment is built only once."""
        if key == self.task_key:
            return self
        context = self._of_tasks.setdefault(key, Context(self.plan, self.workspace, task_key=key))
        context.plan = self.plan
        return context

    def forget_task(self, key: TaskKey) -> None:
        """Has a task's environment built again, from the plan as it is then."""
        self._of_tasks.pop(key, None)

    @property
    def tasks(self) -> list["Context"]:
        """Each task's context, with those that train first."""
        return [self.for_task(key) for key in self.plan.recipe.task_keys]

    @property
    def trained(self) -> list["Context"]:
        return [self.for_task(key) for key in self.plan.recipe.trained_keys]

    @property
    def guarded(self) -> list["Context"]:
        return [task for task in self.tasks if task.only_evaluated]

    def choose_task(self, name: str | None) -> "Context":
        """The task that a user has named, or else the only one that trains."""
        if name is not None:
            return self.for_task(self.recipe.task_key(name))
        if len(self.trained) > 1:
            names = ", ".join(self.recipe.tasks)
            raise InputError(f"The recipe has several tasks. Name one with --task: {names}.")
        return self.trained[0]

    # The task that this context is on.

    @property
    def task_plan(self) -> TaskPlan:
        return TaskPlan.of(self.plan, self.task_key)

    @property
    def only_evaluated(self) -> bool:
        return self.task_plan.weight == 0

    @cached_property
    def task(self) -> EnvironmentTask:
        planned = self.task_plan
        return EnvironmentTask(
            self.env,
            planned.name,
            planned.weight,
            planned.span,
            difficulties=planned.env.difficulty or (),
            roles=planned.env.roles or (),
            self_play=planned.env.others == "model",
            before_drawing=lambda: leave_out_long_rows(self.env, lambda: self.prompts),
        )

    @cached_property
    def env(self) -> Environment:
        """The environment behind the task, which is running the stored copy of any user's code."""
        settings = self.task_plan.env
        if self.code_folder:
            link_packages(settings, self.code_folder)
            settings = relocated(settings, self.code_folder)
        env = make_environment(settings)
        guard_secrets(env, settings, self.code_folder)
        if isinstance(env, RowEnv):
            self._equip(env)
        return env

    @property
    def env_identity(self) -> dict[str, Any]:
        """All that decides how the task's episodes go."""
        env = self.env  # It imports the package of an installed environment.
        model = self.recipe.model
        return task_identity(env, self.task_plan, self._installed, model, self.plan.run_id)

    @property
    def draw_identity(self) -> dict[str, Any]:
        """All that decides which scenarios the task draws, beside `env_identity` and the seed."""
        task = self.task
        identity: dict[str, Any] = {
            "span": vars(task.span),
            "difficulties": list(task.difficulties),
            "roles": list(task.roles),
        }
        if isinstance(self.env, RowEnv):
            # Rows that are too long for the model are left out.
            identity |= {"prompts": self.prompts.identity, "dataset_rules": self.env.dataset_rules}
        return identity

    @cached_property
    def code_folder(self) -> Path | None:
        """Where the user's code runs from."""
        files = self.task_plan.user_code
        return working_copy(self.store, files) if files else None

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.store, self.task_plan.footprint, lambda: self.env)

    @property
    def prompts(self) -> PromptMeter:
        max_new_tokens = self.task_plan.max_new_tokens
        return PromptMeter(lambda: self.tokenizer_folder, self.recipe.decoding, max_new_tokens)

    def heldout_supply(self) -> int:
        """How many held-out episodes there are, counted no further than the gate needs."""
        return self.task.count("heldout", Demand.of(self.recipe).plenty, self.recipe.seed)

    @cached_property
    def _installed(self) -> str | None:
        return digest_of_installed(self.task_plan.env.id)

    def _equip(self, env: RowEnv) -> None:
        """Tells a dataset or a tool class what its rows and rewards need to know of the run."""
        train = self.recipe.train
        env.encode = token_encoder(lambda: self.tokenizer_folder)
        env.reasons = self.recipe.decoding.reasoning_tokens > 0
        env.only_evaluated = self.only_evaluated and not self.plan.task(self.task_key).keeps_splits
        env.dataset_rules = self.plan.dataset_rules
        env.group_size = train.group_size
        env.steps = max(1, train.total_steps(training_size(self.recipe, env)))
        equip_rewards(env, self.recipe.compute, self.store)

    # The model's files.

    @cached_property
    def base_folder(self) -> Path:
        """The untrained model, which a first champion must beat."""
        return assemble(self._pinned_folder, None, self.chat_template)

    @cached_property
    def start_folder(self) -> Path:
        """The model that is trained: the base with the user's own adapter, if there is one."""
        if self._adapter_folder is None:
            return self.base_folder
        return assemble(self._pinned_folder, self._adapter_folder, self.chat_template)

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The small files of `start_folder`. It works in a run that needs no model too."""
        if self.plan.base is not None:
            base = base_folder(self._base, self.store, weights=False)
            return assemble(base, self._adapter_folder, self.chat_template)
        sources = find_sources(self.recipe.model)
        adapter = sources.adapter.folder if sources.adapter else None
        return assemble(sources.base.folder, adapter, self.chat_template)

    @cached_property
    def base_files(self) -> dict[str, FileEntry]:
        archive = self._base.archive
        return archive.files if archive else folder_entries(self._pinned_folder)

    @property
    def base_identity(self) -> str:
        """Tells `base_folder` from all other models."""
        return self._templated(self._base.revision)

    @property
    def start_identity(self) -> str:
        """Tells `start_folder` from all other models."""
        return self._templated(self._base.start_identity)

    @cached_property
    def chat_template(self) -> str | None:
        """The recipe's template: empty for plain text, and None where the model keeps its own."""
        if self.recipe.model.chat_template == NO_TEMPLATE:
            return ""
        path = self.own_file("model.chat_template")
        return decode(path.read_bytes(), path.name).replace("\r\n", "\n") if path else None

    @property
    def _base(self) -> PinnedBase:
        assert self.plan.base is not None
        return self.plan.base

    @cached_property
    def _pinned_folder(self) -> Path:
        return base_folder(self._base, self.store)

    @cached_property
    def _adapter_folder(self) -> Path | None:
        return base_folder(self._base.adapter, self.store) if self._base.adapter else None

    def _templated(self, weights: str) -> str:
        if self.chat_template is None:
            return weights
        return f"{weights}+{digest_of(self.chat_template)}"
