"""Turn a simulator into a trained, evaluated and registered language-model agent.

Public are the command line, the recipe, `drillyard.testing` and the names that `drillyard.envs` exports.
"""

__version__ = "0.1.0"
