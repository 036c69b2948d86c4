"""Turn a simulator into a trained, evaluated and registered language-model agent.

The public surface is the command line, the recipe and the names that `drillyard.envs` exports. The rest is private.
"""

__version__ = "0.1.0"
