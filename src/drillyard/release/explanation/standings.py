"""Each policy's held-out score beside the model's, with the champion among them."""

from dataclasses import dataclass

from drillyard.core.intervals import Interval, paired_difference
from drillyard.release.explanation.records import RunRecords, TaskRecords
from drillyard.release.gate.scores import returns_by_scenario, score_of
from drillyard.storage.records.promotion import CANDIDATE, Played
from drillyard.storage.records.scores import MERGED, TRAINED, Score, is_headline

CHAMPION = "champion"
#: What each of Drillyard's own names for a policy stands for.
MEANINGS = {
    MERGED: "this run's model, as it is registered and served",
    TRAINED: "this run's model, before it was merged",
    CHAMPION: "the champion when this run was judged",
    "start": "before step 1, after any warm start",
    "base": "the base model",
    "blind": "the best script that does not read the prompt",
    "expert": "the task's expert script",
    "random": "the task's script of legal answers",
    "fixed choices": "this model's answers, with each choice held at its best fixed value",
    "earlier champion": "the version that has done best on the regression set",
    "model": "this run's model while it trained",
    "best legal answer": "under ranking, the answer that earned most",
    "worst legal answer": "under ranking, the answer that earned least",
}
#: The rows that the terminal may show besides the best of the task's further scripts.
_MAIN = (MERGED, TRAINED, CHAMPION, "base", "start", "blind", "expert")


@dataclass(frozen=True)
class Standing:
    policy: str
    score: Score
    #: The model's lead over this policy, paired by scenario. The model itself has none.
    lead: Interval | None = None
    version: str = ""

    @property
    def label(self) -> str:
        return f"{self.policy} ({self.version})" if self.version else self.policy


def standings(task: TaskRecords) -> list[Standing]:
    """The model, the champion that it met, and all other policies."""
    board = task.board
    if board is None:
        return []
    own, *others = (
        Standing(name, score, board.differences.get(name))
        for name, score in board.heldout.items()
        if is_headline(name) or name == board.subject
    )
    return [own, *filter(None, [_champion(task)]), *others]


def standing_rows(run: RunRecords) -> list[list[str]]:
    """One table for all tasks, whose first row has the columns' names."""
    rows = [["policy", "return", "the model's gain", "invalid"]]
    for task in run.tasks.values():
        for row in _main_standings(task):
            figures = [str(row.score), str(row.lead or ""), f"{row.score.invalid_rate:.0%}"]
            rows.append([task.labelled(row.label), *figures])
    return rows


def _main_standings(task: TaskRecords) -> list[Standing]:
    """Without those that repeat another, or that matter less."""
    rows = standings(task)
    by_name = {row.policy: row for row in rows}
    if not rows:
        return []
    repeats = {TRAINED} - {rows[0].policy}
    start = by_name.get("start")
    twins = [by_name[name].score for name in ("base", TRAINED) if name in by_name]
    if start and start.score in twins:
        repeats.add("start")
    scripts = [row for row in rows if row.policy not in _MAIN]
    best = max(scripts, key=lambda row: row.score.mean or 0.0, default=None)
    floor = by_name["blind"].score.mean if "blind" in by_name else None
    if best and floor is not None and (best.score.mean or 0.0) <= floor:
        best = None
    return [row for row in rows if row is best or row.policy in set(_MAIN) - repeats]


def _champion(task: TaskRecords) -> Standing | None:
    evidence = task.evidence
    if evidence is None or CHAMPION not in evidence.incumbent:
        return None
    played: Played = evidence.heldout if task.is_trained else evidence.evaluations.get(task.key, {})
    ours, theirs = played.get(CANDIDATE), played.get(evidence.incumbent)
    if not (ours and theirs):
        return None
    lead = paired_difference(returns_by_scenario(ours), returns_by_scenario(theirs))
    version = evidence.incumbent.partition("(")[2].rstrip(")").replace("version ", "v")
    return Standing(CHAMPION, score_of(theirs), lead, version)
