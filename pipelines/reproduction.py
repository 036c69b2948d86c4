"""One task that reproduces a model version."""

from kfp import dsl

from components.reproduce import reproduce
from pipelines.pods import ModelNodes, equip


@dsl.pipeline(name="drillyard-reproduction")
def reproduction(
    model_uri: str,
    image: str,
    environment: dict,
    accelerator_type: str,
    accelerator_count: str,
    node_selector: dict,
    tolerations: list,
    cpu: str,
    memory: str,
    secret: str = "drillyard",
) -> None:
    """Run a model version's recipe again, in the image that made it."""
    task = reproduce(job=dsl.PIPELINE_JOB_ID_PLACEHOLDER, image=image, environment=environment, model_uri=model_uri)
    equip(task, image, secret)
    ModelNodes(accelerator_type, node_selector, tolerations, cpu, memory).place(task, accelerator_count)
