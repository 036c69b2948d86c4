"""Training a loaded model, with no store and no pipeline around it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from drillyard.core.recipe import Recipe
from drillyard.envs import Environment, Scenario, Script
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.train.batch_sampler import TrainingTask
from drillyard.train.choice import choose_method
from drillyard.train.history import Journal, TrainingHistory
from drillyard.train.learner import Learner
from drillyard.train.sft import Sft
from drillyard.train.trainer import Trainer
from drillyard.train.warm_start import imitate, scripted_batches


def train_steps(
    learner: Learner,
    recipe: Recipe,
    env: Environment,
    scenarios: Sequence[Scenario],
    journal: Journal | None = None,
    *,
    plain: bool = False,
) -> TrainingHistory:
    """If it is `plain`, GRPO is TRL's, with one credit for an episode."""
    choice = choose_method(recipe, env, lambda: scenarios)
    if plain:
        choice = replace(choice, credits_turns=False)
    tasks = [TrainingTask(EnvironmentTask(env), scenarios)]
    with TemporaryDirectory() as scratch:
        return Trainer(learner, tasks, recipe.train, choice, Path(scratch), journal).run()


def warm_start(
    learner: Learner, recipe: Recipe, env: Environment, scenarios: Sequence[Scenario], teacher: Script, steps: int
) -> None:
    tasks = [TrainingTask(EnvironmentTask(env), scenarios)]
    sft = Sft(learner.chat, recipe.seed)
    batches = scripted_batches(sft, tasks, lambda task: teacher, recipe.train.scenarios_per_step)
    imitate(learner, batches, steps, recipe.train.warm_start_learning_rate)
