import json

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.adapters.answer_forms import SLOT, candidate_forms
from drillyard.envs.adapters.rewarded_env import scoring_for
from drillyard.envs.check.found_expert import ExpertSearch
from drillyard.envs.check.rollout_cache import RolloutCache
from drillyard.envs.rollout.loop import play
from drillyard.envs.rollout.policy import ScriptedPolicy
from tests.support.judge import SUMS
from tests.support.tasks import answered, draw, open_task

REWARDS = """
    def scaled(completions, factor, **_):
        return [factor * len(text) for text in completions]

    def make(factor):
        return lambda completions, **_: scaled(completions, factor)

    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, completions):
            return scaled(completions, self.factor)

    async def one(prompt, completion, answer, factor=1):
        return factor * len(completion) * (str(answer) not in prompt)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "note": data_source}

    def misspelt(outputs, answer):
        return []

    def exact(completions, answer, **_):
        return [float(text == str(wanted)) for text, wanted in zip(completions, answer)]

    def ranked(completions, answer, **_):
        own = exact(completions, answer)
        return [sum(score > other for other in own[at - at % 8 :][:8]) / 8 for at, score in enumerate(own)]
"""


def task(folder, reward, rows=SUMS, path="rows.csv", **options):
    env = {"id": "dataset", "options": {"path": path, "reward": reward, **options}}
    return open_task(folder, env, {"rewards.py": REWARDS, path: rows}).env


@pytest.mark.parametrize("name", ["scaled", "make", "Scaled", "one"])
def test_keywords_reach_a_function_or_its_factory(tmp_path, name):
    assert answered(task(tmp_path, {"function": f"rewards.py:{name}", "kwargs": {"factor": 3}}), "four")[0].total == 12


def test_a_factory_of_trls_gives_what_it_gives_in_trl(tmp_path):
    from trl.rewards import get_soft_overlong_punishment

    kwargs = {"max_completion_len": 10, "soft_punish_cache": 8}
    env = task(tmp_path, {"function": "trl.rewards:get_soft_overlong_punishment", "kwargs": kwargs})
    env.encode = lambda text: list(text.encode())
    assert [answered(env, "seven..")[0].total] == get_soft_overlong_punishment(**kwargs)([[0] * 7]) != [0]


def test_verls_files_run_unchanged_and_give_the_check_its_expert(tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{n}+1?"}],
            "reward_model": {"style": "rule", "ground_truth": str(n + 1)},
            "extra_info": {"index": n},
        }
        for n in range(30)
    ]
    env = task(tmp_path, "rewards.py:compute_score", "\n".join(map(json.dumps, rows)), "rows.jsonl")
    assert env.scripts().expert is None
    with scoring_for(env, "check"):
        expert = ExpertSearch(env, RolloutCache(env, seed=0), draw(env)).expert()
        for episode in play(env, ScriptedPolicy(expert), draw(env), seed=0):
            assert (episode.total, episode.outcome.metrics) == (1, episode.scenario.payload["extra_info"])
    assert answered(env, "wrong")[0].total == 0


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("rewards.py:misspelt", "takes `completions`"),
        ("rewards.py:make", "go under `kwargs`.*'factor'"),
        ({"function": "rewards.py:one", "kwargs": {"size": 1}}, "the keyword size"),
        ({"function": "rewards.py:exact", "training_only": True}, "leaves the gate nothing"),
        ({"function": "rewards.py:exact", "model": "a/b"}, "exactly one of|neither a folder"),
        ("./gone", "is no folder"),
    ],
)
def test_mistakes_are_named(tmp_path, reward, message, monkeypatch):
    monkeypatch.setattr("drillyard.engine.models.hub.hub_commit", lambda *_: "a" * 40)
    with pytest.raises(InputError, match=message):
        task(tmp_path, reward)


def test_a_verifiers_environment_is_named_for_what_it_is(tmp_path):
    with pytest.raises(InputError, match=r"`verifiers` library.*env.id: dataset"):
        open_task(tmp_path, {"id": "env.py:load_environment"}, {"env.py": "import verifiers as vf"})


def test_a_ranking_reward_ranks_groups_in_training_and_is_absolute_elsewhere(tmp_path, capsys):
    env = task(tmp_path, "rewards.py:ranked", answer_column="answer")
    expert, drawn = env.scripts().expert, draw(env, 8)
    assert {episode.total for episode in play(env, ScriptedPolicy(expert), drawn, seed=0)} == {5 / 8}
    assert {episode.total for episode in answered(env, "1", scenarios=drawn)} == {0}
    assert "depends on the other answers in its batch" in capsys.readouterr().err
    with scoring_for(env, "training"):
        assert {episode.total for episode in play(env, ScriptedPolicy(expert), drawn[:1], seed=0, samples=8)} == {0}


def test_the_gate_leaves_out_what_is_for_training_only(tmp_path):
    env = task(tmp_path, ["rewards.py:exact", {"function": "rewards.py:ranked", "training_only": True}])
    assert answered(env, "1")[0].parts.keys() == {"exact"}
    for stage in ("training", "check"):
        with scoring_for(env, stage):
            assert answered(env, "1")[0].parts.keys() == {"exact", "ranked"}


def test_a_reward_model_scores_as_its_own_library_does(tmp_path, tiny):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1, dtype=torch.float32)
    model.save_pretrained(tmp_path / "grader")
    (tokenizer := AutoTokenizer.from_pretrained(tiny())).save_pretrained(tmp_path / "grader")
    episode = answered(task(tmp_path, "./grader", conversational=True), "42")[0]
    messages = [*episode.transitions[0].turn.messages, {"role": "assistant", "content": "42"}]
    expected = model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits.item()
    assert episode.parts == {"reward_model": pytest.approx(expected)}
    with pytest.raises(InputError, match="is no reward model"):
        answered(task(tmp_path, str(tiny())), "42")


@pytest.mark.parametrize(
    ("prompt", "constants", "form"),
    [
        ("Think in <think></think>, then give <answer></answer>.", [], "<answer>7</answer>"),
        (
            "Work between <start_working_out> and <end_working_out>, then <SOLUTION></SOLUTION>",
            [],
            "<end_working_out>\n<SOLUTION>7</SOLUTION>",
        ),
        ("Finish with RESULT=<number>", [], "RESULT=7"),
        ("", [r"\[\[\s*(\d+)\s*\]\]"], "[[ 7 ]]"),
        ('Reply in JSON, as {"total": ...}', [], '{"total": 7}'),
    ],
)
def test_the_forms_of_a_bare_label_come_from_the_prompt_and_the_code(prompt, constants, form):
    assert any(candidate.replace(SLOT, "7").endswith(form) for candidate in candidate_forms(prompt, constants))
