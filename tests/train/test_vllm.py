"""Training and evaluation through a real vLLM."""

import json
import os
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from drillyard.core.errors import ServiceError
from drillyard.core.recipe import load_recipe
from drillyard.core.rows import Cutoff
from drillyard.engine.models.hardware import Hardware
from drillyard.engine.vllm.client import VllmClient
from drillyard.engine.vllm.launching import start_server, uses_own_vllm
from drillyard.engine.vllm.sampler import VllmSampler
from drillyard.engine.vllm.server import Launch
from drillyard.envs.rollout.records import read_lines
from drillyard.storage.records.training import METRICS_FILE, SUMMARY
from drillyard.train.method import Example
from tests.support.engines import SCHEMA, learner, prompts
from tests.support.project import BRIEF, GRPO, Project
from tests.support.vllm import FOR_VLLM, Vllm, path_with_vllm
from tests.train.test_grpo import accumulate

KEY = "key-of-the-test-server"
served = pytest.mark.xdist_group("vllm")


@pytest.fixture(scope="module")
def base(tiny):
    return tiny(**FOR_VLLM)


@pytest.fixture(scope="module")
def server(base, tmp_path_factory):
    options = ("--dtype=float32", "--enable-lora", "--logprobs-mode=processed_logprobs", f"--api-key={KEY}")
    with Vllm(tmp_path_factory.mktemp("vllm") / "log", base, *options, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as vllm:
        yield vllm


@pytest.fixture
def twins(base, server, tmp_path, monkeypatch):
    """A model with an adapter, and the server with the same."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    made = learner(base)
    made.save(tmp_path / "adapter")
    sampler = VllmSampler(VllmClient(server.url), made.engine.grammars, made.chat.stop_ids)
    sampler.use_adapter(tmp_path / "adapter")
    yield made, sampler
    sampler.use_adapter(None)


def history(project, result):
    manifest, store = project.manifest(result, "train"), project.workspace.store
    assert json.loads(store.open(manifest, SUMMARY).read_bytes())["sampler"].startswith("vllm 0.29")
    return read_lines(store.open(manifest, METRICS_FILE))


def own_servers():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if "--uds" in child.as_dict(["cmdline"], ad_value=[])["cmdline"]
    ]


@served
@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
def test_it_gives_the_rows_and_log_probabilities_of_the_engine(twins, schema, monkeypatch):
    (made, sampler), requests = twins, []
    asked = [replace(request, max_new_tokens=40 if schema else 6) for request in prompts(made.chat, schema, 4, 0.8)]
    greedy = [replace(request, temperature=0) for request in asked]
    assert sampler.sample(greedy) == made.engine.sample(greedy)
    complete = sampler.client.complete
    monkeypatch.setattr(sampler.client, "complete", lambda request: requests.append(request) or complete(request))
    rows = sampler.sample(asked)
    assert (len(requests), len(asked)) == (3, 12)
    assert len(set(rows)) > 9
    for row, scores in zip(rows, made.engine.score_all(rows, 0.8), strict=True):
        assert row.logprobs == pytest.approx(scores.logprobs_rt.tolist(), abs=0.01)


@served
def test_a_cutoff_is_not_mistaken_for_a_mismatch(twins):
    made, sampler = twins
    rows = sampler.sample([replace(asked, temperature=0.8, cutoff=Cutoff(0.9, 5, 0.1)) for asked in prompts(made.chat)])
    assert min(min(row.logprobs) for row in rows) > -4 > max(max(own) for own in made.engine.token_logprobs(rows)) - 2
    trl = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.1}
    assert accumulate(made, [Example((row,), (1.0,)) for row in rows], trl=trl)["sampler_gap"] < 0.01


@served
def test_a_refusal_and_a_missing_key_are_named(twins, server, monkeypatch):
    made, sampler = twins
    with pytest.raises(ServiceError, match=r"vLLM at http.* refused /v1/completions.*1024"):
        sampler.sample([replace(prompts(made.chat)[0], max_new_tokens=2000)])
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(ServiceError, match="VLLM_API_KEY"):
        VllmClient(server.url).base_model()


@served
def test_a_task_is_learnt_through_a_server(base, server, tmp_path):
    project = Project(tmp_path, base, VLLM_API_KEY=KEY)
    vllm = f"train.vllm={{url: '{server.url}', shared_folder: '{tmp_path / 'shared'}'}}"
    steps = history(project, project.run(*GRPO, "train.steps=16", vllm, until="train"))
    assert steps[0]["reward"] < 0.6 < 0.8 < steps[-1]["reward"]
    assert max(step.get("sampler_gap", 0) for step in steps) < 0.01
    assert not list((tmp_path / "shared").iterdir())


@served
def test_small_updates_reach_the_sampler_of_two_processes(base, server, tmp_path, forked_workers):
    project = Project(tmp_path, base, VLLM_API_KEY=KEY)
    settings = (
        *BRIEF,
        *GRPO,
        "train.steps=31",
        "train.learning_rate=1e-5",
        "compute.processes=2",
        f"train.vllm.url={server.url}",
    )
    assert 0 < history(project, project.run(*settings, until="train"))[-1]["sampler_gap"] < 1e-4


@served
def test_a_server_with_another_model_stops_the_training(tiny, server, tmp_path):
    project = Project(tmp_path, tiny(**FOR_VLLM, initializer_range=0.4), VLLM_API_KEY=KEY)
    assert "another model" in project.run(*BRIEF, f"train.vllm.url={server.url}", until="train", expect=1)["error"]


def test_a_task_is_learnt_and_judged_through_its_own_vllm_and_promoted(base, tmp_path):
    project = Project(tmp_path, base, PATH=path_with_vllm())
    result = project.run(*GRPO, "train.steps=24", "train.vllm={}", "train.validate_every=12", "evaluate.episodes=0")
    assert result["promoted"]
    assert max(step.get("sampler_gap", 0) for step in history(project, result)) < 0.01
    samplers = {json.loads(path.read_bytes())["sampler"] for path in project.home.rglob("plays.json")}
    assert {name and name.split()[0] for name in samplers} == {None, "vllm"}
    assert not own_servers()


def test_all_weights_reach_its_own_vllm(base, tmp_path):
    project = Project(tmp_path, base, PATH=path_with_vllm())
    settings = (*GRPO, "train.steps=12", "train.lora=null", "train.learning_rate=0.003", "compute.sampler=vllm")
    steps = history(project, project.run(*settings, until="train"))
    assert max(step.get("sampler_gap", 0) for step in steps) < 0.01
    assert steps[0]["reward"] < 0.6 < 0.8 < steps[-1]["reward"]


def test_a_vllm_that_does_not_start_gives_its_reason(project, tmp_path):
    (tmp_path / "vllm").write_text("#!/bin/sh\necho 'ValueError: No such architecture.' >&2\nexit 1\n")
    (tmp_path / "vllm").chmod(0o755)
    project.environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    assert "No such architecture" in project.run(*BRIEF, "train.vllm={}", until="train", expect=1)["error"]
    launch = Launch(tmp_path, None, "bfloat16", 0, None, ())
    with mock.patch.dict(os.environ, project.environment):
        assert start_server(load_recipe("logiflow"), launch, 0.5) is None  # Nobody asked for it.


def test_without_vllm_the_message_names_the_fix(project):
    assert "pip install vllm" in project.run(*BRIEF, "train.vllm={}", until="train", expect=2)["error"]


@pytest.mark.parametrize(
    ("device", "settings", "training", "judging"),
    [
        ("cuda", ["train.max_new_tokens=128"], True, True),
        ("cuda", ["decoding.reasoning_tokens=128"], True, True),
        ("cuda", [], False, False),
        ("cpu", ["train.max_new_tokens=128"], False, False),
        ("cuda", ["train.max_new_tokens=128", "compute.sampler=builtin"], False, False),
        ("cuda", ["train.max_new_tokens=128", "model.load_in_4bit=true"], False, True),
        ("cuda", ["train.vllm.url=http://vllm:8000"], False, True),
    ],
)
def test_it_is_the_default_for_long_answers_on_a_gpu(monkeypatch, device, settings, training, judging):
    recipe, hardware = load_recipe("logiflow-quick", settings), Hardware(device, None)
    assert not uses_own_vllm(recipe, hardware, training=False)
    monkeypatch.setenv("PATH", path_with_vllm())
    assert uses_own_vllm(recipe, hardware, training=True, four_bit=recipe.model.load_in_4bit) == training
    assert uses_own_vllm(recipe, hardware, training=False) == judging
