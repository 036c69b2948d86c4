import json
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import jsonschema
import pytest
import torch
from scipy.stats import chisquare

from drillyard.core.errors import InputError
from drillyard.core.recipe.decoding import DecodingSettings
from drillyard.engine.chat import Chat
from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.sequence_state import SequenceState, _at_shares
from drillyard.engine.tree.lanes import Lanes
from drillyard.envs.actions import object_schema
from tests.engine.test_reuse import reference, two_turns, update
from tests.support.engines import SCHEMA, counted_tokens, learner, prompts, reference_scores


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.slow
def test_tree_and_plain_draw_the_same_tokens_at_any_budget(tiny, architecture, schema):
    plain = learner(tiny(architecture), engine="plain")
    asked = prompts(plain.chat, schema)
    expected = plain.engine.sample(asked)
    assert len({row.sampled for row in expected}) > 6
    for budget in (1, 16, 1024):
        tree = learner(tiny(architecture), budget=budget).engine
        tree.cache_tokens = 4 * budget
        assert tree.sample(asked) == expected


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.slow
def test_a_hint_saves_passes_and_changes_no_token(tiny, temperature):
    made = learner(tiny(), lora=None)
    schema = object_schema(dest_node={"enum": [4, 5]}, shipment_volume={"enum": [10, 20]})
    # A little training, after which the model keeps to the schema in some answers and leaves it in others.
    shown = made.engine.sample(prompts(made.chat, schema))
    optimizer = torch.optim.AdamW(made.engine.model.parameters(), lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        (-made.engine.score([replace(row, allowed=None) for row in shown]).logprobs_rt.mean()).backward()
        optimizer.step()
    passes = counted_tokens(made.engine)

    def sampled(asked):
        passes.clear()
        made.engine.reset_cache()
        return made.engine.sample(asked), len(passes)

    free = [replace(prompt, grammar=None) for prompt in prompts(made.chat, schema, 20, temperature)]
    expected, _ = sampled(free)
    kept = [row.sampled in {lesson.sampled for lesson in shown} for row in expected]
    assert any(kept)
    assert temperature == 0 or not all(kept)
    for hint in (schema, SCHEMA, {"type": "array", "uniqueItems": True}):
        assert sampled([replace(prompt, hint=hint) for prompt in free])[0] == expected
    keeper = free[kept.index(True)]
    assert sampled([replace(keeper, hint=schema)])[1] < sampled([keeper])[1] / 2


def test_guessing_goes_on_after_one_wrong_token_but_not_after_two(tiny):
    made = learner(tiny())
    encode = partial(made.chat.tokenizer.encode, add_special_tokens=False)
    schema = object_schema(dest_node={"enum": [4, 5]}, shipment_volume={"enum": [10, 20]})

    def guess_after(text):
        sequence = made.engine.start(SamplingRequest((9,), 40, hint=schema))
        for token in encode(text):
            sequence.write(token)
        return made.chat.tokenizer.decode(sequence.guess())

    assert guess_after('{"dest_node": 4') == ', "shipment_volume": '
    assert guess_after('{"dest_node": 7') == guess_after('{"dest_node": 4')
    assert guess_after('{"dest_node": 77') == guess_after("7") == ""


def test_greedy_sampling_matches_transformers(tiny):
    made = learner(tiny())
    for prompt in prompts(made.chat, samples=1, temperature=0):
        ids = torch.tensor([prompt.context])
        expected = made.engine.model.generate(input_ids=ids, max_new_tokens=prompt.max_new_tokens, do_sample=False)
        assert made.engine.sample([prompt])[0].sampled == tuple(expected[0, ids.shape[1] :].tolist())


@pytest.mark.slow
def test_answers_are_drawn_as_often_as_their_log_probabilities_say(tiny):
    made = learner(tiny())
    [prompt, *_] = prompts(made.chat, object_schema(a={"enum": [1, 2, 3]}, b={"enum": [4, 50]}))
    rows = made.engine.sample([replace(prompt, seed=seed, temperature=0.7) for seed in range(1500)])
    counts = Counter(rows)
    chances = [reference_scores(made.engine.model, row, 0.7)[0].sum().exp().item() for row in counts]
    assert sum(chances) == pytest.approx(1, abs=1e-4)
    assert chisquare(list(counts.values()), [len(rows) * c / sum(chances) for c in chances]).pvalue > 0.01


def test_finished_answers_satisfy_their_schema(tiny):
    made = learner(tiny())
    for row in made.engine.sample(prompts(made.chat, SCHEMA, samples=20)):
        assert row.finished
        assert len(row.allowed) == len(row.sampled)
        jsonschema.validate(json.loads(made.chat.text(row)), SCHEMA)


def test_a_later_turn_reuses_the_cache_and_draws_the_same(tiny):
    plain, tree = learner(tiny(), engine="plain"), learner(tiny())
    [first] = tree.engine.sample(prompts(tree.chat, temperature=0)[:1])
    # The second prompt ends inside the first.
    later = [SamplingRequest((*first.context, *first.sampled, 7, 8), 3), SamplingRequest(first.context[:9], 3)]
    passes = counted_tokens(tree.engine)
    assert tree.engine.sample(later) == plain.engine.sample(later)
    assert sum(passes) < 12 < len(first.context)


def test_the_cache_keeps_other_prompts_until_it_is_full(tiny):
    plain, tree = learner(tiny(), engine="plain").engine, learner(tiny()).engine
    asked = [SamplingRequest(tuple(range(first, first + 30)), 1) for first in (10, 50, 10, 90, 130, 10)]
    tree.cache_tokens, passes = 100, counted_tokens(tree)
    assert [tree.sample([prompt])[0] for prompt in asked] == plain.sample(asked)
    assert passes == [30, 30, 1, 30, 30, 30]


def test_every_listed_end_token_finishes_an_answer(tiny):
    stop_ids = Chat(tiny(eos_token_id=None), DecodingSettings()).stop_ids
    assert stop_ids == (2,)
    folder = tiny(hidden_size=16)
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 106]}')
    chat = Chat(folder, DecodingSettings())
    sequence = SequenceState(SamplingRequest((9,), 5), chat.grammars(), chat.stop_ids)
    for token in (5, 6, 106, 0, 0):
        if not sequence.done:
            sequence.write(token)
    assert (sequence.row().sampled, sequence.row().finished) == ((5, 6, 106), True)


