"""Played episodes as JSON."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from drillyard.rollout.trajectory import Trajectory


def transcript(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "scenario": trajectory.scenario.id,
        "return": trajectory.total,
        "parts": trajectory.parts,
        "metrics": dict(trajectory.outcome.metrics),
        "ran_out_of": trajectory.ran_out_of,
        "turns": [
            {
                "seat": exchange.turn.seat,
                "prompt": exchange.turn.messages[-1]["content"],
                "reasoning": exchange.answer.reasoning,
                "answer": exchange.answer.text,
                "valid": exchange.verdict.valid,
            }
            for exchange in trajectory.exchanges
        ],
    }


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
