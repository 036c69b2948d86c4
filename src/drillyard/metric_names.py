"""The names under which a training step's figures are stored and shown."""

PART_PREFIX = "reward_part/"
VALIDATION_PREFIX = "validation/"


def dashboard_name(key: str) -> str:
    """A metric's name in MLflow and TensorBoard."""
    return key if key.startswith(VALIDATION_PREFIX) else f"train/{key}"
