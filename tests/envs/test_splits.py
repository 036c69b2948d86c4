from collections import Counter

from drillyard.envs import Span
from drillyard.envs.logiflow.environment import LogiFlow
from drillyard.envs.splits import draw_scenarios, split_of

ENV = LogiFlow()


def draw(split, count, seed, span=None):
    return draw_scenarios(ENV, split, count, ENV.difficulties, span or Span(), seed)


def test_no_episode_changes_its_split_whatever_the_seed():
    class FewEpisodes(LogiFlow):
        def episodes(self, difficulty, rng):
            yield from map(str, rng.sample(range(200), 200))

    seen = {
        split: {
            s.episode for seed in range(5) for s in draw_scenarios(FewEpisodes(), split, 500, ["easy"], Span(), seed)
        }
        for split in ("train", "validation", "heldout")
    }
    assert sum(map(len, seen.values())) == len(set().union(*seen.values())) == 200


def test_the_table_of_splits_never_changes():
    # Stored champions were gated under it.
    assert "".join(split_of(str(number))[0] for number in range(20)) == "vtthtvhttttthhtttthv"


def test_every_leading_part_is_stratified_and_from_distinct_episodes():
    drawn = draw("heldout", 30, 1)
    assert len({scenario.episode for scenario in drawn}) == 30
    assert Counter(scenario.difficulty for scenario in drawn[:9]) == {"easy": 3, "medium": 3, "hard": 3}
    assert draw("heldout", 9, 1) == drawn[:9] != draw("heldout", 9, 2)


def test_scenarios_start_at_the_beginning_or_in_the_middle():
    def first_turns(span):
        return {ENV.start(scenario).turn().index for scenario in draw("train", 12, 0, span)}

    assert first_turns(Span()) == {0}
    assert len(first_turns(Span(mid_episode=True, horizon=1))) > 6
