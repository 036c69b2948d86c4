"""What a search teaches, with no model."""

import json
from collections import defaultdict
from itertools import count
from random import Random
from statistics import fmean

import pytest

from drillyard.envs import Episode
from drillyard.envs.rollout.environment_task import EnvironmentTask
from drillyard.envs.search.guidance import find_guidance
from drillyard.envs.search.learnt import STEADY
from drillyard.envs.search.valuing import valued_turns
from tests.support.toy_worlds import CodedParcel, Corridor, Gamble, Lottery, Parcel, SilentCorridor, Toy


def taught(world, scenarios=40, trained_on=24, actions=None, progress=0.0, expert=None):
    """Each valued turn, as its world and messages and the value of each word."""
    env = Toy(world)
    drawn = EnvironmentTask(env).draw("train", 100 + scenarios, 0)
    guidance = find_guidance(env, drawn[:100], 0, trained_on, expert)
    return [
        (env.start(scenario), valued.turn.messages, {json.loads(text): value for text, value in valued.values.items()})
        for scenario in drawn[100:]
        for valued in valued_turns(env, guidance, scenario, Random(scenario.id), actions, progress)
    ]


def best(values):
    return {word for word, value in values.items() if value == max(values.values())}


def opening_means(turns):
    """What a player who cannot tell the openings apart is taught there."""
    by_word = defaultdict(list)
    for _, messages, values in turns:
        for word, value in values.items():
            if len(messages) == 1:
                by_word[word].append(value)
    return {word: fmean(values) for word, values in by_word.items()}


def test_a_reward_that_chance_hardly_meets_is_found_and_waiting_costs():
    turns = taught(Corridor, scenarios=6, trained_on=4)
    places = [int(messages[-1]["content"][-1]) for _, messages, _ in turns]
    assert set(places) == set(range(8))
    for place, (world, _, values) in zip(places, turns, strict=True):
        onwards, off = ("left", "right") if world.sides[place] == "l" else ("right", "left")
        assert values[onwards] == 1 and values[onwards] > 2 * values["wait"] and values["wait"] > values[off]


def test_later_in_a_training_the_turns_far_from_the_goal_are_drawn_most():
    def share_near_goal(progress):
        turns = taught(Corridor, scenarios=30, trained_on=4, progress=progress)
        return fmean(messages[-1]["content"][-1] in "567" for _, messages, _ in turns)

    assert share_near_goal(0.5) < 0.15 < share_near_goal(0.0)


def test_replaying_gives_the_values_that_forking_does():
    unforked = type("Unforked", (Corridor,), {"fork": Episode.fork})
    forked, replayed = (taught(world, scenarios=2, trained_on=3) for world in (Corridor, unforked))
    assert forked and [turn[1:] for turn in forked] == [turn[1:] for turn in replayed]


def test_a_state_that_only_the_history_shows_is_searched_too():
    turns = taught(SilentCorridor, scenarios=6, trained_on=4)
    assert {len(messages) // 2 for _, messages, _ in turns} == set(range(8))
    for world, messages, values in turns:
        assert [word[0] for word in best(values)] == [world.sides[len(messages) // 2]]


@pytest.mark.slow
def test_the_look_that_helps_is_taught_and_then_the_decision():
    turns = taught(Parcel)
    assert best(opening_means(turns)) == {"read"}
    informed = [(world, values) for world, messages, values in turns if "Label" in str(messages)]
    assert len(informed) > 20
    assert all(best(values) == {world.door} for world, values in informed)


@pytest.mark.slow
def test_a_look_keeps_its_value_where_only_a_model_could_read_what_it_shows():
    turns = taught(CodedParcel, scenarios=120)
    means = opening_means(turns)
    assert means["read"] > max(means[word] for word in (*Parcel.doors, "wait"))
    informed = [(world, values) for world, messages, values in turns if "Label" in str(messages)]
    assert len(informed) > 20
    assert all(best(values) == {world.door} for world, values in informed)


def knowing_the_code(turn, rng):
    shown = turn.messages[-1]["content"]
    return json.dumps(Parcel.doors[int(shown.split()[1]) % 3] if "Label" in shown else "read")


@pytest.mark.slow
def test_an_expert_guides_only_where_the_reward_alone_falls_short_of_it():
    env = Toy(CodedParcel)
    drawn = EnvironmentTask(env).draw("train", 100, 0)
    assert find_guidance(env, drawn, 0, 4, lambda turn, rng: '"red"').expert is None
    turns = taught(CodedParcel, scenarios=20, trained_on=4, expert=knowing_the_code)
    assert len(turns) > 20
    for world, messages, values in turns:
        assert best(values) == {world.door if "Label" in messages[-1]["content"] else "read"}


@pytest.mark.slow
def test_under_luck_the_answers_are_ordered_by_what_they_earn_on_average():
    env = Toy(Lottery)
    guidance = find_guidance(env, EnvironmentTask(env).draw("train", 600, 0), 0, 24)
    assert guidance.policy.pace is STEADY and not guidance.is_sure
    later = EnvironmentTask(env).draw("heldout", 30, 0)
    turns = [turn for scenario in later for turn in valued_turns(env, guidance, scenario, Random(0))]
    # One play of each answer would put the hinted one first in about half of the turns.
    assert (
        fmean(json.loads(max(turn.values, key=turn.values.get)) in turn.turn.messages[-1]["content"] for turn in turns)
        > 0.8
    )


@pytest.mark.slow
def test_a_bet_that_only_hindsight_wins_is_not_taught():
    assert best(opening_means(taught(Gamble, scenarios=200))) == {"keep"}


def test_the_turns_of_given_answers_are_valued_and_a_repeated_prompt_once():
    class Forgetful(Corridor):
        def act(self, text):
            verdict = super().act(text)
            self.turns = getattr(self, "turns", 0) + 1
            self.messages, self.over = self.messages[-1:], self.over or self.turns == self.most_turns
            return verdict

    [(world, messages, _)] = taught(Forgetful, scenarios=1, trained_on=3, actions=['"wait"'] * 5)
    assert messages == world.messages


def test_a_scenario_that_goes_otherwise_when_it_is_replayed_teaches_nothing():
    starts = count()

    class Drifting(Parcel):
        def begin(self, rng):
            return f"{super().begin(rng)}, call {next(starts)}"

    assert taught(Drifting, scenarios=3, trained_on=3) == []


def test_every_episode_is_closed():
    open_ones = set()

    class Counted(Corridor):
        def begin(self, rng):
            open_ones.add(self)
            return super().begin(rng)

        def fork(self):
            twin = super().fork()
            open_ones.add(twin)
            return twin

        def close(self):
            open_ones.remove(self)

    turns = taught(Counted, scenarios=1, trained_on=3)
    assert turns and open_ones == {world for world, _, _ in turns}
