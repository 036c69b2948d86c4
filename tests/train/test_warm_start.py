from itertools import repeat
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from drillyard.core.rows import TokenRow
from drillyard.engine.tree.attention import TreeLayout
from drillyard.train.sft import Sft, imitation_batch
from drillyard.train.warm_start import imitate, scripted_batches
from tests.support.engines import learner, reference_scores
from tests.train.rig import fresh_learner, greedy_play, task_of, trainable

ROWS = [TokenRow((5, 6, 7, 8), (9 + number, 3, 2)) for number in range(3)]


def test_its_steps_are_adamws_on_the_mean_loss_of_an_answer_after_a_warm_up(tiny):
    made, reference = learner(tiny(), budget=8), learner(tiny(), engine="plain")
    optimizer, expected = torch.optim.AdamW(reference.trained_parameters(), weight_decay=0), []
    for rate in [5e-4] + [1e-3] * 9:
        total = -sum(reference_scores(reference.engine.model, row)[0].sum() for row in ROWS)
        (total / 3).backward()
        torch.nn.utils.clip_grad_norm_(reference.trained_parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        expected.append(total.item() / 9)
    assert imitate(made, repeat(imitation_batch(ROWS)), 10, 1e-3) == pytest.approx(expected, rel=1e-4)
    assert_close(trainable(made), trainable(reference), atol=1e-4, rtol=0)


def test_activation_checkpointing_runs_each_layer_again_and_changes_no_weight(tiny):
    weights, passes = [], []
    for checkpointing in (False, True):
        made = learner(tiny(attention_dropout=0.5), trl={"activation_checkpointing": checkpointing})
        with mock.patch.object(TreeLayout, "attend", autospec=True, side_effect=TreeLayout.attend) as attend:
            imitate(made, repeat(imitation_batch(ROWS)), 2, 0.01)
        passes.append(sum(call.args[1] == 0 for call in attend.call_args_list))
        weights.append(trainable(made))
    assert passes == [2, 4]
    assert_close(*weights)


@pytest.mark.slow
@pytest.mark.parametrize(("teacher", "least", "most"), [("legal", 0, 0.7), ("expert", 0.9, 1)])
def test_it_teaches_the_form_and_only_the_expert_teaches_the_task(tiny, teacher, least, most):
    made, signal = fresh_learner(tiny(), lora=None), task_of()
    assert all(episode.invalid_turns for episode in greedy_play(made, signal, grammar=False))
    batches = scripted_batches(Sft(made.chat, 0), [signal], lambda task: getattr(task.scripts(), teacher), 8)
    imitate(made, batches, 40, 0.01)
    played = greedy_play(made, signal, grammar=False)
    assert not any(episode.invalid_turns for episode in played)
    assert least <= sum(episode.total for episode in played) / len(played) <= most
