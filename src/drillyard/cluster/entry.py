"""The command of each Job: a run, a reproduction, a deployment, or the trial of an endpoint.

A reproduction runs in the image that made the version, so its name and arguments must never change.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from drillyard.cluster.executor import Executor, in_pod
from drillyard.cluster.pod import (
    ARGUMENTS_VARIABLE,
    JOB_VARIABLE,
    NAMESPACE_VARIABLE,
    TERMINATED,
    PodArguments,
    record_id,
)
from drillyard.core.startup import own_process


def run(pod: PodArguments, options: str, recipe: str, files: str, draw_seed: bool) -> None:
    Executor(pod.job, pod.image, pod.environment, options).run_all(recipe, files, draw_seed)


def model_steps(pod: PodArguments, options: str) -> None:
    Executor(pod.job, pod.image, pod.environment, options).run_model_steps()


def reproduce(pod: PodArguments, model_uri: str) -> None:
    with in_pod(pod):
        sys.exit(subprocess.call([sys.executable, "-m", "drillyard", "reproduce", "--", model_uri]))


def deploy(pod: PodArguments, model_uri: str, settings: dict[str, Any]) -> None:
    with in_pod(pod):
        from drillyard.cluster.deploy import deploy_version
        from drillyard.cluster.kube import Kube
        from drillyard.cluster.settings import Pods
        from drillyard.storage.workspace import workspace_from_environment

        pods = Pods.model_validate(settings)
        deploy_version(workspace_from_environment(), Kube(), pods, model_uri)


def verify(pod: PodArguments, model_uri: str, url: str) -> None:
    with in_pod(pod):
        from drillyard.serving.verification import verify_endpoint
        from drillyard.storage.workspace import workspace_from_environment

        verify_endpoint(workspace_from_environment(), model_uri, url)


_ENTRIES: dict[str, Callable[..., None]] = {
    "run": run,
    "model_steps": model_steps,
    "reproduce": reproduce,
    "deploy": deploy,
    "verify": verify,
}


def _terminate(*_: object) -> None:
    # Users' code may not exit, so its boundary would take a SystemExit for a fault of that code.
    raise KeyboardInterrupt("The pod was told to stop.")


def main(name: str) -> None:
    own_process()
    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, _terminate)
    namespace = os.environ[NAMESPACE_VARIABLE]
    job = os.environ[JOB_VARIABLE]
    os.environ.setdefault("DRILLYARD_ACTOR", f"Job {namespace}/{job}")
    arguments = json.loads(os.environ.pop(ARGUMENTS_VARIABLE))
    pod = PodArguments(
        record_id(namespace, job), arguments.pop("image"), arguments.pop("environment")
    )
    try:
        _ENTRIES[name](pod, **arguments)
    except KeyboardInterrupt:
        sys.exit(TERMINATED)


if __name__ == "__main__":
    main(sys.argv[1])
