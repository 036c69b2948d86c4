"""FSDP2 over gloo, with the command that users run."""

from itertools import combinations_with_replacement
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drillyard.train.distributed import balanced
from tests.support.project import BRIEF, GRPO, Project
from tests.train.rig import summary_of, trained

# Five free answers split three to two, and the small budget gives the processes unequal numbers of passes.
SETTINGS = (
    *BRIEF,
    *GRPO,
    "train.warm_start_steps=2",
    "train.warm_start_learning_rate=1e-5",
    "train.steps=4",
    "train.scenarios_per_step=1",
    "train.group_size=5",
    "train.learning_rate=0.003",
    "train.trl={beta: 0.2, adam_epsilon: 0.001}",
    "train.validate_every=4",
    "train.max_new_tokens=12",
    "scenarios.validation=3",
    "decoding.grammar=false",
    "compute.token_budget=20",
)
SHARDED = ("compute.processes=2", "compute.shard=true")
# Its answers choose among lines, so the search whitens the adapter and asks about each line.
SHELVES = """
from drillyard.envs import Environment
from tests.support.toy_worlds import Shelf


class Shelves(Environment):
    def scenario(self, episode, difficulty, span, rng):
        return {"seed": int(episode)}

    def start(self, scenario):
        return Shelf(scenario.payload["seed"])
"""
WATCHED = """

import os
import pathlib


class Watched(Signal):
    def score(self, episodes):
        outcomes = super().score(episodes)
        if (log := os.environ.get("PLAYED_LOG")) and not all(episode.valid for episode in episodes):
            path = pathlib.Path(log + os.environ.get("RANK", "-check"))
            with path.open("a") as file:
                print(len(episodes), file=file)
            if "RANK" in os.environ and len(path.read_text().split()) == int(os.environ["DIES_AT"]):
                os._exit(1)
        for episode, outcome in zip(episodes, outcomes):
            outcome.rewards["agent"]["noise"] = 0.0 if episode.valid else -(sum(episode.text.encode()) % 7) / 10
        return outcomes
"""


def watched_project(folder, base):
    project = Project(folder, base)
    with (folder / "task.py").open("a") as task:
        task.write(WATCHED)
    project.recipe.write_text(project.recipe.read_text().replace("task.py:Signal", "task.py:Watched"))
    return project


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("lora", ["{}", "null"], ids=["lora", "all-weights"])
def test_two_shards_make_the_steps_of_one_process_and_their_checkpoint_resumes_on_one(tmp_path, tiny, lora):
    settings = (*SETTINGS, f"train.lora={lora}")
    alone, whole, broken = (watched_project(tmp_path / name, tiny()) for name in ("alone", "whole", "broken"))
    expected = trained(alone, alone.run(*settings, until="train"))
    assert min(step["grad_norm"] for step in expected[1]) > 0.01

    broken.environment |= {"PLAYED_LOG": str(tmp_path / "played"), "DIES_AT": "4"}
    broken.run(*settings, *SHARDED, until="train", expect=1)
    # The first play is the validation round before step 1.
    assert [(tmp_path / f"played{rank}").read_text().split()[1:4] for rank in (0, 1)] == [["3"] * 3, ["2"] * 3]
    assert len(list(broken.home.rglob("*.distcp"))) == 2
    reply = broken.cli(*broken.run_arguments(*settings, until="train"))
    assert "Resuming from step 2" in reply.stderr
    torch.testing.assert_close(trained(broken, reply.json), expected, atol=2e-5, rtol=1e-3)

    whole.environment |= {"PLAYED_LOG": str(tmp_path / "again"), "DIES_AT": "4"}
    if lora == "{}":  # Two shards resume their own checkpoint too.
        whole.run(*settings, *SHARDED, until="train", expect=1)
    else:
        whole.environment["DIES_AT"] = "0"
    torch.testing.assert_close(
        trained(whole, whole.run(*settings, *SHARDED, until="train")), expected, atol=2e-5, rtol=1e-3
    )


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("method", ["auto", "ranking", pytest.param("dagger", marks=pytest.mark.exhaustive)])
def test_two_shards_make_the_update_of_one_process_and_resume_with_muon(project, method):
    if method == "ranking":
        (project.folder / "task.py").write_text(SHELVES)
        project.recipe.write_text(project.recipe.read_text().replace("task.py:Signal", "task.py:Shelves"))
    # Three scenarios and a small budget give the processes unequal numbers of passes.
    sizes = ("train.steps=3", "train.scenarios_per_step=3", "compute.token_budget=20", "promote.grammar_only=true")
    settings = (*BRIEF, *sizes, f"train.method={method}", "train.learning_rate=0.001", "train.drift_weight=1")
    expected = trained(project, project.run(*settings, until="train"))
    # Another limit gives the same training another key.
    sharded = (*settings, "train.max_flat_steps=23", *SHARDED)
    with mock.patch("drillyard.train.checkpoints.Checkpoints.clear"):
        first = project.run(*sharded, until="train")
    torch.testing.assert_close(trained(project, first), expected, atol=1e-3, rtol=1e-2)
    manifest = project.manifest(first, "train")
    project.workspace.store.remove(manifest.kind, manifest.key)
    resumed = project.run(*sharded, until="train")
    assert summary_of(project, resumed).optimiser == "muon"
    torch.testing.assert_close(trained(project, resumed), expected, atol=1e-3, rtol=1e-2)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=7), st.integers(1, 3))
def test_no_cut_into_stretches_is_more_even(costs, count):
    alone, following = [5 + own for _, own in costs], [min(5, new) + own for new, own in costs]

    def dearest(stretches):
        return max(alone[part[0]] + sum(following[i] for i in part[1:]) if part else 0 for part in stretches)

    stretches, size = balanced(alone, following, count), len(costs)
    assert len(stretches) == count
    assert [index for part in stretches for index in part] == list(range(size))
    cuts = [(0, *inner, size) for inner in combinations_with_replacement(range(size + 1), count - 1)]
    assert dearest(stretches) == min(dearest(list(map(range, cut, cut[1:]))) for cut in cuts)
