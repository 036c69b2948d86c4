"""What changed between two versions, or between a recorded run and this machine."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from drillyard.lineage.metadata import VersionMetadata
from drillyard.recipe.section import dotted
from drillyard.records.provenance import Provenance
from drillyard.records.scenarios import HELDOUT
from drillyard.records.scores import PLAYED, SCORES, AllPlays, Scoreboard, is_headline
from drillyard.stats.intervals import Interval, paired_difference


class Change(BaseModel):
    key: str
    before: Any
    after: Any


class ScoreChange(BaseModel):
    key: str
    before: Interval | None
    after: Interval | None


class VersionComparison(BaseModel):
    before: str
    after: str
    recipe: list[Change]
    data: list[Change]
    code: list[Change]
    scores: list[ScoreChange]
    #: The second minus the first, if both played the same scenarios under the same environment and decoding.
    paired_gain: Interval | None


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    left, right = dotted(before), dotted(after)
    return [Change(key=k, before=left.get(k), after=right.get(k)) for k in left | right if left.get(k) != right.get(k)]


def compare_versions(before: VersionMetadata, after: VersionMetadata) -> VersionComparison:
    left, right = _scores(before), _scores(after)
    gain = None
    if _conditions(before) == _conditions(after):
        plays = [one.load(AllPlays, "publish", PLAYED).heldout["merged"].returns for one in (after, before)]
        gain = paired_difference(plays[0], plays[1])
    return VersionComparison(
        before=before.version.uri,
        after=after.version.uri,
        recipe=changes(before.steps["train"].recipe or {}, after.steps["train"].recipe or {}),
        data=changes(_data(before), _data(after)),
        code=changes(_code(before), _code(after)),
        scores=[ScoreChange(key=key, before=left.get(key), after=right.get(key)) for key in left | right],
        paired_gain=gain,
    )


def recorded_tools(train: Provenance) -> dict[str, Any]:
    """A step's toolchain, with the machine that computed the result and not that of a run that reused it."""
    machine = train.result.origin or train.toolchain.machine
    return train.toolchain.model_dump() | {"machine": machine.model_dump()}


def _data(metadata: VersionMetadata) -> dict[str, Any]:
    train, sets = metadata.steps["train"], metadata.steps["scenarios"].result
    described = {
        name.removesuffix(".parquet"): f"{len(metadata.scenarios(name))} scenarios, {entry.sha256[:12]}"
        for name, entry in sets.files.items()
        if name.endswith(".parquet")
    }
    return described | {
        "base revision": train.base and train.base.revision,
        "continued from": train.parent and f"version {train.parent.version}",
    }


def _code(metadata: VersionMetadata) -> dict[str, Any]:
    scenarios = metadata.steps["scenarios"]
    own = {name: entry.sha256 for manifest in scenarios.inputs for name, entry in manifest.files.items()}
    return recorded_tools(metadata.steps["train"]) | {"environment": scenarios.source | own}


def _scores(metadata: VersionMetadata) -> dict[str, Interval]:
    board = metadata.load(Scoreboard, "publish", SCORES)
    merged = board.heldout[board.subject]
    scores: dict[str, Interval] = {f"held-out {n}": score for n, score in board.heldout.items() if is_headline(n)}
    for groups in (merged.by_difficulty, merged.by_role):
        scores |= {f"held-out merged, {name}": score for name, score in groups.items() if len(groups) > 1}
    if whole := board.episodes.get(board.subject):
        scores |= {f"whole-episode {name}": score for name, score in {"return": whole, **whole.metrics}.items()}
    return scores


def _conditions(metadata: VersionMetadata) -> list[Any]:
    publish = metadata.steps["publish"].result
    player = {key: value for key, value in dict(publish.inputs["players"])["merged"].items() if key != "weights"}
    return [publish.inputs["env"], metadata.steps["scenarios"].result.digest_under(HELDOUT), player]
