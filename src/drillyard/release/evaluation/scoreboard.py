"""Several players on the same held-out scenarios: scores, intervals and paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drillyard.core.scenario import Scenario
from drillyard.envs.rollout.records import write_lines
from drillyard.release.evaluation.player import Player
from drillyard.release.gate.scores import differences_of, invalid_rate, score_of
from drillyard.release.report.tables import write_csv
from drillyard.storage.keys import Identified
from drillyard.storage.records.scores import PLAYED, SCORES, AllPlays, Scoreboard, is_headline
from drillyard.storage.records.transcripts import (
    HELDOUT_SET,
    NO_GRAMMAR,
    WHOLE_EPISODES,
    write_transcripts,
)

_BOUNDS = ("mean", "low", "high")


@dataclass(frozen=True)
class ScoreboardInputs:
    #: The first is the subject, whose lead over the others is measured.
    players: Sequence[Player]
    heldout: Identified[list[Scenario]]
    whole_episodes: Identified[list[Scenario]]
    #: The names of the players that play no whole episodes.
    heldout_only: Sequence[str] = ()
    #: The names of those that play the held-out scenarios without their grammar too.
    without_grammar: Sequence[str] = ()
    #: They play only so many of the first that way, if it is set.
    most_without_grammar: int | None = None
    #: A player's name shapes a scoreboard, though it does not shape the player's plays.
    names: Sequence[str] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", [player.name for player in self.players])


def write_scoreboard(inputs: ScoreboardInputs, folder: Path) -> None:
    """Plays every player, and writes the scores, the episodes and their transcripts."""
    subject = inputs.players[0]
    heldout = inputs.heldout.value
    plays = AllPlays(heldout={}, episodes={})
    invalid_rates = {}
    transcripts = []
    for player in inputs.players:
        # First, since most of these answers also hold under the grammar, and are then reused.
        if player.name in inputs.without_grammar and player.uses_grammar and heldout:
            tried = heldout[: inputs.most_without_grammar]
            unconstrained = player.plays(tried, unconstrained=True)
            invalid_rates[player.name] = invalid_rate(unconstrained.episodes)
            transcripts += player.transcripts(tried, NO_GRAMMAR, unconstrained=True)
        whole_episodes = [] if player.name in inputs.heldout_only else inputs.whole_episodes.value
        for set_name, scenarios, by_player in (
            (HELDOUT_SET, heldout, plays.heldout),
            (WHOLE_EPISODES, whole_episodes, plays.episodes),
        ):
            if not scenarios:
                continue
            by_player[player.name] = player.plays(scenarios)
            if is_headline(player.name) or player is subject:
                transcripts += player.transcripts(scenarios, set_name)
        player.release()

    board = Scoreboard(
        subject=subject.name,
        heldout={name: score_of(played.episodes) for name, played in plays.heldout.items()},
        episodes={name: score_of(played.episodes) for name, played in plays.episodes.items()},
        differences=differences_of(subject.name, plays.heldout),
        episode_differences=differences_of(subject.name, plays.episodes),
        unconstrained_invalid_rate=invalid_rates,
    )
    _write_files(board, plays, folder)
    write_transcripts(folder, transcripts)


def _write_files(board: Scoreboard, plays: AllPlays, folder: Path) -> None:
    from drillyard.release.report.plots import plot_scores

    (folder / SCORES).write_bytes(board.encode())
    (folder / PLAYED).write_bytes(plays.encode())
    write_csv(folder / "scores.csv", _score_rows(board))
    episode_rows = _episode_rows(plays)
    write_csv(folder / "episodes.csv", episode_rows)
    write_lines(folder / "episodes.jsonl", episode_rows)
    headlines = {name: score for name, score in board.heldout.items() if is_headline(name)}
    plot_scores(headlines, folder / "before_after.png")


def _score_rows(board: Scoreboard) -> list[dict[str, Any]]:
    rows = []
    for set_name, scores, leads in (
        (HELDOUT_SET, board.heldout, board.differences),
        (WHOLE_EPISODES, board.episodes, board.episode_differences),
    ):
        for name, score in scores.items():
            row: dict[str, Any] = {"set": set_name, "policy": name}
            row |= score.model_dump(exclude={"by_difficulty", "by_role", "metrics"})
            row |= {f"lead_{bound}": getattr(leads.get(name), bound, None) for bound in _BOUNDS}
            row |= {f"metric_{key}": metric.mean for key, metric in score.metrics.items()}
            rows.append(row)
    return rows


def _episode_rows(plays: AllPlays) -> list[dict[str, Any]]:
    rows = []
    for set_name, by_player in ((HELDOUT_SET, plays.heldout), (WHOLE_EPISODES, plays.episodes)):
        for name, played in by_player.items():
            for episode in played.episodes:
                row: dict[str, Any] = {"set": set_name, "policy": name}
                row |= episode.model_dump(exclude={"parts", "metrics"})
                row |= _prefixed("part_", episode.parts) | _prefixed("metric_", episode.metrics)
                rows.append(row)
    return rows


def score_metrics(board: Scoreboard) -> dict[str, float | None]:
    """A scoreboard's figures, under the names that MLflow shows."""
    metrics: dict[str, float | None] = {}
    for name in filter(is_headline, board.heldout):
        heldout = board.heldout[name].model_dump(include={*_BOUNDS, "invalid_rate"})
        heldout["unconstrained_invalid_rate"] = board.unconstrained_invalid_rate.get(name)
        metrics |= _prefixed(f"heldout/{name}/", heldout)
        if name in board.differences:
            lead = board.differences[name].model_dump(include=set(_BOUNDS))
            metrics |= _prefixed(f"lead/{board.subject}_over_{name}/", lead)
        if name in board.episodes:
            whole = board.episodes[name]
            means = {key: metric.mean for key, metric in whole.metrics.items()}
            metrics |= _prefixed(f"episodes/{name}/", {"return": whole.mean} | means)
    return metrics


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}
