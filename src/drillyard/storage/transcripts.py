"""Reading the episodes of a run, however far it has come."""

import json
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import PurePosixPath
from typing import Any

from drillyard.core.errors import DamagedError
from drillyard.core.recipe.tasks import TaskKey
from drillyard.storage import formats
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.plan import Plan, StepRecord, run_key
from drillyard.storage.records.promotion import DECISION, Decision
from drillyard.storage.records.scores import MERGED, TRAINED
from drillyard.storage.records.steps import Step
from drillyard.storage.records.training import ROLLOUTS_FILE
from drillyard.storage.records.transcripts import (
    EXPERT_RETURN,
    LEARNER,
    TRAINING,
    TRANSCRIPTS,
    WHOLE_EPISODES,
    Exchange,
    RunningTraining,
    Transcript,
    guarded_set,
    is_less,
    rollouts_folder,
    running_training_key,
    unpack,
)
from drillyard.storage.results import is_removed, read_plan, read_plays
from drillyard.storage.store import Store

Row = Mapping[str, Any]
#: A task, a set, a scenario and a step.
_Group = tuple[str | None, str, str, int | None]

#: The candidate's rival is the first of these that played the same scenario.
_RIVALS = ("champion", "start", "base")
#: A task has full marks if the best answer reaches its top return in this share of the scenarios
#: in which answers earn differently.
_FULL_MARKS_SHARE = 0.8


def evaluated_episodes(
    store: Store, run_id: str, decision: Decision | None = None
) -> list[Transcript]:
    """All that the run's evaluation and its gate played. A `decision` has no record yet."""
    scored = _record(store, run_id, Step.PUBLISH) or _record(store, run_id, Step.EVALUATE)
    if scored is None:
        return []
    guarded = []
    if scored.tasks:
        tasks = read_plan(store, run_id).recipe.tasks
        guarded = [name for name, task in tasks.items() if not task.weight]
    rows = _rows_of_tasks(store, scored.results)
    for index, row in enumerate(rows):
        if row.get("task") in guarded:
            rows[index] = {**row, "set": guarded_set(row["task"])}
    decided = None if decision else _result(store, run_id, Step.PROMOTE)
    if decided:
        decision = store.load(Decision, decided, DECISION)
    if decision and decision.evidence:
        rows += _rows(store, decision.evidence)
    return _with_rivals(rows, None, _RIVALS)


def episodes_in(
    store: Store, results: Mapping[TaskKey, Manifest], subject: str, rivals: Sequence[str]
) -> list[Transcript]:
    """The episodes of each task's evaluation."""
    return _with_rivals(_rows_of_tasks(store, results), subject, rivals)


def _rows_of_tasks(store: Store, results: Mapping[TaskKey, Manifest]) -> list[Row]:
    return [
        {**row, "task": key or None}
        for key, result in results.items()
        for row in _rows(store, result)
    ]


def _with_rivals(
    played: Iterable[Row], subject: str | None, rivals: Sequence[str]
) -> list[Transcript]:
    """The rows as transcripts. Of two for the same play, the later one counts."""
    rows = {(row.get("task"), row["set"], row["policy"], row["scenario"]): row for row in played}
    episodes = judged(rows.values())
    found = dict(zip(rows, episodes, strict=True))
    subject = subject or candidate_of(episodes)

    def with_rival(episode: Transcript) -> Transcript:
        for name in rivals:
            rival = found.get((episode.task, episode.set, name, episode.scenario))
            if rival and name != subject:
                return replace(episode, rival=rival)
        return episode

    return [with_rival(episode) if episode.policy == subject else episode for episode in episodes]


def candidate_of(episodes: Iterable[Transcript]) -> str:
    """The name under which a run's own model played."""
    return MERGED if any(episode.policy == MERGED for episode in episodes) else TRAINED


def training_steps(store: Store, run_id: str) -> list[int]:
    """The steps whose episodes are in the store by now."""
    steps = {step for step, _ in _rollout_files(store, run_id).values()}
    if not steps:
        steps = {row["step"] for row in _logged_rollouts(store, run_id)}
    return sorted(steps)


def training_episodes(
    store: Store,
    run_id: str,
    steps: Container[int] | None = None,
    damage: list[DamagedError] | None = None,
) -> list[Transcript]:
    """The rollouts and validation rounds of those steps, or of all.

    If `damage` is given, a damaged file is skipped and its error is added there.
    """
    rows: list[Row] = []
    files = _rollout_files(store, run_id)
    for key, (step, set_name) in files.items():
        data = store.backend.read(key) if steps is None or step in steps else None
        if data is None:
            continue
        try:
            stored = unpack(data, store.backend.locate(key))
        except DamagedError as error:
            if damage is None:
                raise
            damage.append(error)
        else:
            rows += [row | {"set": set_name, "step": step} for row in stored]

    # A step has no file if it was taken under other code, before the training was resumed.
    with_file = {step for step, set_name in files.values() if set_name == TRAINING}
    for row in _logged_rollouts(store, run_id):
        if row["step"] not in with_file and (steps is None or row["step"] in steps):
            rows.append(row | {"set": TRAINING, "policy": LEARNER})
    # The episodes of a task that trains alone do not name it.
    plan = store.read(Plan, run_key(run_id, "plan"))
    if plan and len(plan.recipe.trained_keys) == 1:
        rows = [{**row, "task": plan.recipe.trained_keys[0] or None} for row in rows]
    return judged(sorted(rows, key=lambda row: row["step"]))


