"""What the train step leaves."""

from drillyard.records.base import Record

WEIGHTS, START, SUMMARY = "weights", "start", "training.json"


class TrainingSummary(Record):
    steps: int
    device: str
    precision: str
    engine: str
    #: What wrote the rollouts: the engine's name, or vLLM with its version.
    sampler: str | None = None
    #: Why training ended early, if it did.
    stopped: str | None = None
    #: Per token, at each step of the warm start.
    warm_start_losses: list[float] = []
