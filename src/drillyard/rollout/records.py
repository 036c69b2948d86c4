"""Played episodes as JSON."""

from typing import Any

from drillyard.rollout.trajectory import Trajectory


def transcript(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "scenario": trajectory.scenario.id,
        "return": trajectory.total,
        "parts": trajectory.parts,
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
