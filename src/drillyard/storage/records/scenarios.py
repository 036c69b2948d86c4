"""Scenario sets, stored as Parquet."""

import json
from collections.abc import Sequence
from pathlib import Path

from drillyard.core.scenario import Scenario
from drillyard.storage.records.base import require_known_format

TRAIN = "train.parquet"
CHECK = "check.parquet"
HELDOUT = "heldout.parquet"
EPISODES = "episodes.parquet"
VALIDATION = "validation.parquet"
REGRESSION = "regression.parquet"
CONFIRMATION = "confirmation.parquet"
#: Those that took the place, in the gate's trial, of held-out scenarios that a model had seen.
SUBSTITUTES = "substitutes.parquet"

_FORMAT = 1
_COLUMNS = ("id", "episode", "difficulty", "seat", "payload")
_FORMAT_KEY = b"drillyard.format"


def evaluation_file(name: str) -> str:
    return f"evaluation-{name}.parquet"


def task_file(key: str, name: str) -> str:
    """Where a result that serves several tasks keeps one task's file."""
    return f"tasks/{key}/{name}" if key else name


def dataset_name(key: str, file: str) -> str:
    """What MLflow calls one of a task's sets."""
    name = file.removesuffix(".parquet")
    return f"{key}/{name}" if key else name


def write_scenarios(drawn: Sequence[Scenario], path: Path) -> None:
    import pyarrow as pa  # Late, since most commands need only the names above.
    import pyarrow.parquet as pq

    schema = pa.schema(
        [(name, pa.string()) for name in _COLUMNS], metadata={_FORMAT_KEY: str(_FORMAT)}
    )
    rows = [vars(scenario) | {"payload": json.dumps(scenario.payload)} for scenario in drawn]
    pq.write_table(pa.Table.from_pylist(rows, schema), path)


def load_scenarios(path: Path) -> list[Scenario]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read()
    require_known_format(int(table.schema.metadata[_FORMAT_KEY]), _FORMAT, path)
    return [Scenario(**row | {"payload": json.loads(row["payload"])}) for row in table.to_pylist()]
