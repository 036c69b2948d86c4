import pytest

from drillyard.errors import InputError
from drillyard.gate.rules1 import all_passed, judge
from drillyard.recipe import load_recipe
from drillyard.recipe.promote import PromoteSettings
from drillyard.records.promotion import CANDIDATE, Evidence
from drillyard.records.scores import EpisodeResult


def episodes(easy, hard, *, invalid=0, **metrics):
    """A hundred easy episodes as the buyer, then twenty hard ones as the seller."""
    rows = [("easy", "buyer", easy)] * 100 + [("hard", "seller", hard)] * 20
    facts = {"turns": 4, "invalid_turns": invalid, "ran_out_of": None, "metrics": metrics}
    return [
        EpisodeResult(scenario=str(number), difficulty=level, role=role, total=total, parts={"profit": total}, **facts)
        for number, (level, role, total) in enumerate(rows)
    ]


BETTER_BUT_NOT_WHEN_HARD = {CANDIDATE: episodes(1, -0.5, invalid=1, cost=7), "champion": episodes(0, 0, cost=5)}
EQUAL = {CANDIDATE: episodes(0, 0), "champion": episodes(0, 0)}


def verdict(confirmation=BETTER_BUT_NOT_WHEN_HARD, whole=EQUAL, **settings):
    sets = {"heldout": BETTER_BUT_NOT_WHEN_HARD, "episodes": whole, "confirmation": confirmation}
    return judge(Evidence(settings=PromoteSettings(**settings), incumbent="champion", **sets))


def test_a_winner_must_win_again_on_fresh_scenarios():
    assert all_passed(verdict())
    assert [(c.stage, c.passed) for c in verdict(EQUAL)] == [("trial", True), ("confirmation", False)]
    assert not all_passed(verdict({}))
    assert all_passed(verdict({}, confirm_scenarios=0))


def test_the_recipe_sets_the_least_gain_and_the_confidence():
    assert not all_passed(verdict(min_gain=0.65))
    assert all_passed(verdict(min_gain=0.65, confidence=0.8))


@pytest.mark.parametrize(
    ("holds", "broken", "named"),
    [
        ({"max_drop": 0}, {"each": "difficulty"}, "difficulty hard"),
        ({"each": "role", "max_drop": 0.6}, {"max_drop": 0.4}, "role seller"),
        ({"metric": "cost", "max_rise": 2}, {"max_rise": 1}, "cost"),
        ({"metric": "invalid_rate", "at_most": 0.25}, {"at_most": 0.2}, "invalid_rate"),
        ({"metric": "profit", "at_least": 0.7}, {"confidence": 0.95}, "whole interval"),
        ({"at_least": 0.5}, {"set": "episodes"}, "whole-episode return"),
        ({"metric": "cost", "at_most": 9}, {"metric": "costs"}, "Did you mean cost?"),
    ],
)
def test_a_broken_guardrail_stops_a_winner(holds, broken, named):
    assert all_passed(verdict(guardrails=[holds]))
    (failed,) = [comparison for comparison in verdict(guardrails=[holds | broken]) if not comparison.passed]
    assert failed.stage == "guardrail"
    assert named in failed.reason


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["promote.guardrails=[{metric: cost}]"], "sets no limit"),
        (["promote.guardrails=[{at_least: 2, at_most: 1}]"], "Swap"),
        (["promote.guardrails=[{set: episodes, max_drop: 1}]", "evaluate.episodes=0"], "evaluate.episodes"),
        (["publish.hub_repo=router"], "OWNER/NAME"),
        (["publish.hub_repo=team/../router"], "OWNER/NAME"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_recipe(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("logiflow-quick", overrides)
