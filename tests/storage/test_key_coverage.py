"""Every module that runs in a computation is in its key."""

import inspect
import json
import sys
from collections import defaultdict

import pytest

from drillyard.release.evaluation import players
from drillyard.storage import keys
from drillyard.storage.keys import Identified, code_digest, imported_modules
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.store import Store
from tests.stored.stored import unpacked

pytestmark = pytest.mark.slow

#: What a computation may call outside its key.
SERVICES = (
    # These only store and report.
    "drillyard.storage.",
    "drillyard.train.checkpoints.",
    "drillyard.train.rollout_log.",
    "drillyard.train.alarms.",
    "drillyard.train.remedies.",
    "drillyard.pipeline.watching.",
    "drillyard.pipeline.train.Training._open_journal.",
    "drillyard.release.context.footprint.",
    # Hooks that Python calls on any import or opened file.
    "drillyard.envs.user_code._finder",
    "drillyard.envs.tracing.",
    # These hand a plan's values to a task, whose identity holds the values.
    "drillyard.pipeline.check._inputs.",
    "drillyard.release.context.run.",
    "drillyard.release.context.task_plan.",
    "drillyard.release.context.secrets.",
    "drillyard.release.context.training_size.",
    "drillyard.release.context.working_copy.",
    # These act only on rows and on reward models, and are then in the task's identity.
    "drillyard.release.context.prompting.leave_out_long_rows",
    "drillyard.release.context.rewards.equip_rewards",
)


class Tracer:
    """Notes the functions of Drillyard's that run in a computation, but are not in its key."""

    def __init__(self, monkeypatch):
        #: By the kind of result.
        self.uncovered = defaultdict(set)
        self._digested = []
        self._behind_digests = {}
        produce, fetch = Store.produce, Identified.value.func

        def traced_produce(store, kind, inputs, build):
            return produce(store, kind, inputs, lambda folder: self._trace(kind, inputs, lambda: build(folder)))

        def noted_modules(*modules):
            self._digested.append(modules)
            return imported_modules(*modules)

        def noted_digest(value):
            """A player holds its task's identity as a digest."""
            self._behind_digests[digest_of(value)] = json.dumps(value)
            return digest_of(value)

        code_digest.cache_clear()
        monkeypatch.setattr(players, "digest_of", noted_digest)
        monkeypatch.setattr(Store, "produce", traced_produce)
        monkeypatch.setattr(keys, "imported_modules", noted_modules)
        # What is fetched counts by its identity.
        monkeypatch.setattr(Identified.value, "func", lambda identified: traced(None, lambda: fetch(identified)))

    def _trace(self, kind, inputs, build):
        digests = {code_digest(*modules): modules for modules in list(self._digested)}
        if inputs.get("code") not in digests:
            return traced(None, build)
        described = json.dumps(inputs)
        described += "".join(text for digest, text in self._behind_digests.items() if digest in described)
        covered = imported_modules(*(name for digest in digests if digest in described for name in digests[digest]))
        own_module, running = digests[inputs["code"]][0], []

        def note_call(frame, event, argument):
            module = frame.f_globals.get("__name__", "")
            # The body of a module or a class only defines things.
            if not (module.startswith("drillyard.") and frame.f_code.co_flags & inspect.CO_OPTIMIZED):
                return None
            if module == own_module and not running:
                self.uncovered.setdefault(kind, set())
                running.append(frame)
                frame.f_trace_lines = False
                return note_return
            function = f"{module}.{frame.f_code.co_qualname}"
            if running and module not in covered and not function.startswith(SERVICES):
                self.uncovered[kind].add(function)
            return None

        def note_return(frame, event, argument):
            if event == "return":
                running.clear()
            return note_return

        return traced(note_call, build)


def traced(tracer, work):
    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        return work()
    finally:
        sys.settrace(outer)


def test_in_a_whole_run_of_an_environment_that_is_ranked(project, monkeypatch):
    tracer = Tracer(monkeypatch)
    project.run("train.warm_start_steps=1", "train.drift_weight=0.1", "train.validate_every=2")
    steps = {Kind.SCENARIOS, Kind.CHECK, Kind.TRAIN, Kind.EVALUATE, Kind.PUBLISH}
    parts = {Kind.PROBES, Kind.REHEARSAL, Kind.EVERYDAY, Kind.WARM_START, Kind.PLAYS, Kind.MERGE}
    assert tracer.uncovered.keys() >= steps | parts
    assert not any(tracer.uncovered.values()), str(tracer.uncovered)


def test_in_a_datasets_training_by_grpo(tmp_path, monkeypatch):
    team = unpacked("format-2.tar.xz", tmp_path)
    team.recipe = team.folder / "methods.yaml"
    tracer = Tracer(monkeypatch)
    team.run("train.method=grpo", "train.steps=1", "promote.grammar_only=true", until="train")
    assert tracer.uncovered.keys() >= {Kind.SCENARIOS, Kind.CHECK, Kind.TRAIN}
    assert not any(tracer.uncovered.values()), str(tracer.uncovered)
