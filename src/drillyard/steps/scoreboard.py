"""Several players on the same held-out scenarios: scores, intervals and paired differences."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from drillyard.report.tables import write_csv
from drillyard.rollout.policy import BLIND_PREFIX
from drillyard.rollout.records import write_lines
from drillyard.stats.intervals import CONFIDENCE, Interval, mean_interval, paired_difference
from drillyard.steps.context import Context
from drillyard.steps.players import EpisodeResult, ModelPlayer, Player, Plays
from drillyard.steps.scenarios import EPISODES, HELDOUT, read_scenarios
from drillyard.store import Manifest, Store
from drillyard.store.manifest import Record

SCORES, PLAYED = "scores.json", "episodes.json"


class Score(Interval):
    invalid_rate: float
    #: The share of episodes that ran out of turns or context.
    ran_out_rate: float
    by_difficulty: dict[str, Interval]
    by_role: dict[str, Interval]
    #: The environment's own metrics, where episodes reached their end.
    metrics: dict[str, Interval]


class Scoreboard(Record):
    confidence: float = CONFIDENCE
    #: The player that `differences` are taken from.
    subject: str
    heldout: dict[str, Score]
    episodes: dict[str, Score]
    #: The subject minus each other player, paired by scenario.
    differences: dict[str, Interval]
    episode_differences: dict[str, Interval]
    #: How often each model is invalid without the grammar.
    unconstrained_invalid_rate: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        board = self.model_dump(mode="json", exclude={"format"})
        return {"scores": board.pop("heldout"), **board}


class AllPlays(Record):
    heldout: dict[str, Plays]
    episodes: dict[str, Plays]


def scoreboard_inputs(context: Context, scenarios: Manifest, players: Sequence[Player]) -> dict[str, Any]:
    recipe = context.recipe
    return {
        "env": context.env_identity,
        "seed": recipe.seed,
        "heldout": scenarios.digest_under(HELDOUT),
        "episodes": scenarios.digest_under(EPISODES),
        "unconstrained": recipe.evaluate.unconstrained,
        "players": [[player.name, player.identity(recipe.decoding.grammar)] for player in players],
    }


def write_scoreboard(context: Context, scenarios: Manifest, players: Sequence[Player], folder: Path) -> Scoreboard:
    """The first player is the subject."""
    from drillyard.report.plots import plot_scores

    heldout, episodes = (read_scenarios(context.store, scenarios, name) for name in (HELDOUT, EPISODES))
    unconstrained = heldout[: context.recipe.evaluate.unconstrained]
    plays = AllPlays(heldout={}, episodes={})
    invalid_rates = {}
    for player in players:
        plays.heldout[player.name] = player.plays(heldout)
        if episodes:
            plays.episodes[player.name] = player.plays(episodes)
        if unconstrained and context.recipe.decoding.grammar and isinstance(player, ModelPlayer):
            invalid_rates[player.name] = _invalid_rate(player.plays(unconstrained, unconstrained=True).episodes)
        player.release()
    subject = players[0].name
    board = Scoreboard(
        subject=subject,
        heldout={name: score_of(played.episodes) for name, played in plays.heldout.items()},
        episodes={name: score_of(played.episodes) for name, played in plays.episodes.items()},
        differences=differences_of(subject, plays.heldout),
        episode_differences=differences_of(subject, plays.episodes),
        unconstrained_invalid_rate=invalid_rates,
    )
    (folder / SCORES).write_bytes(board.encode())
    (folder / PLAYED).write_bytes(plays.encode())
    write_csv(folder / "scores.csv", _score_rows(board))
    write_csv(folder / "episodes.csv", _episode_rows(plays))
    write_lines(folder / "episodes.jsonl", _episode_rows(plays))
    plot_scores(
        {name: score for name, score in board.heldout.items() if is_headline(name)}, folder / "before_after.png"
    )
    return board


def is_headline(name: str) -> bool:
    """In charts and closing tables, `blind` stands for its family."""
    return not name.startswith(BLIND_PREFIX)


def read_scoreboard(store: Store, manifest: Manifest) -> Scoreboard:
    return store.load(Scoreboard, manifest, SCORES)


def read_plays(store: Store, manifest: Manifest) -> AllPlays:
    return store.load(AllPlays, manifest, PLAYED)


def _invalid_rate(episodes: Sequence[EpisodeResult]) -> float:
    turns = fmean(episode.turns for episode in episodes)
    return fmean(episode.invalid_turns for episode in episodes) / turns if turns else 0.0


def score_of(episodes: Sequence[EpisodeResult]) -> Score:
    difficulties = dict.fromkeys(episode.difficulty for episode in episodes)
    roles = dict.fromkeys(episode.role for episode in episodes)
    metrics = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    return Score(
        **mean_interval(episode.total for episode in episodes).model_dump(),
        invalid_rate=_invalid_rate(episodes),
        by_difficulty={d: mean_interval(e.total for e in episodes if e.difficulty == d) for d in difficulties},
        by_role={role: mean_interval(e.total for e in episodes if e.role == role) for role in roles},
        ran_out_rate=fmean(episode.ran_out_of is not None for episode in episodes),
        metrics={name: mean_interval(episode.metrics.get(name) for episode in episodes) for name in metrics},
    )


def differences_of(subject: str, plays: dict[str, Plays]) -> dict[str, Interval]:
    others = {name: played for name, played in plays.items() if name != subject}
    return {name: paired_difference(plays[subject].returns, played.returns) for name, played in others.items()}


def _score_rows(board: Scoreboard) -> list[dict[str, Any]]:
    sets = {"heldout": (board.heldout, board.differences), "episodes": (board.episodes, board.episode_differences)}
    return [
        {"set": set_name, "policy": name, **score.model_dump(exclude={"by_difficulty", "by_role", "metrics"})}
        | {f"lead_{key}": getattr(leads.get(name), key, None) for key in ("mean", "low", "high")}
        | {f"metric_{key}": metric.mean for key, metric in score.metrics.items()}
        for set_name, (scores, leads) in sets.items()
        for name, score in scores.items()
    ]


def _episode_rows(plays: AllPlays) -> list[dict[str, Any]]:
    return [
        {"set": set_name, "policy": name, **episode.model_dump(exclude={"parts", "metrics"})}
        | {f"part_{key}": value for key, value in episode.parts.items()}
        | {f"metric_{key}": value for key, value in episode.metrics.items()}
        for set_name, by_player in (("heldout", plays.heldout), ("episodes", plays.episodes))
        for name, played in by_player.items()
        for episode in played.episodes
    ]
