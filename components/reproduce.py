from components import component


@component
def reproduce(job: str, image: str, environment: dict, model_uri: str) -> None:
    """Run a model version's recipe again, and compare the results."""
    from drillyard.cluster.tasks import Task

    Task(job, image, environment).reproduce(model_uri)