def _logged_rollouts(store: Store, run_id: str) -> list[dict[str, Any]]:
    """The few episodes of each step that a finished training's result holds."""
    train = _result(store, run_id, Step.TRAIN)
    if train is None:
        return []
    return [json.loads(line) for line in store.open(train, ROLLOUTS_FILE).read_bytes().splitlines()]


def _rollout_files(store: Store, run_id: str) -> dict[str, tuple[int, str]]:
    """The step and the set of each file, by its key."""
    training_key = _training_key(store, run_id)
    if training_key is None:
        return {}
    files = {}
    for key in store.backend.keys(rollouts_folder(training_key)):
        name = PurePosixPath(key).name.split(".")
        if name[0].isdigit():
            files[key] = int(name[0]), name[1]
    return files


def _training_key(store: Store, run_id: str) -> str | None:
    finished = store.read(StepRecord, run_key(run_id, Step.TRAIN))
    if finished:
        return finished.manifest.key
    running = store.read(RunningTraining, running_training_key(run_id))
    return running.key if running else None


def _record(store: Store, run_id: str, step: Step) -> StepRecord | None:
    record = store.read(StepRecord, run_key(run_id, step))
    if record is None or any(is_removed(store, result) for result in record.results.values()):
        return None
    return record


def _result(store: Store, run_id: str, step: Step) -> Manifest | None:
    record = _record(store, run_id, step)
    return record.manifest if record else None


def _rows(store: Store, result: Manifest) -> Sequence[Row]:
    if TRANSCRIPTS in result.files:
        path = store.open(result, TRANSCRIPTS)
        return unpack(path.read_bytes(), path)
    if result.kind == Kind.GATE:
        return []
    return formats.embedded_transcripts(read_plays(store, result))


def judged(rows: Collection[Row]) -> list[Transcript]:
    """The rows as transcripts, each measured against the expert or the others of its group."""
    returns: dict[_Group, list[float]] = defaultdict(list)
    experts: dict[_Group, float] = {}
    for row in rows:
        if row["return"] is not None:
            returns[_group(row)].append(row["return"])
        expert = row["return"] if row["policy"] == "expert" else row.get(EXPERT_RETURN)
        if expert is not None:
            experts[_group(row)] = expert
    full_marks = _full_marks(returns)
    references = {
        group: max(*known, full_marks.get(group[0], -inf)) for group, known in returns.items()
    }
    references |= experts
    best: dict[str | None, float] = defaultdict(float)
    for (task, *_), reference in references.items():
        best[task] = max(best[task], reference)
    return [
        _transcript(row, references.get(_group(row)), best[row.get("task")], _group(row) in experts)
        for row in rows
    ]


def _full_marks(returns: Mapping[_Group, Sequence[float]]) -> dict[str | None, float]:
    """By task, the return of a right answer, if that is the same in every scenario.

    It shows that a group has failed even if all its answers were wrong.
    """
    tops: dict[str | None, float] = {}
    telling: dict[str | None, list[float]] = defaultdict(list)
    for (task, set_name, *_), known in returns.items():
        if set_name == WHOLE_EPISODES:
            continue  # They are longer than the scenarios, and earn more.
        tops[task] = max(tops.get(task, known[0]), *known)
        if is_less(min(known), max(known)):
            telling[task].append(max(known))
    return {
        task: tops[task]
        for task, bests in telling.items()
        if sum(not is_less(best, tops[task]) for best in bests)
        >= max(2, _FULL_MARKS_SHARE * len(bests))
    }


def _group(row: Row) -> _Group:
    """Episodes are compared within a scenario, and training's also within a step."""
    step = row["step"] if row["set"] == TRAINING else None
    return row.get("task"), row["set"], row["scenario"], step


def _transcript(row: Row, reference: float | None, best: float, has_expert: bool) -> Transcript:
    """`best` is the highest reference of any scenario of its task."""
    turns = tuple(Exchange(**turn) for turn in row["turns"])
    limit = row.get("ran_out_of")
    stumbled = bool(limit) or not all(turn.valid for turn in turns)
    earned_most = best > 0 and row["return"] is not None and not is_less(row["return"], best)
    return Transcript(
        set=row["set"],
        policy=row["policy"],
        step=row.get("step"),
        scenario=row["scenario"],
        total=row["return"],
        parts=row["parts"],
        metrics=row["metrics"],
        ran_out_of=limit,
        turns=turns,
        failed=(stumbled and not earned_most) or is_less(row["return"], reference),
        reference=reference,
        task=row.get("task"),
        has_expert=has_expert,
    )
