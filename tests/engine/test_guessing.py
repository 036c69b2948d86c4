"""Tokens guessed from earlier answers and from the prompt save passes, and change no token."""

from dataclasses import replace

import pytest
from torch.testing import assert_close

from drillyard.engine.sampler import SamplingRequest
from drillyard.engine.tree import cpu_decoding
from drillyard.engine.tree.guessing import Continuation, Guesser
from tests.engine.test_reuse import reference, two_turns, update
from tests.support.engines import SCHEMA, counted_tokens, learner, prompts


def test_an_earlier_answer_to_the_same_prompt_is_verified_in_a_few_passes_until_the_weights_change(tiny):
    engine = learner(tiny()).engine
    asked, passes = [SamplingRequest(tuple(range(10, 30)), 40, temperature=1.0)], counted_tokens(engine)
    [first] = engine.sample(asked)
    alone = len(passes)
    passes.clear()
    assert engine.sample(asked) == [first]
    assert len(passes) <= 5 < 35 < alone
    passes.clear()
    engine.reset_cache()
    assert engine.sample(asked) == [first]
    assert len(passes) == alone


def test_the_longest_match_in_the_prompt_is_continued(tiny):
    sequence = learner(tiny()).engine.start(SamplingRequest((5, 6, 7, 8, 20, 21, 9, 8, 30), 9))
    for token in (5, 6, 7, 8):
        sequence.write(token)
    found = Guesser().continuation(sequence)
    assert (found.tokens[:3], found.matched) == ([20, 21, 9], 4)


def test_a_kind_of_guess_that_keeps_failing_is_no_longer_run():
    guesser, continuation = Guesser(), Continuation([7, 8, 9], matched=8)
    assert guesser.likely(continuation, 0.5) == [7, 8, 9]
    for _ in range(4):
        guesser.learn(continuation, [3])
    assert guesser.likely(continuation, 0.5) == []


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
@pytest.mark.slow
def test_guesses_right_and_wrong_change_no_token_and_no_gradient(tiny, monkeypatch, schema):
    monkeypatch.setattr(Guesser, "likely", lambda self, continuation, chance: continuation.tokens[:5])
    monkeypatch.setattr(cpu_decoding, "UNSHARED_PASSES", 3)
    plain, tree = learner(tiny(), engine="plain"), learner(tiny())
    # At this temperature a random model often repeats itself, but not always.
    earlier = [replace(asked, max_new_tokens=30) for asked in prompts(plain.chat, schema, 2, temperature=0.15)]
    later = [replace(asked, seed=asked.seed + asked.seed % 2 * 100) for asked in earlier]
    with tree.engine.fixed_weights():
        rows = tree.engine.sample(earlier) + two_turns(tree.engine, later)
        gradients = update(tree.engine, rows)
    assert rows == plain.engine.sample(earlier) + two_turns(plain.engine, later)
    assert_close(gradients, reference(plain.engine.model, rows), atol=2e-3, rtol=1e-4)
