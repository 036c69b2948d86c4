from components import component


@component
def finish(job: str, image: str, environment: dict, train_job: str) -> None:
    """End the MLflow run and tell the webhook, however the other tasks ended."""
    from drillyard.cluster.tasks import Task

    Task(job, image, environment).finish(train_job)
