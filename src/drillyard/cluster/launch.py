"""Everything that Kubeflow is sent to start a run."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from drillyard.cluster.recipe_bundle import inert_json, pack
from drillyard.cluster.settings import Pods
from drillyard.cluster.spec import PIPELINE, Spec, Version, fitted
from drillyard.context.run import build_environment
from drillyard.envs.catalogue import builtin_environments
from drillyard.errors import InputError
from drillyard.outages import Patience
from drillyard.progress import say
from drillyard.recipe import Recipe
from drillyard.recipe.task_files import task_folder
from drillyard.store import Store
from drillyard.store.store import COPIES
from drillyard.workspace import workspace_from_environment


@dataclass(frozen=True)
class Launch:
    experiment: str
    spec: Spec
    parameters: dict[str, Any]
    service_account: str | None

    @classmethod
    def of(cls, recipe: Recipe, pods: Pods, server: Version, *, draw_seed: bool = False) -> Self:
        parameters = pod_parameters(pods)
        _require_runnable(recipe, pods)
        bundle = pack(recipe, lambda: _store(parameters["environment"]))
        nodes = pods.model_dump(mode="json", include=set(Pods.model_fields), exclude_defaults=True)
        parameters |= {
            "recipe": bundle.recipe,
            "files": bundle.files,
            "draw_seed": draw_seed,
            "train_job": inert_json(nodes) if pods.nodes > 1 else "",
        }
        return cls(recipe.name, fitted(PIPELINE, pods, server), parameters, pods.service_account)


def pod_parameters(pods: Pods) -> dict[str, Any]:
    if not pods.image:
        raise InputError("No image is named. Pass --image, or set image in the cluster file.")
    return {
        "image": pods.image,
        "environment": pods.variables(),
        "accelerator_type": pods.accelerator_type if pods.accelerator_count else "",
        # As text, since Kubeflow reads a pod's resources from text parameters only.
        "accelerator_count": str(pods.accelerator_count),
        "node_selector": pods.node_selector,
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in pods.tolerations],
        "cpu": pods.cpu,
        "memory": pods.memory_request,
    } | ({"secret": pods.secret} if pods.secret else {})


def _require_runnable(recipe: Recipe, pods: Pods) -> None:
    """Refuses mistakes that would otherwise show only in a pod, perhaps at night."""
    if recipe.compute.device == "cuda" and not pods.accelerator_count:
        raise InputError("compute.device is cuda, but the pods get no accelerator. Set accelerator_count, or --gpus.")
    if recipe.compute.device == "cpu" and pods.accelerator_count:
        raise InputError("compute.device is cpu, so an accelerator would idle. Set accelerator_count, or --gpus, to 0.")
    if 0 < pods.accelerator_count < (recipe.compute.processes or 0):
        raise InputError("compute.processes exceeds the pods' accelerators. Raise accelerator_count, or --gpus.")
    # The user's own code is not imported here: it may need packages that only the image has.
    if task_folder(recipe.env):
        return
    if recipe.env.id in builtin_environments():
        build_environment(recipe)
    elif close := get_close_matches(recipe.env.id, builtin_environments(), n=1):
        say(f"Warning: env.id is {recipe.env.id}, so the image must have that installed. Did you mean {close[0]}?")


def _store(variables: dict[str, str]) -> Store:
    from drillyard.store.s3 import S3Backend

    home = workspace_from_environment().home
    backend = S3Backend(
        variables["DRILLYARD_STORE"], home / COPIES, Patience(), endpoint=variables.get("AWS_ENDPOINT_URL")
    )
    return Store(backend, home)