def test_an_unsupported_schema_is_bad_input(tiny):
    with pytest.raises(InputError, match=r"decoding\.grammar"):
        learner(tiny()).engine.sample([SamplingRequest((5,), 5, grammar={"type": "array", "uniqueItems": True})])


@pytest.mark.parametrize("architecture", ["llama", "qwen2"], ids=["no-bias", "bias"])
@pytest.mark.slow
def test_long_answers_move_to_lanes_through_fused_layers_and_draw_the_same(tiny, architecture):
    plain, tree = (learner(tiny(architecture), engine=name) for name in ("plain", "tree"))
    for model in (plain.engine.model, tree.engine.model):
        for name, parameter in model.named_parameters():
            parameter.data += 0.3 * name.endswith("k_proj.base_layer.bias")
    asked = [replace(prompt, max_new_tokens=30 + prompt.seed) for prompt in prompts(plain.chat, samples=2)]
    with tree.engine.fixed_weights(), mock.patch("drillyard.engine.tree.cpu_decoding.Lanes", wraps=Lanes) as moved:
        rows = two_turns(tree.engine, asked)
        gradients = update(tree.engine, rows)
    assert moved.called
    assert rows == two_turns(plain.engine, asked)
    torch.testing.assert_close(gradients, reference(plain.engine.model, rows), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_a_draw_is_the_token_at_which_the_chances_add_up_to_its_number(vocabulary):
    generator = torch.Generator().manual_seed(vocabulary)
    chances = torch.rand(3, vocabulary, generator=generator) ** 9
    chances[1, 3:] = chances[2, :-1] = 0
    shares = torch.cat([torch.rand(597, generator=generator).double(), torch.tensor([0, 0, 0]).double()])
    shares[:3] = 1 - 2**-53
    which = torch.arange(600) % 3
    sums = chances.double().cumsum(dim=1)[which]
    tokens = _at_shares(chances, which, shares)
    own, ends = chances[which, tokens], sums[range(600), tokens]
    assert own.all()
    # Within float32's rounding, its number lies in the token's own stretch of the sum.
    assert ((ends - own / 2 - shares * sums[:, -1]).abs() <= own / 2 + 1e-6 * sums[:, -1]).all()
