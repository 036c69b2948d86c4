"""Noticing that users' code behaves otherwise than when its results were stored."""

from collections.abc import Callable, Mapping, Sequence
from math import isclose
from pathlib import Path, PurePosixPath
from typing import Any

from drillyard.core.errors import ServiceError
from drillyard.core.progress import say
from drillyard.envs import Environment, Scenario
from drillyard.envs.adapters.rewarded_env import scoring_for
from drillyard.envs.rollout.loop import play
from drillyard.envs.rollout.policy import RecordedPolicy
from drillyard.envs.task import Answer, Trajectory
from drillyard.envs.tracing import TRACE
from drillyard.storage.records.footprint import Dependencies, FootprintRecord, Witness
from drillyard.storage.records.manifest import FileEntry, digest_of
from drillyard.storage.store import Store, key_for

FOLDER = "footprints"
#: So many recorded episodes stay for good, and so many more make way for newer ones.
FIRST_WITNESSES = 4
LATEST_WITNESSES = 6
#: A larger file goes by its size.
MAX_HASHED_BYTES = 1024**3


def settle_footprint(
    store: Store, env: Environment, declared: Mapping[str, Any], own: Path | None
) -> str:
    """The key of the stored footprint that the code still has, or else of a new one.

    `declared` is all that the recipe says of the task, and `own` the folder of its files.
    """
    folder = f"{FOLDER}/{key_for(declared)}"
    now = _dependencies(own)
    listing = store.backend.listing(folder)
    changes = []
    for key in sorted(listing, key=lambda key: listing[key][1], reverse=True):
        record = store.read(FootprintRecord, key)
        if record is None or record.retired:
            continue
        change = _changed_dependency(record, now) or _changed_episode(record, env)
        if not change:
            return key
        changes.append(change)
    if changes:
        say(
            "  The task has changed since its results were stored, so none is reused: "
            f"{changes[0]}."
        )
    name = key_for({"dependencies": now.model_dump(), "earlier": sorted(map(name_of, listing))})
    key = f"{folder}/{name}.json"
    new = FootprintRecord(dependencies=now, written=sorted(TRACE.written))
    store.backend.create(key, new.encode())
    return key


def name_of(key: str) -> str:
    """What tells a footprint from the same task's others."""
    return PurePosixPath(key).stem


class Footprint:
    """What a task's code has been seen to read and to do. A built-in environment has none.

    It grows as a run's steps see more of the code.
    """

    def __init__(self, store: Store, key: str | None, env: Callable[[], Environment]) -> None:
        self._store = store
        self._key = key
        self._env = env

    def note(self, played: Sequence[Trajectory] = ()) -> Dependencies | None:
        """Records what the code has read by now, and the best and worst of these episodes."""
        record = self._read()
        if record is None:
            return None
        written = {*record.written, *TRACE.written}
        known = record.dependencies.files
        names = sorted({*known, *TRACE.outside_files()} - written)
        files = {name: known.get(name) or _digest(name) for name in names}
        dependencies = record.dependencies.model_copy(update={"files": files})

        new = [witness for witness in self._witnesses(played) if witness not in record.witnesses]
        witnesses = [*record.witnesses, *new]
        del witnesses[FIRST_WITNESSES:-LATEST_WITNESSES]
        self._update(
            record, dependencies=dependencies, written=sorted(written), witnesses=witnesses
        )
        return dependencies

    def retire_if_changed(self) -> None:
        """Keeps later runs from reusing results, if a file that the code reads has changed."""
        record = self._read()
        if record is None:
            return
        for name, digest in record.dependencies.files.items():
            if name not in TRACE.written and _digest(name) not in (digest, ""):
                say(f"  Warning: the task reads {name}, which has changed since this run began.")
                self._update(record, retired=True)
                return

    def _read(self) -> FootprintRecord | None:
        return self._store.read(FootprintRecord, self._key) if self._key else None

    def _update(self, record: FootprintRecord, **changes: Any) -> None:
        changed = record.model_copy(update=changes)
        if self._key and changed != record:
            self._store.backend.write(self._key, changed.encode())

    def _witnesses(self, played: Sequence[Trajectory]) -> list[Witness]:
        """The best and the worst episode, where they can be played again."""
        whole = [
            episode for episode in played if not episode.ran_out_of and episode.total is not None
        ]
        if not whole or not self._env().replayable:
            return []
        witnesses = []
        for choose in (max, min):
            chosen = choose(whole, key=lambda episode: episode.total or 0.0)
            answers = [(step.answer.text, step.answer.reasoning) for step in chosen.transitions]
            first = _replayed(self._env(), vars(chosen.scenario), answers)
            second = _replayed(self._env(), vars(chosen.scenario), answers)
            # One that differs from itself would make every later run start over.
            if first and _alike(first, second) and first not in witnesses:
                witnesses.append(first)
        return witnesses


def _dependencies(own: Path | None) -> Dependencies:
    """The files and packages that the code has been seen to use."""
    read = TRACE.outside_files()
    sources = set(map(Path, TRACE.installed | read))
    if own:
        sources.update(own.rglob("*.py"))
    packages, modules = TRACE.imports({path for path in sources if path.suffix == ".py"})
    files = {name: _digest(name) for name in sorted(read | modules)}
    return Dependencies(files=files, packages=packages)


def _changed_dependency(record: FootprintRecord, now: Dependencies) -> str | None:
    before = record.dependencies
    for name in sorted(before.packages | now.packages):
        was = before.packages.get(name, "absent")
        found = now.packages.get(name, "absent")
        if was != found:
            return f"it imports {name}, which was {was} and is now {found}"
    modules = {name for name in now.files if name.endswith(".py")}
    for name in sorted({*before.files, *modules} - {*record.written, *TRACE.written}):
        if before.files.get(name) != _digest(name):
            return f"it reads {name}, which is not what it was"
    return None


def _changed_episode(record: FootprintRecord, env: Environment) -> str | None:
    for witness in record.witnesses:
        again = _replayed(env, witness.scenario, witness.answers)
        if _alike(witness, again):
            continue
        if again is None:
            change = "make it fail"
        elif again.prompts != witness.prompts:
            change = "meet other prompts"
        else:
            change = f"earn {again.parts} instead of {witness.parts}"
        return f"the stored answers to scenario {witness.scenario['id']} now {change}"
    return None


def _replayed(
    env: Environment, scenario: dict[str, Any], answers: list[tuple[str, str]]
) -> Witness | None:
    """What these answers meet and earn, unless they make the code fail."""
    policy = RecordedPolicy([Answer(text, reasoning=reasoning) for text, reasoning in answers])
    try:
        with scoring_for(env, "check"):
            [episode] = play(env, policy, [Scenario(**scenario)], seed=0)
    except ServiceError:
        raise
    except Exception:
        return None
    prompts = digest_of(repr([list(step.turn.messages) for step in episode.transitions]))
    return Witness(scenario=scenario, answers=answers, parts=dict(episode.parts), prompts=prompts)


def _alike(witness: Witness, other: Witness | None) -> bool:
    if other is None or witness.prompts != other.prompts:
        return False
    if witness.parts.keys() != other.parts.keys():
        return False
    return all(
        isclose(value, other.parts[name], rel_tol=1e-6, abs_tol=1e-9)
        for name, value in witness.parts.items()
    )


def _digest(name: str) -> str:
    """A file's digest, which is empty if it cannot be read."""
    try:
        size = Path(name).stat().st_size
        return FileEntry.of(Path(name)).sha256 if size <= MAX_HASHED_BYTES else digest_of(size)
    except OSError:
        return ""
