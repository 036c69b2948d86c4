"""Reading the home's own MLflow straight from its SQLite file, since MLflow is slow to import.

Each query gives what MLflow's client does, and a test compares them. Tables that lack a column, as
another release's may, raise `sqlite3.Error`.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import nan
from pathlib import Path

from drillyard.storage.registry.relocation import ATTEMPT_TAG, DATABASE
from drillyard.storage.registry.runs import TRIAL_TAG, TrackedRun, start_time

_RUNS = """
    SELECT runs.run_uuid, runs.name, experiments.name, status, start_time, trial.value
    FROM runs JOIN experiments USING (experiment_id)
    JOIN tags AS attempt ON attempt.run_uuid = runs.run_uuid AND attempt.key = :attempt
    LEFT JOIN tags AS trial ON trial.run_uuid = runs.run_uuid AND trial.key = :trial
    WHERE attempt.value != '' AND runs.lifecycle_stage = 'active' AND workspace = 'default'
    AND CASE WHEN :experiment IS NULL THEN experiments.lifecycle_stage = 'active'
        ELSE experiments.name = :experiment END
    ORDER BY start_time DESC, runs.run_uuid
"""
_METRICS = "SELECT key, value, is_nan FROM latest_metrics WHERE run_uuid = ?"
_RUNNING = """
    SELECT value FROM tags JOIN runs USING (run_uuid) JOIN experiments USING (experiment_id)
    WHERE key = :attempt AND status = 'RUNNING' AND runs.lifecycle_stage = 'active'
    AND CASE WHEN :experiment IS NULL THEN experiments.lifecycle_stage = 'active'
        ELSE experiments.name = :experiment END
"""
_MODELS = (
    "SELECT name, creation_time FROM registered_models WHERE workspace = 'default' ORDER BY name"
)
_OF_MODEL = "WHERE workspace = 'default' AND name = ?"
_ALIASES = f"SELECT alias, version FROM registered_model_aliases {_OF_MODEL} ORDER BY alias"
_MODEL_TAGS = f"SELECT key, value FROM registered_model_tags {_OF_MODEL}"
_PROMPT_TAG = "mlflow.prompt.is_prompt"


@dataclass(frozen=True)
class RegisteredModel:
    #: In milliseconds.
    created: int
    aliases: dict[str, int]
    tags: dict[str, str]


def read_runs(home: Path, experiment: str | None, limit: int | None) -> list[TrackedRun]:
    """Drillyard's runs, the newest first."""
    names = {"attempt": ATTEMPT_TAG, "trial": TRIAL_TAG, "experiment": experiment or None}
    runs = []
    with _snapshot(home) as database:
        rows = database.execute(_RUNS, names).fetchall()
        for run_id, name, recipe, status, started, trial in rows[:limit]:
            logged = database.execute(_METRICS, [run_id])
            metrics = {key: nan if is_nan else value for key, value, is_nan in logged}
            runs.append(
                TrackedRun(run_id, name, recipe, status, start_time(started), metrics, trial or "")
            )
    return runs


def read_running_attempts(home: Path, experiment: str | None) -> list[str]:
    """The attempts whose runs MLflow takes for running."""
    names = {"attempt": ATTEMPT_TAG, "experiment": experiment or None}
    with _snapshot(home) as database:
        return [attempt for (attempt,) in database.execute(_RUNNING, names)]


def read_models(home: Path) -> dict[str, RegisteredModel]:
    """The registered models by their names. MLflow keeps prompts in the same table."""
    models = {}
    with _snapshot(home) as database:
        for name, created in database.execute(_MODELS).fetchall():
            tags = dict(database.execute(_MODEL_TAGS, [name]))
            aliases = dict(database.execute(_ALIASES, [name]))
            if tags.get(_PROMPT_TAG) != "true":
                models[name] = RegisteredModel(created, aliases, tags)
    return models


@contextmanager
def _snapshot(home: Path) -> Iterator[sqlite3.Connection]:
    """The database in one transaction, so that no write falls between two queries."""
    read_only = f"{(home / DATABASE).absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(read_only, uri=True)) as database:
        database.execute("BEGIN")
        yield database
