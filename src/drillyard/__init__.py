"""Turn a simulator into a trained, evaluated and registered language-model agent.

Public are the command line, the recipe, `drillyard.testing` and the names that `drillyard.envs` exports.
"""

from drillyard.telemetry import turn_off_telemetry as _turn_off_telemetry

__version__ = "0.1.0"

_turn_off_telemetry()
