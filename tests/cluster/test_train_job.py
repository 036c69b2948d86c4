"""The TrainJob, on a real API server. The tests stand in for Kubeflow Trainer's controller and for the nodes."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

from drillyard.cluster.tasks import Task
from drillyard.cluster.train_job import GROUP, PLURAL, VERSION, TrainJob
from drillyard.errors import ServiceError
from tests.support.kube_api import kube_api  # noqa: F401
from tests.support.servers import DEADLINE_SECONDS, free_port

pytestmark = pytest.mark.xdist_group("kube_api")

RUN_ID = "0123456789abcdef0123456789abcdef"
TWO_CPU_NODES = json.dumps({"nodes": 2, "accelerator_count": 0})
EVERYTHING = {
    "nodes": 4,
    "accelerator_count": 8,
    "secret": "keys",
    "service_account": "runner",
    "image_pull_secrets": ["pull"],
    "node_selector": {"pool": "h100"},
    "tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}],
    "annotations": {"team": "a"},
}


def train_job(settings=TWO_CPU_NODES):
    return TrainJob(RUN_ID, Task("job-1", "drillyard:test", {"DRILLYARD_STORE": "s3://bucket/store"}), settings)


def pod_of(manifest):
    (patch,) = manifest["spec"]["runtimePatches"]
    return patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


class Controller:
    def __init__(self, api):
        self.api, self.namespace = api, api.namespace()
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {"group": GROUP, "scope": "Namespaced", "names": {"kind": "TrainJob", "plural": PLURAL}}
        spec["versions"] = [{"name": VERSION, "served": True, "storage": True, "schema": schema}]
        kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        self.kubectl(
            "apply", "--filename=-", stdin=json.dumps(kind | {"metadata": {"name": f"{PLURAL}.{GROUP}"}, "spec": spec})
        )
        self.until(lambda: not self.kubectl("get", PLURAL, check=False).returncode)

    def kubectl(self, *arguments, **options):
        return self.api.run("kubectl", "--namespace", self.namespace, *arguments, **options)

    def until(self, look):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (seen := look()):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return seen

    def jobs(self):
        return self.api.get(self.namespace, PLURAL)["items"]

    def job(self, wanted=lambda job: True):
        return self.until(lambda: next(filter(wanted, self.jobs()), None))

    def patch(self, job, patch):
        self.kubectl("patch", PLURAL, job["metadata"]["name"], "--type=merge", "--patch", json.dumps(patch))

    def end(self, job, condition):
        self.patch(
            job, {"status": {"conditions": [{"type": condition, "status": "True", "message": "node 1 is lost"}]}}
        )


@pytest.fixture
def controller(kube_api, monkeypatch):  # noqa: F811
    controller = Controller(kube_api)
    monkeypatch.setenv("KUBECONFIG", str(kube_api.kubeconfig))
    monkeypatch.setenv("DRILLYARD_KUBEFLOW_NAMESPACE", controller.namespace)
    monkeypatch.setattr("drillyard.cluster.train_job.POLL_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as controller.background:
        yield controller
        # Ends the wait of a task that a failed test left behind.
        for job in controller.jobs():
            controller.patch(job, {"metadata": {"finalizers": None}})
        controller.kubectl("delete", PLURAL, "--all", "--wait=false")


@pytest.mark.parametrize(
    "settings", [{"nodes": 2, "accelerator_count": 0}, EVERYTHING, EVERYTHING | {"storage_class": "fast"}]
)
def test_it_validates_against_the_trainer_api_and_its_pods_against_restricted(controller, settings):
    manifest = train_job(json.dumps(settings)).manifest()
    # The models drop what they do not know, so only a round trip finds a misspelt field.
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    trainer, template = manifest["spec"]["trainer"], pod_of(manifest)
    assert (trainer["numNodes"], trainer["numProcPerNode"]) == (settings["nodes"], settings["accelerator_count"] or 1)
    assert trainer["resourcesPerNode"]["limits"] == ({"nvidia.com/gpu": "8"} if settings["accelerator_count"] else {})
    template["metadata"]["name"] = f"{manifest['metadata']['name']}-node-0-255"
    template["spec"]["hostname"] = template["metadata"]["name"]
    template["spec"]["containers"][0] |= {"image": trainer["image"], "resources": trainer["resourcesPerNode"]}
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod"} | template)
    controller.kubectl("create", "--dry-run=server", "--warnings-as-errors", "--filename=-", stdin=pod)


def test_a_retry_replaces_a_failed_job_and_the_last_task_stops_a_running_one(controller):
    waiting = controller.background.submit(train_job().run)
    first = controller.job()
    controller.end(first, "Failed")
    with pytest.raises(ServiceError, match="node 1 is lost"):
        waiting.result()
    train_job().stop()
    assert "deletionTimestamp" not in controller.job()["metadata"]

    waiting = controller.background.submit(train_job().run)
    # What the garbage collector does once the pods are gone.
    controller.patch(
        controller.job(lambda job: "deletionTimestamp" in job["metadata"]), {"metadata": {"finalizers": None}}
    )
    controller.job(lambda job: job["metadata"]["uid"] != first["metadata"]["uid"])
    train_job().stop()
    with pytest.raises(ServiceError, match="deleted before it finished"):
        waiting.result()


def test_two_nodes_train_by_the_jobs_own_command_and_the_task_takes_their_result(controller, tasks_of):
    tasks = tasks_of()
    assert [tasks.begin(), tasks.execute("check")] == [0, 0]
    rendezvous = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_ADDR": "127.0.0.1"}
    environment = os.environ | rendezvous | {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}

    waiting = controller.background.submit(tasks.execute, "train", TWO_CPU_NODES)
    job = controller.job()
    trainer = job["spec"]["trainer"]
    command = [sys.executable, *trainer["command"][1:], *trainer["args"]]
    nodes = [subprocess.Popen(command, env=environment | {"PET_NODE_RANK": str(rank)}) for rank in range(2)]
    try:
        assert [node.wait(DEADLINE_SECONDS) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    controller.end(job, "Complete")

    assert waiting.result() == 0
    assert tasks.run.record("train").reused
    assert sorted(metric.step for metric in tasks.mlflow.get_metric_history(tasks.run.id, "train/reward")) == [
        1,
        2,
        3,
        4,
    ]
    # A task that is retried now finds the job that it made.
    assert tasks.execute("train", TWO_CPU_NODES) == 0
    assert controller.job()["metadata"]["uid"] == job["metadata"]["uid"]
