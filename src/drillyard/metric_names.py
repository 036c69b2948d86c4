"""The names under which a training step's figures are stored and shown."""

PART_PREFIX = "reward_part/"
#: What rewards log, and an environment's own metrics.
METRIC_PREFIX = "metric/"
VALIDATION_PREFIX = "validation/"


def dashboard_name(key: str) -> str:
    """A metric's name in MLflow and TensorBoard."""
    return key if key.startswith(VALIDATION_PREFIX) else f"train/{key}"
