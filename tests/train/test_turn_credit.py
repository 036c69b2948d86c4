"""Each turn's credit, on courses whose right credit is known."""

from dataclasses import replace
from math import nan
from random import Random
from statistics import correlation, fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.core.errors import InputError
from drillyard.core.rows import TokenRow
from drillyard.envs import Outcome, Scenario, Turn, Verdict
from drillyard.envs.task import Answer, Trajectory, Transition
from drillyard.train.grpo import Grpo, Rollouts
from drillyard.train.history import TrainingHistory
from drillyard.train.turn_credit import Course, Visit, turn_credits
from tests.train.rig import settings


def simulated(play, groups=16):
    """Each turn's answer and credit, and its episode's advantage. `play` gives (news, answer, reward) and a total."""
    rng = Random(0)
    plays = [play(rng) for _ in range(8 * groups)]
    courses = [
        Course(str(index // 8), "agent", [Visit(news, rng.getrandbits(40), pay) for news, _, pay in turns], total)
        for index, (turns, total) in enumerate(plays)
    ]
    totals = np.array([total for _, total in plays]).reshape(groups, 8)
    advantages = (totals - totals.mean(axis=1, keepdims=True)).ravel()
    return [
        (index, answer, credit, advantage)
        for (turns, _), credits, advantage in zip(plays, turn_credits(courses), advantages, strict=True)
        for index, ((_, answer, _), credit) in enumerate(zip(turns, credits, strict=True))
    ]


def test_a_reward_for_a_step_goes_to_that_step():
    def play(rng):
        answers = [rng.randrange(2) for _ in range(10)]
        return [(0, answer, answer) for answer in answers], sum(answers)

    _, answers, credits, advantages = zip(*simulated(play), strict=True)
    assert correlation(answers, credits) > 1.7 * correlation(answers, advantages) > 0


def test_without_rewards_for_steps_a_turn_is_credited_with_the_state_that_it_leads_to():
    def play(rng):
        answers = [rng.randrange(2) for _ in range(8)]
        return [(sum(answers[:index]) - 10 * index, answer, 0) for index, answer in enumerate(answers)], sum(answers)

    _, answers, credits, advantages = zip(*simulated(play, groups=32), strict=True)
    assert correlation(answers, credits) > 1.4 * correlation(answers, advantages) > 0


def test_an_answer_whose_effect_no_prompt_shows_keeps_half_of_its_credit():
    def play(rng):
        answers = [rng.randrange(2) for _ in range(12)]
        return [(0, answer, 0) for answer in answers], answers[0]

    turns = simulated(play, groups=64)

    def gain(place):
        by_answer = [[credit for index, answer, credit, _ in turns if (index, answer) == (place, n)] for n in (0, 1)]
        return fmean(by_answer[1]) - fmean(by_answer[0])

    assert gain(0) == pytest.approx(0.5, abs=0.05)
    assert gain(5) == pytest.approx(0, abs=0.08)


VISITS = st.builds(Visit, st.integers(0, 2), st.integers(0, 4), st.integers(-3, 3))
GROUP = st.lists(st.tuples(st.lists(VISITS, min_size=1, max_size=4), st.integers(-9, 9)), min_size=2, max_size=4)


@given(st.lists(GROUP, min_size=1, max_size=3), st.integers(-100, 100))
def test_what_a_scenario_pays_whatever_is_done_changes_no_credit(groups, gift):
    def credits(gift):
        courses = [
            Course(str(number), "agent", visits, total + gift * number)
            for number, group in enumerate(groups)
            for visits, total in group
        ]
        return np.concatenate(turn_credits(courses))

    np.testing.assert_allclose(credits(gift), credits(0), atol=1e-6)


def episode(scenario, sample, pays):
    transitions = [
        Transition(Turn(messages=()), Answer("", TokenRow((1, index), (2,))), Verdict(True, rewards={"pay": pay}))
        for index, pay in enumerate(pays)
    ]
    outcome = Outcome({"agent": {"pay": sum(pays)}})
    return Trajectory(Scenario(scenario, scenario, "easy", {}), sample, tuple(transitions), outcome)


@pytest.mark.parametrize("plain", [False, True])
def test_grpo_credits_the_turns_of_an_episode_apart_and_pays_for_no_flat_group(plain):
    pays = {"varied": [(1, 0), (0, 1), (1, 1), (0, 0)] * 4, "flat": [(1, 0), (0, 1)]}
    played = [episode(name, sample, own) for name, group in pays.items() for sample, own in enumerate(group)]
    batch = Grpo(settings(), 9, TrainingHistory(), plain=plain).credit(Rollouts(played, {"agent"}))
    signs = [tuple(np.sign(batch.turn_credit[id(episode)])) for episode in played]
    assert signs[-4:] == [(1, 1), (-1, -1), (0, 0), (0, 0)]
    assert signs[:2] == ([(0, 0), (0, 0)] if plain else [(1, -1), (-1, 1)])
    assert len(batch.examples) == (8 if plain else 16)


def test_a_steps_reward_that_is_no_number_is_refused():
    broken = replace(episode("s", 0, (nan, 1)), outcome=Outcome({"agent": {"pay": 1}}))
    with pytest.raises(InputError, match="add up to nan in scenario s"):
        Grpo(settings(), 9, TrainingHistory()).credit(Rollouts([broken], {"agent"}))
