"""The gate's evidence and decisions, and the moves of the champion alias."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from drillyard.core.intervals import Interval, extremes
from drillyard.storage.records.base import Record
from drillyard.storage.records.check import CheckReport
from drillyard.storage.records.explanation import Explanation, Tone
from drillyard.storage.records.gate_settings import GateSettings
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.scores import MERGED, AllPlays, EpisodeResult, Plays

Stage = Literal[
    "trial",
    "start",
    "episodes",
    "guardrail",
    "form",
    "evaluation",
    "regression",
    "confirmation",
    "tail",
    "unseen",
    "kept",
    "padding",
]


class Comparison(BaseModel):
    """One test of the gate, and its outcome."""

    model_config = ConfigDict(frozen=True)

    stage: Stage
    rival: str
    #: The candidate minus the rival; for a fixed limit, the candidate's own value.
    gain: Interval
    passed: bool
    reason: str
    #: The trained task that it is about, if the recipe names its tasks.
    task: str | None = Field(None, exclude_if=lambda task: task is None)


EVIDENCE = "evidence.json"
CANDIDATE, ITS_START, BASE_MODEL = "the candidate", "its own start", "the base model"
FIXED_CHOICES = "its own answers with their choices held fixed"
#: Each player's episodes on one scenario set.
Played = dict[str, list[EpisodeResult]]


class Recheck(Record):
    """What the candidate's held-out answers earn in other scenarios, and by padding."""

    #: Each scenario's episode with another's answers. It is empty if the task cannot take those.
    moved: list[EpisodeResult]
    #: What padding earns each model, by the scenarios in which it earns anything.
    padding: dict[str, float]
    incumbent_padding: dict[str, float]
    #: Sentences that show the answers, for the reason of a failed test.
    moved_examples: list[str]
    padding_examples: list[str]


class Evidence(Record):
    """The episodes that a decision rests on. A set that the gate had no need to play is empty."""

    format: int = 5
    #: The rules of the gate that judge it. Format 1 did not name them.
    rules: Literal[1, 2, 3, 4] = 1
    settings: GateSettings
    #: The champion, or the base model while there is none.
    incumbent: str
    heldout: Played
    episodes: Played = {}
    regression: Played = {}
    confirmation: Played = {}
    #: The candidate and the policy before its first step, from the run's evaluation.
    start_heldout: Played = {}
    start_episodes: Played = {}
    #: Whether the candidate played under a grammar, and its held-out episodes without it.
    constrained: bool = False
    unconstrained: list[EpisodeResult] = []
    #: By the name of each guarded task.
    evaluations: dict[str, Played] = {}
    #: The worst and the best return that any policy reached in the run's check and evaluation.
    known_returns: tuple[float, ...] = ()
    recheck: Recheck | None = None
    #: Where the recipe names the tasks that train, each has evidence of its own. This one then has
    #: only the guarded tasks' episodes.
    tasks: dict[str, "Evidence"] = {}


def known_returns(report: CheckReport, plays: AllPlays) -> tuple[float, ...]:
    """The worst and the best return in a reward check and a publish step's held-out plays."""
    totals = [episode.total for played in plays.heldout.values() for episode in played.episodes]
    return extremes([*report.extreme_returns, *totals])


def beside_start(plays: AllPlays) -> tuple[Played, Played]:
    """The candidate's and its start's episodes in a publish step: held-out, and whole ones."""

    def both(by_player: dict[str, Plays]) -> Played:
        if not by_player:
            return {}
        return {CANDIDATE: by_player[MERGED].episodes, ITS_START: by_player["start"].episodes}

    return both(plays.heldout), both(plays.episodes)


DECISION = "decision.json"


class Decision(Record):
    """What the gate decided about a version."""

    format: int = 3
    model_uri: str
    #: This run made the version champion.
    promoted: bool
    #: The champion after the decision.
    champion_uri: str | None
    reasons: list[str]
    comparisons: list[Comparison] = []
    #: It passed the gate, and the recipe leaves the move to a person.
    awaits_approval: bool = False
    #: The episodes that the comparisons follow from.
    evidence: Manifest | None = None
    #: What the move will record as its anchors, if a person approves.
    anchors: dict[str, int] = {}
    #: A forced move has none, nor has a decision of an earlier release.
    explanation: Explanation | None = None

    @property
    def verdict(self) -> Explanation:
        if self.explanation:
            return self.explanation
        details = [reason for reason in self.reasons if reason != self.outcome]
        tone: Tone = "good" if self.champion_uri == self.model_uri else "neutral"
        return Explanation(tone=tone, headline=self.outcome, details=details)

    @property
    def outcome(self) -> str:
        if self.promoted:
            return f"Promoted: {self.model_uri} is the champion."
        if self.awaits_approval:
            return f"Waiting for approval: {self.model_uri} has passed the gate."
        if self.champion_uri == self.model_uri:
            return f"{self.model_uri} is the champion already."
        return f"Not promoted: {self.champion_uri or 'nobody'} is the champion."

    def as_json(self) -> dict[str, Any]:
        shown = self.model_dump(
            mode="json", exclude={"format", "evidence", "anchors", "explanation"}
        )
        return shown | {"verdict": self.verdict.model_dump()}


#: On the registered model: the last move that the aliases have followed.
SETTLED_TAG = "drillyard.move"
#: A larger number in the tag is not believed.
MAX_MOVES = 1_000_000
MoveKind = Literal["promote", "force", "rollback"]


class Move(Record):
    """One entry of the promotion log."""

    format: int = 3
    number: int
    kind: MoveKind
    version: int
    digest: str
    #: The champion that it replaced.
    previous: int | None
    #: The version that a rollback would restore.
    fallback: int | None
    at: str
    by: str
    reasons: list[str]
    run_id: str | None = None
    comparisons: list[Comparison] = []
    #: By regression set, the champion that has scored best on it.
    anchors: dict[str, int] = {}
    #: Keys of the statements about the move before it, and about this one.
    follows: str | None
    statement: str | None = None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"format", "anchors", "follows"})


def logs_folder(name: str) -> str:
    return f"promotions/{name}"


def log_folder(name: str, created: int) -> str:
    """Where a model's moves are. A model that is deleted and created again gets a new log."""
    return f"{logs_folder(name)}/{created}"


DECISION_TAG = "drillyard.decision"
