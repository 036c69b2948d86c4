"""Played episodes as JSON."""

from typing import Any

from drillyard.rollout.trajectory import Trajectory


def transcript(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "scenario": trajectory.scenario.id,
        "return": trajectory.total,
        "parts": trajectory.parts,
        "turns": [
            {
                "role": exchange.turn.role,
                "prompt": exchange.turn.messages[-1]["content"],
                "answer": exchange.answer.text,
                "valid": exchange.verdict.valid,
            }
            for exchange in trajectory.exchanges
        ],
    }
