"""The environment protocol. These names are public."""

from drillyard.envs.protocol import (
    Environment,
    Episode,
    Message,
    Outcome,
    Scenario,
    Script,
    Scripts,
    Span,
    Tool,
    Turn,
    Verdict,
)
from drillyard.envs.simulator import Game, Simulator

__all__ = [
    "Environment",
    "Episode",
    "Game",
    "Message",
    "Outcome",
    "Scenario",
    "Script",
    "Scripts",
    "Simulator",
    "Span",
    "Tool",
    "Turn",
    "Verdict",
]
