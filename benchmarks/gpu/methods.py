"""Checks of what trains beside GRPO, on a built-in simulator: the warm start, ranking, Muon and checkpoints."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from drillyard.core.recipe import Recipe
from drillyard.envs import Span
from drillyard.envs.logiflow.environment import LogiFlow
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.storage.records.plan import Choice
from drillyard.train.batch_sampler import TrainingTask
from drillyard.train.history import Journal
from drillyard.train.learner import Learner
from drillyard.train.muon import Muon
from drillyard.train.sft import Sft
from drillyard.train.trainer import Trainer
from drillyard.train.warm_start import imitate, scripted_batches
from gpu.rig import Rig, distance, load, require


def _task() -> TrainingTask:
    """Single decisions, each of which has a few legal answers."""
    task = EnvironmentTask(LogiFlow(LogiFlow.Options()), span=Span(True, 1))
    return TrainingTask(task, task.draw("train", 8, 0))


def _recipe(rig: Rig, steps: int, **compute: Any) -> Recipe:
    train = {"steps": steps, "scenarios_per_step": 2, "max_new_tokens": 48, "checkpoint_every": 1}
    return rig.recipe(rig.step(256, 64), train=train | {"learning_rate": 1e-4}, compute=compute)


def _ranker(learner: Learner, recipe: Recipe, scratch: str, optimiser: str, journal: Journal | None = None) -> Trainer:
    choice = Choice("ranking", optimiser, "the check names it")
    return Trainer(learner, [_task()], recipe.train, choice, Path(scratch), journal)


def _weights(learner: Learner) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in learner.trained_parameters()]).cpu()


def warm_start_and_reload(rig: Rig) -> str:
    recipe = _recipe(rig, 0)
    with TemporaryDirectory() as folder:
        with load(recipe, rig.model()) as learner:
            batches = scripted_batches(Sft(learner.chat, 0), [_task()], lambda task: task.scripts().expert, 2)
            losses = imitate(learner, batches, 4, 1e-3)
            learner.save(Path(folder))
            trained = _weights(learner)
        with load(recipe, rig.model(), Path(folder)) as learner:
            require(torch.equal(_weights(learner), trained), "the weights that were loaded differ from those saved")
    return require(losses[-1] < losses[0], f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")


def ranking(rig: Rig) -> str:
    """A first step of SGD moves the weights along the gradient."""

    def update(precision: str, engine: str) -> Tensor:
        recipe = _recipe(rig, 1, precision=precision, engine=engine)
        with load(recipe, rig.model()) as learner, TemporaryDirectory() as scratch:
            before = _weights(learner)
            _ranker(learner, recipe, scratch, "sgd").run()
            return _weights(learner) - before

    exact = update("float32", "plain")
    tree, plain = (distance(update("bfloat16", engine), exact) for engine in ("tree", "plain"))
    return require(tree < 2 * plain + 1e-4, f"off float32 by {tree:.2%}; padded batches by {plain:.2%}")


def muon(rig: Rig) -> str:
    """Its step on an adapter's matrices, beside the nearest orthogonal matrix, which an SVD gives."""
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(shape, generator=generator) for shape in [(16, 2048), (6144, 16)] * 2]
    # Rows and columns of unlike sizes, so that a gradient is far from orthogonal itself.
    sizes = torch.logspace(-1.5, 0, 16)
    gradients = [matrix * (sizes[:, None] if len(matrix) == 16 else sizes) for matrix in gradients]
    weights = [torch.nn.Parameter(torch.zeros(matrix.shape, device=rig.device)) for matrix in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.to(rig.device)
    Muon(weights, 1.0).step()
    cosines = []
    for weight, gradient in zip(weights, gradients, strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        cosines.append(torch.cosine_similarity(-weight.detach().cpu().flatten(), (left @ right).flatten(), 0).item())
    return require(min(cosines) > 0.95, f"a cosine of {min(cosines):.3f} with the exact direction")


def checkpoint(rig: Rig) -> str:
    """Ranking with Muon, whose second step needs the momentum of the first."""
    recipe = _recipe(rig, 2, precision="float32")
    with TemporaryDirectory() as scratch:
        kept = Path(scratch, "kept")
        journal = Journal(save_checkpoint=lambda step, folder: shutil.copytree(folder, kept))
        with load(recipe, rig.model()) as learner:
            _ranker(learner, recipe, scratch, "muon", journal).run()
            unbroken = _weights(learner)
        with load(recipe, rig.model()) as learner:
            trainer = _ranker(learner, recipe, scratch, "muon")
            trainer.resume(kept)
            start = _weights(learner)
            trainer.run()
            off = distance(_weights(learner) - start, unbroken - start)
    return require(off < 0.05, f"the next step is {off:.2%} off that of an unbroken training")
