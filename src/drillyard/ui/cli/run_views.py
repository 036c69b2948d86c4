"""Runs, their episodes and a sweep's trials, for a person to read."""

from collections.abc import Sequence
from datetime import datetime
from textwrap import indent
from typing import TYPE_CHECKING

from drillyard.core.intervals import figure
from drillyard.storage.records.transcripts import guarded_set
from drillyard.ui.cli.tables import show_table, show_text

if TYPE_CHECKING:
    from drillyard.pipeline.sweeps.sweep import Sweep
    from drillyard.pipeline.sweeps.trial import Trial
    from drillyard.storage.records.transcripts import Exchange, Transcript
    from drillyard.ui.browsing.runs import RunSummary

SHOWN_CHARACTERS = 600
SHOWN_TURNS = 6
SHOWN_CHANGES = 4
_LABEL_WIDTH = 10


def show_runs(runs: Sequence["RunSummary"]) -> None:
    if not runs:
        show_text("There are no runs yet. `drillyard run RECIPE` starts one.")
        return
    rows = [
        [
            run.name,
            datetime.fromisoformat(run.started).astimezone().strftime("%Y-%m-%d %H:%M"),
            run.state,
            _scores(run),
            (run.model_uri or "").rpartition("/")[2],
            _changes(run),
        ]
        for run in runs
    ]
    columns = ["run", "started", "state", "held-out", "version", "what changed"]
    show_table("Runs, the newest first", columns, rows)


def _scores(run: "RunSummary") -> str:
    if run.score is not None:
        return figure(run.score)
    return ", ".join(f"{name} {figure(score)}" for name, score in run.tasks.items())


def _changes(run: "RunSummary") -> str:
    settings = dict(run.changed)
    files = settings.pop("files", [])
    changes = [*files, *(f"{key}={_clip(str(value), 40)}" for key, value in settings.items())]
    text = " ".join(changes[:SHOWN_CHANGES])
    if len(changes) > SHOWN_CHANGES:
        text += f" and {len(changes) - SHOWN_CHANGES} more"
    return text


def show_episodes(
    run: str, shown: Sequence["Transcript"], total: int, page: int, pages: int, *, full: bool
) -> None:
    if not total:
        show_text(f"{run}: no stored episode fits.")
        return
    for episode in shown:
        _show_episode(episode, full)
    following = f" --page {page + 1} shows the next." if page < pages else ""
    show_text(f"{run}: page {page} of {pages}, of {total} episodes.{following}")
    if page == 1:
        show_text(f"`drillyard show {run} --summary` gives the verdict, and sums up its answers.")


def _show_episode(episode: "Transcript", full: bool) -> None:
    show_text(_heading(episode))
    turns = episode.turns if full else episode.turns[:SHOWN_TURNS]
    results: Sequence[str] = ()
    for turn in turns:
        if full:
            _show_setting(turn)
        if turn.prompt and turn.prompt != "\n".join(results):
            _show_labelled("prompt", turn.prompt, full)
        if turn.reasoning:
            _show_labelled("thought", turn.reasoning, full)
        _show_labelled("answer", turn.answer, full)
        results = turn.results
        for result in results:
            _show_labelled("result", result, full)
        if turn.cut_off:
            _show_labelled("cut off", "at the limit of tokens", full)
        if not turn.valid:
            _show_labelled("invalid", turn.note or "yes", full)
    if len(turns) < len(episode.turns):
        show_text(f"{len(episode.turns) - len(turns)} more turns. --full shows them.")
    rival = episode.rival
    if rival and rival.total != episode.total:
        answer = f" with: {rival.turns[0].answer}" if len(rival.turns) == 1 else ""
        _show_labelled(rival.policy, f"earned {_reward(rival)}{answer}", full)
    show_text("")


def _show_setting(turn: "Exchange") -> None:
    tools = "\n".join(name + signature for name, signature in turn.tools.items())
    for label, text in (("system", turn.system), ("tools", tools), ("earlier", turn.history)):
        if text:
            _show_labelled(label, text, full=True)


def _heading(episode: "Transcript") -> str:
    place = episode.set if episode.step is None else f"{episode.set}, step {episode.step}"
    if episode.task and episode.set != guarded_set(episode.task):
        place = f"{episode.task}, {place}"
    parts = ", ".join(f"{name} {figure(value)}" for name, value in episode.parts.items())
    fields = [f"--- {place}", episode.scenario, episode.policy, f"{_reward(episode)} ({parts})"]
    if episode.failed:
        fields.append("failed")
    if episode.ran_out_of:
        fields.append(f"ran out of {episode.ran_out_of}")
    return " | ".join(fields)


def _show_labelled(label: str, text: str, full: bool) -> None:
    """Prints a text after its label, indented so that none of its lines passes for a label."""
    if not full:
        text = _clip(text, SHOWN_CHARACTERS)
    body = indent(text, " " * _LABEL_WIDTH, lambda line: True)
    show_text(f"{label:<{_LABEL_WIDTH - 1}} {body[_LABEL_WIDTH:]}")


def _reward(episode: "Transcript") -> str:
    return figure(episode.total) or "unscored"


def _clip(text: str, most: int) -> str:
    """Both ends of a long text. A prompt's question usually comes last."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [...] {text[-half:]}"


def show_trials(sweep: "Sweep", winner: "Trial") -> None:
    def rank(trial: "Trial") -> tuple[bool, int, float]:
        return trial is not winner, -len(trial.rounds), -sweep.score(trial)

    tasks = list(winner.latest_scores)
    rows = []
    for trial in sorted(sweep.trials, key=rank):
        number = f"{trial.number} (winner)" if trial is winner else str(trial.number)
        steps = str(max(trial.rounds, default=""))
        scores = ["failed" if trial.error else str(trial.latest_scores[key]) for key in tasks]
        rows.append([number, *trial.settings.values(), steps, *scores])
    returns = [f"validation of {key}" if key else "validation return" for key in tasks]
    show_table("Trials, with 95% intervals", ["trial", *winner.settings, "steps", *returns], rows)
