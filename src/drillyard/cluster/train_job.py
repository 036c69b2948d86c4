"""Training on several nodes, as a Kubeflow Trainer TrainJob that the train task creates and waits for."""

import json
import os
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from drillyard.cluster.pod import NAMESPACE_VARIABLE, SCRATCH, SECRET
from drillyard.cluster.recipe_bundle import inert_json
from drillyard.cluster.settings import Pods
from drillyard.cluster.spec import LABELS, SHARED_MEMORY
from drillyard.errors import InputError, ServiceError
from drillyard.progress import say
from drillyard.recipe.validation import validate

if TYPE_CHECKING:
    from drillyard.cluster.tasks import Task

GROUP, VERSION, PLURAL = "trainer.kubeflow.org", "v1alpha1", "trainjobs"
POLL_SECONDS = 5.0
_TIMEOUT_SECONDS = 60
_IMAGE_GROUP = 10001
_ADVICE = {
    403: f"Let the run's service account create, get and delete {PLURAL}.{GROUP}.",
    404: "Install Kubeflow Trainer 2.3 or later, or set nodes: 1.",
}


class TrainJob:
    def __init__(self, run_id: str, task: "Task", settings: str) -> None:
        """`settings` are the cluster file's keys, as JSON."""
        self._run_id, self._task = run_id, task
        self._pods = validate(Pods, json.loads(settings), ("train_job",))
        self.name = f"drillyard-{run_id}"

    def run(self) -> None:
        """A retry waits for the job that is still running, and replaces one that failed."""
        if (job := self._get()) and _condition(job, "Failed"):
            self._call("delete", self.name, propagation_policy="Foreground")
            while job := self._get():
                time.sleep(POLL_SECONDS)
        if not job:
            job = self._call("create", self.manifest(), field_validation="Strict")
        say(f"  Waiting for the TrainJob {self.name}; its pods hold the log.")
        while job and not _condition(job, "Complete"):
            if failure := _condition(job, "Failed"):
                raise ServiceError(f"The TrainJob {self.name} failed: {failure.get('message')}. See its pods' logs.")
            time.sleep(POLL_SECONDS)
            job = self._get()
        if not job:
            raise ServiceError(f"The TrainJob {self.name} was deleted before it finished.")

    def stop(self) -> None:
        """Free the accelerators of a job that nobody waits for. One that has ended stays, with its logs."""
        if (job := self._get()) and not _condition(job, "Failed") and not _condition(job, "Complete"):
            self._call("delete", self.name)

    def manifest(self) -> dict[str, Any]:
        pods, task = self._pods, self._task
        accelerators = {pods.accelerator_type: str(pods.accelerator_count)} if pods.accelerator_count else {}
        requests = {"cpu": pods.cpu, "memory": pods.memory_request}
        requests |= {} if pods.storage_class else {"ephemeral-storage": pods.disk_request}
        # A sidecar would stand between the ranks, and keep their pods from ending.
        labels = {"sidecar.istio.io/inject": "false"} | pods.labels | LABELS
        template = {"metadata": {"labels": labels, "annotations": pods.annotations}, "spec": _pod(pods)}
        jobs = [{"name": "node", "template": {"spec": {"template": template}}}]
        return {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": "TrainJob",
            "metadata": {"name": self.name, "labels": pods.labels | LABELS},
            "spec": {
                "runtimeRef": {"name": pods.training_runtime},
                "activeDeadlineSeconds": pods.deadline_seconds,
                "trainer": {
                    "image": task.image,
                    "command": ["python3", "-m", "drillyard.cluster.node"],
                    "args": [self._run_id, task.job, task.image, inert_json(dict(task.environment))],
                    "numNodes": pods.nodes,
                    "numProcPerNode": max(1, pods.accelerator_count),
                    "resourcesPerNode": {"requests": requests, "limits": accelerators},
                },
                "runtimePatches": [
                    {"manager": "drillyard", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
                ],
            },
        }

    @cached_property
    def _api(self) -> Any:
        try:
            if file := os.environ.get("KUBECONFIG"):
                return client.CustomObjectsApi(config.new_client_from_config(file))
            config.load_incluster_config()
        except config.ConfigException as error:
            raise InputError(f"Several nodes need Kubernetes' API, which this task cannot use: {error}") from error
        return client.CustomObjectsApi()

    def _get(self) -> dict[str, Any] | None:
        return self._call("get", self.name)

    def _call(self, verb: str, subject: object, **options: str) -> Any:
        method = getattr(self._api, f"{verb}_namespaced_custom_object")
        place = GROUP, VERSION, os.environ[NAMESPACE_VARIABLE], PLURAL
        try:
            return method(*place, subject, _request_timeout=_TIMEOUT_SECONDS, **options)
        except client.ApiException as error:
            if error.status == 404 and verb != "create":
                return None
            cause = _ADVICE.get(error.status) or error.body
            raise ServiceError(f"Kubernetes would not {verb} the TrainJob ({error.reason}). {cause}") from error
        except HTTPError as error:
            raise ServiceError(f"Kubernetes' API is out of reach: {error}") from error


def _pod(pods: Pods) -> dict[str, Any]:
    """What the pipeline's tasks get, within the `restricted` Pod Security standard."""
    scratch: dict[str, Any] = {"emptyDir": {"sizeLimit": pods.disk_request}}
    if pods.storage_class:
        claim = {"accessModes": ["ReadWriteOnce"], "storageClassName": pods.storage_class}
        request = {"resources": {"requests": {"storage": pods.disk_request}}}
        scratch = {"ephemeral": {"volumeClaimTemplate": {"spec": claim | request}}}
    volumes = [("scratch", str(SCRATCH), scratch)]
    if pods.shared_memory:
        volumes += [("shm", SHARED_MEMORY, {"emptyDir": {"medium": "Memory", "sizeLimit": pods.shared_memory}})]
    if pods.secret:
        volumes += [("secret", str(SECRET), {"secret": {"secretName": pods.secret}})]
    container = {
        "name": "node",
        "volumeMounts": [{"name": name, "mountPath": path} for name, path, _ in volumes],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "containers": [container],
        "volumes": [{"name": name} | source for name, _, source in volumes],
        "nodeSelector": pods.node_selector,
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in pods.tolerations],
        "imagePullSecrets": [{"name": name} for name in pods.image_pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "fsGroup": _IMAGE_GROUP,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    } | ({"serviceAccountName": pods.service_account} if pods.service_account else {})


def _condition(job: dict[str, Any], kind: str) -> dict[str, str] | None:
    conditions = job.get("status", {}).get("conditions", ())
    return next((entry for entry in conditions if entry["type"] == kind and entry["status"] == "True"), None)
