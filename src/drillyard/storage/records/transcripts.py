"""Played episodes as text, and the compressed files that hold them."""

import gzip
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from drillyard.core.errors import DamagedError
from drillyard.storage.records.base import Record, require_known_format
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.plan import run_key

FORMAT = 1
#: Within a result. It lies in a subfolder, so MLflow gets no copy.
TRANSCRIPTS = "transcripts/episodes.jsonl.gz"
#: Sets of episodes that belong to a training step. Every other set is held out.
TRAINING, VALIDATION = "train", "validation"
HELDOUT_SET, WHOLE_EPISODES, NO_GRAMMAR = "heldout", "episodes", "no-grammar"
#: The policy of a training step's episodes.
LEARNER = "model"
#: In such an episode's row: what the expert earns on the same scenario.
EXPERT_RETURN = "expert_return"


@dataclass(frozen=True)
class Exchange:
    """One turn of an episode."""

    seat: str
    #: What the player was told since its last answer, without the system message.
    prompt: str
    answer: str
    valid: bool
    reasoning: str = ""
    #: Why the answer was invalid.
    note: str = ""
    #: The answer reached the limit of tokens.
    cut_off: bool = False
    #: The system message, and each tool's arguments and purpose, unless the last turn had them.
    system: str = ""
    tools: Mapping[str, str] = field(default_factory=dict)
    #: In the first turn: the messages between the system message and the prompt.
    history: str = ""
    #: What each of the answer's calls gave. An agent's last results are known only to the agent.
    results: Sequence[str] = ()
    #: What this turn earned, where a task of several turns can tell.
    reward: float | None = None
    #: In training: how much better it did than the turns that it was compared with.
    credit: float | None = None

    @property
    def texts(self) -> tuple[str, ...]:
        said = (self.system, self.history, self.prompt, self.reasoning, self.answer, self.note)
        return (*said, *self.tools.values(), *self.results)


@dataclass(frozen=True)
class Transcript:
    """One played episode, with what its neighbours say about it."""

    set: str
    policy: str
    #: None outside training.
    step: int | None
    scenario: str
    total: float | None
    parts: Mapping[str, float]
    metrics: Mapping[str, float]
    ran_out_of: str | None
    turns: tuple[Exchange, ...]
    #: It had an invalid answer, ran out of turns or context, or earned less than `reference`.
    failed: bool
    #: The expert's return on the same scenario. Without an expert it is the task's full marks, if
    #: it has such, or else the best return there.
    reference: float | None
    #: For an episode of the candidate: its rival's episode on the same scenario.
    rival: "Transcript | None" = None
    #: Its name under the recipe's `tasks`, if it has one.
    task: str | None = None
    #: `reference` is the expert's return.
    has_expert: bool = False

    @property
    def regressed(self) -> bool:
        return self.rival is not None and is_less(self.total, self.rival.total)


def guarded_set(task: str) -> str:
    """The set of a guarded task's episodes."""
    return f"evaluation:{task}"


def with_task_in_name(episode: Transcript) -> Transcript:
    """The episode for a list of all tasks' episodes, whose scenarios may have the same ids."""
    if episode.task is None:
        return episode
    return replace(episode, scenario=f"{episode.task}/{episode.scenario}")


def is_less(total: float | None, other: float | None) -> bool:
    """Whether one return is below another by more than rounding."""
    if total is None or other is None:
        return False
    return total < other - 1e-9 * max(1.0, abs(other))


def pack(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Gzipped JSON Lines, of which the first gives the format. Equal rows give equal bytes."""
    text = "".join(json.dumps(row) + "\n" for row in [{"format": FORMAT}, *rows])
    return gzip.compress(text.encode(), compresslevel=6, mtime=0)


def write_transcripts(folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Adds them to the result that is being built in that folder."""
    (folder / TRANSCRIPTS).parent.mkdir(exist_ok=True)
    (folder / TRANSCRIPTS).write_bytes(pack(rows))


def unpack(data: bytes, place: object) -> list[dict[str, Any]]:
    try:
        header, *rows = map(json.loads, gzip.decompress(data).splitlines())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DamagedError(f"{place} is damaged ({error}). Restore or delete it.") from error
    require_known_format(header.get("format"), FORMAT, place)
    return rows


class RunningTraining(Record):
    """Leads from a run to its rollouts, before its train step has a record."""

    key: str


def running_training_key(run_id: str) -> str:
    return run_key(run_id, "training")


def rollouts_folder(training_key: str) -> str:
    return f"{Kind.ROLLOUTS}/{training_key}"


def rollouts_key(training_key: str, step: int, set_name: str) -> str:
    return f"{rollouts_folder(training_key)}/{step:08}.{set_name}.jsonl.gz"
