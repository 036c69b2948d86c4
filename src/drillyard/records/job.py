"""How far a Kubeflow run has come."""

from drillyard.records.base import Record
from drillyard.records.manifest import Manifest
from drillyard.records.steps import Step


class JobState(Record):
    name: str | None = None
    #: MLflow's id of the run, once there is one.
    run_id: str | None = None
    step: Step = Step.SCENARIOS
    done: bool = False
    #: Of the last step that was done.
    result: Manifest | None = None
    error: str | None = None
    refused: bool = False
    notified: bool = False
