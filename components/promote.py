from kfp.dsl import Artifact, Dataset, Input, Metrics, Model, Output

from components import component


@component
def promote(
    job: str,
    image: str,
    environment: dict,
    drawn: Input[Dataset],
    merged: Input[Model],
    decision: Output[Artifact],
    metrics: Output[Metrics],
) -> None:
    """Make the merged model the champion if it is measurably better."""
    from drillyard.cluster.tasks import Task

    Task(job, image, environment).execute("promote", decision, metrics)
