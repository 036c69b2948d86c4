import base64
import gzip
import json
import math
import re
from random import Random

import pytest

from drillyard.core.errors import DamagedError
from drillyard.release.explanation import sample
from drillyard.release.explanation.sample import read_sample
from drillyard.release.report import page
from drillyard.release.report.comparison import Comparison
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.transcripts import Exchange, rollouts_key
from drillyard.storage.store import open_store
from drillyard.storage.transcripts import training_episodes
from tests.release.report.invented import RUN, episode, page_of, store_rollouts


def embedded_texts(content):
    data = re.search(rb'<script id="data"[^>]*>(.*?)</script>', content)[1]
    return json.loads(gzip.decompress(base64.b64decode(data)))["texts"]


def noise(rng, length):
    return base64.b85encode(rng.randbytes(length)).decode()[:length]


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"), tmp_path)


def test_long_incompressible_answers_lose_their_middle_before_any_episode_is_left_out():
    rng = Random(0)
    content = page_of([episode(f"s{n}", f"<{n}>{noise(rng, 12_000)}</{n}>", 0.0, step=1) for n in range(500)])
    assert len(content) < 5_000_000
    ends = {match[1] for text in embedded_texts(content) if (match := re.fullmatch(r"<(\d+)>.*left out.*</\1>", text))}
    assert len(ends) == 500
    assert b"have lost their middle" in content
    assert f"For the whole record, run <code>drillyard show {RUN}".encode() in content


def test_where_room_runs_out_the_regressions_and_each_groups_extremes_stay(monkeypatch):
    monkeypatch.setattr(page, "MAX_BYTES", 150_000)
    rng, episodes = Random(0), []

    def played(name, scenario, total, **fields):
        return episode(scenario, f"{name} {scenario} {noise(rng, 200)}", total, **fields)

    for n in range(300):
        rival = played("champion", f"h{n}", 1.0, policy="champion")
        episodes += [rival, played("candidate", f"h{n}", float(n % 30 > 0), policy="merged", rival=rival)]
    for step in range(100):
        ranks = {"worst": 0.0, "best": 1.0} | {f"between{n}": n / 10 for n in range(1, 7)}
        episodes += [played(name, f"t{step}", total, step=step) for name, total in ranks.items()]
    content = page_of(episodes)
    assert 130_000 < len(content) < 150_000
    kept = {tuple(text.split()[:2]) for text in embedded_texts(content)}
    assert kept >= {(name, f"h{n}") for name in ("candidate", "champion") for n in range(0, 300, 30)}
    assert kept >= {(name, f"t{step}") for name in ("best", "worst") for step in range(100)}
    assert b"of 1,400 episodes are left out" in content


def test_a_long_episode_keeps_its_ends_and_its_first_invalid_turn():
    turns = tuple(Exchange("agent", "", f"move {n}", valid=n != 2500) for n in range(1, 5001))
    content = page_of([episode("long", "", 0.0, step=1, turns=turns)])
    assert {"move 1", "move 2500", "Turn 2500 of 5000", "move 5000"} <= set(texts := embedded_texts(content))
    assert "move 2000" not in texts
    assert b"more than 400 turns" in content


def test_a_huge_failure_or_recipe_leaves_the_page_small():
    huge = "<" * 1_000_000
    assert (
        len(
            page_of(
                [],
                verdict=Explanation(tone="bad", headline=huge, details=[huge] * 1000, failed=[huge] * 1000),
                recipe=huge,
            )
        )
        < 5_000_000
    )


def test_what_rewards_log_has_curves_up_to_a_number():
    logged = {f"metric/m{n:02}": float(n) for n in range(20)}
    text = page_of([], steps=[{"step": 1, "reward": math.nan} | logged, {"step": 2, "reward": 1.0} | logged]).decode()
    assert re.findall(r"<figcaption>(.*?) <", text) == ["return", *(f"metric: m{n:02}" for n in range(16))]
    assert "4 more reward parts and metrics" in text
    assert not re.search(r"\bnan\b|<script", text)


def test_a_ranked_draw_stands_beside_the_best_and_the_worst_legal_answer():
    policies = {"model": 0.5, "best legal answer": 1.0, "worst legal answer": 0.0}
    comparison = Comparison([episode("s", "", total, policy=name, step=1) for name, total in policies.items()])
    assert [comparison.episodes[place].policy for _, place in comparison.columns[0]] == list(policies)


def test_a_training_that_was_stopped_has_its_rollouts_and_their_curve(store):
    store_rollouts(store, [(step, [episode("s", f"said {step}", t) for t in (0.0, step)]) for step in (1, 2, 3)])
    read = read_sample(store, RUN)
    assert [(step["step"], step["reward"]) for step in read.returns_by_step()] == [(1, 0.5), (2, 1.0), (3, 1.5)]
    assert "said 3" in embedded_texts(page_of(read))
    assert not read.gaps


def test_of_a_long_training_only_some_steps_are_read(store, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROLLOUTS", 44)
    store_rollouts(store, [(step, [episode("s", "", 0.0)] * 4) for step in range(101)])
    # Reading any of these would be reported as damage.
    for step in set(range(101)) - set(range(0, 101, 10)):
        store.backend.write(rollouts_key("training", step, "train"), b"not gzip")
    read = read_sample(store, RUN)
    assert [played.step for played in read.episodes[::4]] == list(range(0, 101, 10))
    assert read.gaps == ["This page draws on 11 of the 101 training steps, evenly spaced."]


WHOLE = gzip.compress(b"{}", mtime=0)


@pytest.mark.parametrize(
    "data", [b"not gzip", b"", WHOLE[:-4], WHOLE[:10] + b"\xff" + WHOLE[11:]], ids=["other", "empty", "cut", "garbled"]
)
def test_damaged_rollouts_are_named_and_the_other_steps_are_still_shown(store, data):
    store_rollouts(store, [(step, [episode("s", f"said {step}", 0.0)]) for step in range(3)])
    store.backend.write(rollouts_key("training", 1, "train"), data)
    read = read_sample(store, RUN)
    assert [played.step for played in read.episodes] == [0, 2]
    assert b"00000001.train.jsonl.gz is damaged" in page_of(read)
    with pytest.raises(DamagedError, match=r"00000001\.train"):
        training_episodes(store, RUN)
