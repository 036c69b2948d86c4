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

__all__ = [
    "Environment",
    "Episode",
    "Message",
    "Outcome",
    "Scenario",
    "Script",
    "Scripts",
    "Span",
    "Tool",
    "Turn",
    "Verdict",
]
