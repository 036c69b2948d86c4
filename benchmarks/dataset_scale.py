"""Processor time and peak memory of `drillyard check` on datasets of 20,000 and 200,000 rows."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

SIZES = (20_000, 200_000)
REWARD = "def exact(completions, total, **_):\n    return [text == str(n) for text, n in zip(completions, total)]\n"
#: Makes a row about as long as a school word problem.
STORY = "A shop sells pears by the crate, and counts them each evening before it closes its doors. " * 4


def write_rows(path: Path, count: int) -> None:
    rng = Random(0)
    pairs = ((rng.randrange(10**5), rng.randrange(10**5)) for _ in range(count))
    rows = [{"prompt": f"{STORY}What is {a} + {b}?", "total": a + b} for a, b in pairs]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def measure(suffix: str, count: int) -> str:
    """Nearly every training and held-out row becomes a scenario."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder / f"rows.{suffix}", count)
        (folder / "reward.py").write_text(REWARD)
        options = {"path": f"rows.{suffix}", "reward": "reward.py:exact", "answer_column": "total"}
        scenarios = {"train": int(0.68 * count), "heldout": int(0.19 * count)}
        recipe = {"name": "scale", "env": {"id": "dataset", "options": options}, "scenarios": scenarios}
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        command = [sys.executable, "-m", "drillyard", "check", "recipe.yaml", "--json"]
        settings = os.environ | {"DRILLYARD_HOME": str(folder / "home"), "DRILLYARD_STORE": ""}
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The check of {count} rows of {suffix} failed.")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024**2:.2f} GiB"


if __name__ == "__main__":
    for suffix in ("csv", "jsonl", "parquet"):
        print(suffix, *(f"{count:,} rows: {measure(suffix, count)}" for count in SIZES), sep=" | ", flush=True)
