"""The steps that end a training whose model still needs its grammar."""

from unittest import mock

import numpy as np
import pytest
from torch.testing import assert_close

from drillyard.engine.grammar import allowed_mask
from drillyard.train import form
from tests.support.engines import SCHEMA, learner, prompts
from tests.support.project import BRIEF
from tests.support.signal_env import Signal
from tests.train.rig import fresh_learner, greedy_play, logits_of, settings, summary_of, task_of, trained, trainer_for
from tests.train.test_sharding import SHARDED


@pytest.mark.parametrize("path", ["tree", "plain"])
def test_the_fit_is_read_from_the_logits_of_each_answer_alone(tiny, path):
    made = learner(tiny(), engine=path, budget=100)
    rows = made.engine.sample(prompts(made.chat, SCHEMA, samples=2))
    leads, changed = [], 0
    for row in rows:
        leads.append(np.inf)
        for logits, token, allowed in zip(logits_of(made.engine.model, row), row.sampled, row.allowed, strict=True):
            values, mask = logits.detach().numpy(), allowed_mask(allowed, len(logits))
            leads[-1] = min(leads[-1], values[mask].max() - values[~mask].max())
            changed += np.where(mask, values, -np.inf).argmax() != token
    fit = made.engine.fit(rows)
    assert (fit.leads, fit.changed) == (pytest.approx(leads, abs=1e-4), changed)


@pytest.mark.parametrize(("lacking", "taught"), [(0, 0), (2, 0), (3, 64), (30, 120), (200, 256)])
def test_the_turns_that_lack_the_form_are_taught_beside_some_that_have_it(lacking, taught):
    answers = [form._Answer(number, 0.5 if number < lacking else 2.0) for number in range(256)]
    with mock.patch.object(form, "_own_answers", return_value=answers):
        rows = form._rows_to_teach(mock.Mock(settings=mock.Mock(seed=0)), [], settings())
    assert len(set(rows)) == taught
    assert not rows or set(rows) >= set(range(lacking))


@pytest.mark.slow
def test_a_model_that_has_the_form_takes_no_step_and_no_reward_is_called(tiny):
    made, tasks = learner(tiny(), lora=None), [task_of(count=16)]
    train = settings(lora=None, learning_rate=0.003, scenarios_per_step=2)
    with mock.patch.object(Signal, "score", side_effect=AssertionError):
        assert 0 < form.teach_form(made, tasks, train) < form.MOST_STEPS
        assert form.teach_form(made, tasks, train) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps"), [("grpo", 24), ("ranking", 10), ("dagger", 22)])
def test_a_short_training_keeps_its_skill_and_needs_no_grammar(tiny, tmp_path, method, steps):
    made, signal = fresh_learner(tiny(), lora=None), task_of()
    train = {"lora": None, "steps": steps, "learning_rate": 0.002}
    trainer_for(made, tmp_path, [signal], method=method, **train).run()
    assert form.teach_form(made, [signal], settings(**train)) > 0
    assert {episode.total for episode in greedy_play(made, signal, grammar=False)} == {1}


@pytest.mark.usefixtures("forked_workers")
def test_two_shards_begin_from_the_best_weights_as_one_process_does(project):
    # A validation round then prefers the first step, whatever its return.
    with (project.folder / "task.py").open("a") as task:
        task.write(
            "\nfrom drillyard.train import form, validation\n"
            "form.MOST_STEPS = 3\n"
            "validation.replaces_best = lambda rounds: rounds[-1].step == 1\n"
        )
    overrides = (*BRIEF, "train.steps=2", "train.validate_every=1", "scenarios.validation=2")
    overrides += ("train.learning_rate=0.001", "train.trl.lr_scheduler_type=constant")
    with mock.patch.object(form, "MOST_STEPS"), mock.patch("drillyard.train.validation.replaces_best"):
        sharded = project.run(*overrides, *SHARDED, until="train")
        shorter = project.run(*overrides, "train.steps=1", until="train")
    summary = summary_of(project, sharded)
    assert (summary.best_step, summary.form_steps) == (1, 3)
    assert_close(trained(project, sharded)[0], trained(project, shorter)[0], atol=1e-4, rtol=1e-2)
