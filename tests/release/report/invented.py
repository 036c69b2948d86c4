"""Invented episodes, and reports that hold nothing else."""

from itertools import accumulate
from random import Random

from drillyard.release.explanation.sample import Sample
from drillyard.release.report.page import Page, TaskPart
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.transcripts import (
    Exchange,
    RunningTraining,
    Transcript,
    pack,
    rollouts_key,
    running_training_key,
)

RUN = "0123456789abcdef0123456789abcdef"


def episode(scenario, answer, total, *, policy="model", step=None, prompt="What now?", **fields):
    """A rollout if it has a step, and otherwise a held-out episode. A return below 1 is a failure."""
    usual = {
        "set": "heldout" if step is None else "train",
        "parts": {"answer": total},
        "metrics": {},
        "ran_out_of": None,
        "turns": (Exchange("agent", prompt, answer, valid=True),),
        "failed": total is not None and total < 1,
        "reference": 1.0,
    }
    return Transcript(policy=policy, step=step, scenario=scenario, total=total, **usual | fields)


def page_of(episodes, steps=(), **fields):
    sample = episodes if isinstance(episodes, Sample) else Sample(episodes)
    usual = {
        "name": "invented",
        "run_id": RUN,
        "verdict": Explanation(tone="neutral", headline="These episodes are invented."),
    }
    return Page(sample=sample, tasks=[TaskPart(steps=steps)], **usual | fields).html()


def ordinary_episodes(rollouts, evaluated):
    """Prompts of 60 words, and answers of 80 that all differ. The words are as unevenly frequent as a language's."""
    rng = Random(0)
    words = ["".join(rng.choices("etaoinshrdlcum", k=2 + len(str(rank)))) for rank in range(5000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(length):
        return " ".join(rng.choices(words, cum_weights=weights, k=length))

    def played(scenario, prompt, **fields):
        total = min(1.0, rng.uniform(0, 2))
        parts = {"answer": total - 0.1, "format": 0.1}
        return episode(scenario, text(80), total, prompt=prompt, parts=parts, **fields)

    episodes = []
    for number in range(evaluated // 4):
        scenario, prompt = f"heldout-{number}", text(60)
        champion, base = (played(scenario, prompt, policy=policy) for policy in ("champion", "base"))
        expert = episode(scenario, text(80), 1.0, policy="expert", prompt=prompt)
        episodes += [played(scenario, prompt, policy="merged", rival=champion), champion, base, expert]
    for group in range(rollouts // 8):
        scenario, prompt = f"train-{group}", text(60)
        episodes += [played(scenario, prompt, step=1 + group // 2) for _ in range(8)]
    return episodes


def store_rollouts(store, episodes_by_step):
    """Leaves them in the store as a training does that has not ended."""
    store.backend.write(running_training_key(RUN), RunningTraining(key="training").encode())
    for step, episodes in episodes_by_step:
        rows = (
            {"policy": played.policy, "scenario": played.scenario, "return": played.total, "parts": played.parts}
            | {"metrics": played.metrics, "turns": [vars(turn) for turn in played.turns]}
            for played in episodes
        )
        store.backend.write(rollouts_key("training", step, "train"), pack(rows))
