from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml

from drillyard.core.errors import InputError
from drillyard.core.recipe.decoding import DecodingSettings
from drillyard.core.rows import TokenRow
from drillyard.engine.chat import Chat
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.tree.engine import TreeEngine
from drillyard.envs import Scenario, Turn, Verdict
from drillyard.envs.rollout.loop import play
from drillyard.envs.task import Answer, Transition, TurnRequest
from drillyard.envs.tools import Call, call_messages
from drillyard.train.completions import completions_of
from tests.support import vault_env
from tests.support.dialects import family
from tests.support.engines import learner
from tests.support.project import GRPO, Project
from tests.support.vault_env import PEEK, TOOLS, Attempt, Vault

ASKED = [{"role": "system", "content": "You route freight."}, {"role": "user", "content": "Say it."}]


def chat_of(folder, **decoding):
    return Chat(folder, DecodingSettings(**decoding))


def by_letter(chat, text):
    """Ids that no tokenizer would choose for this text."""
    return tuple(token for letter in text for token in chat.tokenizer.encode(letter, add_special_tokens=False))


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "llama3"])
def test_an_ordinary_conversation_gets_the_ids_that_transformers_gives_it(name):
    chat = chat_of(family(name))
    messages = [*ASKED, {"role": "assistant", "content": "a < b"}, {"role": "user", "content": "é [x] <y>"}]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert list(chat.context(messages)) == expected["input_ids"]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3"])
def test_text_never_becomes_a_control_token(name):
    chat = chat_of(family(name))
    added = chat.tokenizer.added_tokens_decoder
    spelt = "".join(token.content for token in added.values())

    def context(text):
        results = call_messages([Call("open", {text: text})], [text])
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        return chat.context([*messages, *results], [replace(TOOLS[1], description=text)])

    assert [token for token in context(spelt) if token in added] == [token for token in context("x") if token in added]
    assert chat.tokenizer.decode(context(spelt)).count(spelt) == 8


def test_a_lone_surrogate_is_no_crash():
    chat = chat_of(family("smollm2"))
    assert "a?b" in chat.tokenizer.decode(chat.context([{"role": "user", "content": "a\ud800b"}]))


def test_a_template_that_refuses_a_conversation_is_bad_input():
    with pytest.raises(InputError, match="roles must alternate"):
        chat_of(family("gemma")).context([ASKED[1], ASKED[1]])


class Dictating:
    """An engine that always samples the same ids."""

    def __init__(self, sampled):
        self.sampled = sampled

    def sample(self, prompts):
        return [TokenRow(prompt.context, self.sampled) for prompt in prompts]


def test_sampled_ids_are_trained_on_as_sampled_and_stay_in_later_contexts():
    made = learner(family("smollm2"))
    sampled = (*by_letter(made.chat, PEEK), made.chat.stop_ids[0])
    assert sampled != made.chat.demonstration(Attempt(1).turn(), PEEK).sampled
    policy = ModelPolicy(Dictating(sampled), made.chat, 64, grammar=False, temperature=1.0)
    played = play(Vault(), policy, [Scenario("a", "a", "default", {"code": 2})], seed=0)
    rows = [row for episode in completions_of(played, {"agent"}) for row in episode.rows]
    assert [row.sampled for row in rows] == [sampled] * 3
    assert [len(logprobs) for logprobs in made.engine.token_logprobs(rows)] == [len(sampled)] * 3
    assert rows[2].context[: len(rows[1].context + sampled)] == rows[1].context + sampled
    assert rows[1].context[: len(rows[0].context + sampled)] == rows[0].context + sampled
    last = played[0].transitions[2].turn
    afresh = made.chat.context(last.messages, last.tools)
    assert made.chat.tokenizer.decode(rows[2].context) == made.chat.tokenizer.decode(afresh)
    [judged] = replace(policy, temperature=0.0).answer([TurnRequest(last, 0, played[0].transitions[:2])])
    assert judged.row.context == afresh != rows[2].context


@pytest.mark.parametrize(
    ("name", "remembered", "kept"),
    [("qwen2_5", "freight", True), ("qwen2_5", "cargo", False), ("qwen3", "freight", False)],
    ids=["kept", "rewritten by the environment", "rewritten by the template"],
)
def test_rewritten_history_is_rendered_again(name, remembered, kept):
    chat = chat_of(family(name))
    earlier = TokenRow(chat.context(ASKED), (*by_letter(chat, "freight"), chat.stop_ids[0]))
    messages = [*ASKED, {"role": "assistant", "content": remembered}, {"role": "user", "content": "Again."}]
    context = chat.context(messages, earlier=earlier)
    assert chat.tokenizer.decode(context) == chat.tokenizer.decode(chat.context(messages))
    assert (context != chat.context(messages)) == kept


@pytest.mark.parametrize(("limit", "blamed"), [(None, "context of the model"), (200, "decoding.max_context_tokens")])
def test_a_conversation_can_outgrow_the_context_but_a_first_prompt_must_fit(tiny, limit, blamed):
    chat = chat_of(tiny(), max_context_tokens=limit, reasoning_tokens=10)
    short = Turn(messages=[{"role": "user", "content": "1"}])
    room = (limit or 1024) - chat.prompt_length(short) - chat.preamble_tokens - 5
    fits, overflows = (Turn(messages=[{"role": "user", "content": "1" * (room + more)}]) for more in (1, 2))
    policy = ModelPolicy(learner(tiny()).engine, chat, 5, grammar=True)
    history = [Transition(short, Answer("?"), Verdict(True))]
    answers = policy.answer(
        [TurnRequest(overflows, 0, history), TurnRequest(fits, 0), TurnRequest(overflows, 0, history)]
    )
    assert [answer.out_of_context for answer in answers] == [True, False, True]
    assert policy.answer([TurnRequest(overflows, 0, history)]) == [Answer("", out_of_context=True)]
    with pytest.raises(InputError, match=blamed):
        policy.answer([TurnRequest(overflows, 0)])


def test_a_tiny_model_learns_a_tool_task_of_several_turns_from_its_own_tokens_alone(tmp_path):
    project = Project(tmp_path, family("qwen2_5"))
    (tmp_path / "task.py").write_bytes(Path(vault_env.__file__).read_bytes())
    project.recipe.write_text(yaml.safe_dump(yaml.safe_load(project.recipe.read_text()) | {"env": "task.py:Vault"}))
    sampled, trained = set(), set()
    sample, score = TreeEngine.sample, TreeEngine.score

    def sampling(engine, *arguments):
        sampled.update(rows := sample(engine, *arguments))
        return rows

    def scoring(engine, rows, *arguments, **options):
        scores = score(engine, rows, *arguments, **options)
        trained.update(rows if scores.logprobs_rt.requires_grad else ())
        return scores

    with mock.patch.multiple(TreeEngine, sample=sampling, score=scoring):
        result = project.run(
            *GRPO, "train.steps=6", "train.scenarios_per_step=4", "train.max_new_tokens=128", until="train"
        )
    history = project.mlflow.get_metric_history(result["run_id"], "train/reward_part/alarm")
    guesses = [-metric.value for metric in sorted(history, key=lambda metric: metric.step)]
    assert guesses[-1] < 0.3 < 0.6 < guesses[0], guesses
    assert trained <= sampled
    chat = chat_of(family("qwen2_5"))
    assert {chat.tokenizer.decode(row.context).count("<|im_start|>assistant") for row in trained} == {1, 2, 3}
    assert any("<tool_response>\nCode" in chat.tokenizer.decode(row.context) for row in trained)
    assert all(chat.text(row).startswith("<tool_call>") and "Code" not in chat.text(row) for row in trained)
