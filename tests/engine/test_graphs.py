"""Steps of fixed shapes, under a stand-in for a CUDA graph. `make gpu-check` samples through real ones."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drillyard.engine.tree import fixed_steps, graphs
from drillyard.engine.tree.engine import ON_GPU
from drillyard.envs.actions import object_schema
from tests.support.engines import counted_tokens, learner, prompts
from tests.support.simulated import launches_by_token
from tests.support.tiny import Settings

#: Free text with stretches of one to a dozen forced tokens between.
TEXTS = object_schema(**{name: {"type": "string", "maxLength": 5} for name in ("a", "shipment", "why_not_there")})


class Recording(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python, and its operators read and write the memory that they did."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                for kept, fresh in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    kept.copy_(fresh)


def capture(step):
    with Recording() as recording:
        logits = step()
    return lambda: (recording.replay(), logits)[1]


@pytest.fixture
def graphed(monkeypatch):
    """Makes a learner whose engine takes a GPU's way."""
    monkeypatch.setattr(graphs, "warm_up", lambda step: step())
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr("drillyard.engine.tree.engine.install_blocks", lambda *_: None)
    monkeypatch.setattr("drillyard.engine.tree.packing.MOST_PACKED_BYTES", 0)

    def make(folder, **settings):
        made = learner(folder, **settings)
        made.engine.shortcuts = ON_GPU
        made.engine._cache.graphs.usable = True
        return made

    return make


def ragged(chat, schema=None):
    return [replace(asked, max_new_tokens=(60 if schema else 16) + asked.seed) for asked in prompts(chat, schema, 2)]


@pytest.mark.parametrize(
    ("architecture", "config", "lora"),
    [("qwen3", {}, {}), ("mistral", {"sliding_window": 7}, None)],
    ids=["lora", "window-and-all-weights"],
)
@pytest.mark.slow
def test_replays_draw_the_plain_tokens_as_lanes_end_and_weights_change(
    tiny, graphed, monkeypatch, capsys, architecture, config, lora
):
    monkeypatch.setattr(fixed_steps, "LEAST_KEYS", 16)
    folder = tiny(architecture, **config)
    plain, tree = learner(folder, engine="plain", lora=lora), graphed(folder, lora=lora)
    through_python = counted_tokens(tree.engine)
    for schema in (TEXTS, None):
        for parameter in (*plain.trained_parameters(), *tree.trained_parameters()):
            parameter.data *= 1.2
        tree.engine.reset_cache()
        through_python.clear()
        rows = tree.engine.sample(ragged(plain.chat, schema))
        assert rows == plain.engine.sample(ragged(plain.chat, schema))
    assert len(through_python) <= 9 < max(len(row.sampled) for row in rows) / 3
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_short_answers_record_nothing(tiny, graphed, monkeypatch):
    monkeypatch.setattr(graphs, "capture", lambda step: pytest.fail("It was recorded."))
    made = graphed(tiny())
    assert max(len(row.sampled) for row in made.engine.sample(prompts(made.chat))) == 8


def stale(step):
    logits = step()
    return lambda: logits


def refused(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("config", "recorder", "reason"),
    [
        ({}, stale, "off by"),
        ({}, refused, "not permitted when stream is capturing"),
        ({"rope_parameters": Settings(rope_type="dynamic", factor=2.0, rope_theta=1e4)}, None, "needs the host"),
    ],
    ids=["differs", "fails", "waits"],
)
def test_sampling_says_once_why_it_goes_on_without_graphs(tiny, graphed, monkeypatch, capsys, config, recorder, reason):
    monkeypatch.setattr(graphs, "capture", recorder)
    plain, tree = learner(tiny(**config), engine="plain"), graphed(tiny(**config))
    asked = ragged(plain.chat)[:2]
    assert tree.engine.sample(asked) == tree.engine.sample(asked) == plain.engine.sample(asked)
    [said] = [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]
    assert reason in said


@pytest.mark.slow
def test_a_replayed_token_takes_at_most_60_launches():
    first, *_, last = launches_by_token(64, 12, layers=2)
    assert last <= 60 < 150 < first
