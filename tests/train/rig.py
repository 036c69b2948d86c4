"""Trainings of a tiny model in this process, with no store and no pipeline."""

from dataclasses import replace

import torch
from safetensors.torch import load_file

from drillyard.core.recipe import Recipe
from drillyard.core.recipe.methods import optimiser_for
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.envs.rollout.records import read_lines
from drillyard.storage.records.plan import Choice
from drillyard.storage.records.training import METRICS_FILE, SUMMARY, WEIGHTS, TrainingSummary
from drillyard.train.batch_sampler import TrainingTask
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner
from drillyard.train.trainer import Trainer
from drillyard.train.update import Update
from tests.support.signal_env import Signal

CPU = {"device": "cpu", "precision": "float32"}


def settings(**train):
    return Recipe(name="test", env="logiflow", train=train).train


def fresh_learner(base, *, compute=CPU, model=None, decoding=None, **train):
    recipe = Recipe(
        name="test", env="logiflow", train=train, compute=compute, model=model or {}, decoding=decoding or {}
    )
    return Learner(LearnerSettings.of(recipe), base)


def task_of(env=None, count=64, validation=0, **fields):
    task = EnvironmentTask(env or Signal(), **fields)
    return TrainingTask(task, task.draw("train", count, 0), task.draw("validation", validation, 0))


def trainer_for(learner, scratch, tasks=None, journal=None, *, method="grpo", plain=False, **train):
    train = settings(method=method, **train)
    choice = Choice(method, optimiser_for(train, method), "the test names it", may_search=method == "ranking")
    choice = replace(choice, credits_turns=method == "grpo" and not plain)
    return Trainer(learner, tasks or [task_of()], train, choice, scratch, journal)


def accumulate(learner, method, batch):
    """Leaves the batch's gradient on the weights, and returns its metrics."""
    update = Update(learner, method, batch)
    for parameter in learner.trained_parameters():
        parameter.grad = torch.zeros_like(parameter)
    update.backward(torch.Tensor.backward)
    return update.finish_iteration()


def trainable(learner):
    named = learner.engine.model.named_parameters()
    return {name: parameter.detach().clone() for name, parameter in named if parameter.requires_grad}


def greedy_play(learner, task, grammar=True):
    """Held-out episodes."""
    learner.engine.reset_cache()
    policy = replace(learner.policy(learner.engine, 32), grammar=grammar)
    return policy.play(task.task, task.task.draw("heldout", 12, 0), seed=0)


def logits_of(model, row):
    return model(input_ids=torch.tensor([row.context + row.sampled])).logits[0, len(row.context) - 1 : -1]


def untimed(steps):
    return [{key: float(value) for key, value in step.items() if "seconds" not in key} for step in steps]


def steps_of(project, result):
    return read_lines(project.workspace.store.open(project.manifest(result, "train"), METRICS_FILE))


def summary_of(project, result):
    return project.workspace.store.load(TrainingSummary, project.manifest(result, "train"), SUMMARY)


def trained(project, result):
    """A run's weights and its steps' metrics."""
    [weights] = project.workspace.store.open(project.manifest(result, "train"), WEIGHTS).glob("*.safetensors")
    return load_file(weights), untimed(steps_of(project, result))
