"""The compiled pipelines, and the settings that Kubeflow cannot take as parameters."""

from pathlib import Path
from typing import Any

import yaml

from drillyard.cluster.pod import SCRATCH
from drillyard.cluster.settings import Pods

Version = tuple[int, int]
#: A pipeline's two YAML documents: the graph, and what its pods need of Kubernetes.
Spec = list[dict[str, Any]]

PIPELINE = Path(__file__).with_name("pipeline.yaml")
REPRODUCTION = Path(__file__).with_name("reproduction.yaml")
LABELS = {"app.kubernetes.io/part-of": "drillyard"}
SHARED_MEMORY = "/dev/shm"
# A server refuses a pipeline with a field that it does not know, so these are added only for one that does.
RUN_DEADLINE_SINCE: Version = (2, 17)
RETRY_POLICY_SINCE: Version = (2, 18)
#: The task that ends a run keeps its own short deadline and its retries.
_EXIT = "finish"
_WITHOUT_WEIGHTS = ("check", _EXIT)


def fitted(compiled: Path, pods: Pods, server: Version) -> Spec:
    graph, platform = yaml.safe_load_all(compiled.read_text())
    kubernetes = platform["platforms"]["kubernetes"]
    executors = kubernetes["deploymentSpec"]["executors"]
    for component in (graph["root"], *graph["components"].values()):
        for name, task in component.get("dag", {}).get("tasks", {}).items():
            if pod := executors.get(f"exec-{name}"):
                _fit_limits(name, task["retryPolicy"], pod, pods, server)
                _fit_volumes(name, pod, pods)
                _fit_identity(pod, pods)
    if server >= RUN_DEADLINE_SINCE:
        # A pod's own deadline does not count the time for which it waits for a node.
        kubernetes["pipelineConfig"] = {"activeDeadlineSeconds": pods.deadline_seconds}
    if pods.nodes > 1 and "exec-train" in executors:
        # This task only waits for the TrainJob, whose pods need the accelerators.
        resources = {"resourceCpuRequest": "500m", "resourceMemoryRequest": "2Gi"}
        graph["deploymentSpec"]["executors"]["exec-train"]["container"]["resources"] = resources
        del executors["exec-train"]["nodeSelector"], executors["exec-train"]["tolerations"]
    return [graph, platform]


def shortcomings(server: Version) -> str | None:
    if server >= RETRY_POLICY_SINCE:
        return None
    stuck = "" if server >= RUN_DEADLINE_SINCE else ", and a run that waits for a node has no deadline"
    return (
        f"Unless Argo's workflowDefaults say otherwise, this Kubeflow retries only pods that were lost{stuck}. "
        "Upgrade Kubeflow Pipelines to 2.18; if it is that new, set pipelines_version in the cluster file."
    )


def _fit_limits(name: str, retry: dict[str, Any], pod: dict[str, Any], pods: Pods, server: Version) -> None:
    if name != _EXIT:
        retry |= {"maxRetryCount": pods.retries, "backoffMaxDuration": f"{pods.deadline_seconds}s"}
        pod["activeDeadlineSeconds"] = str(pods.deadline_seconds)
    if server >= RETRY_POLICY_SINCE:
        # Kubeflow's own default retries a lost pod, but not a process that failed or was told to stop.
        retry["policy"] = "POLICY_ALWAYS"


def _fit_volumes(name: str, pod: dict[str, Any], pods: Pods) -> None:
    mounts = {mount["mountPath"]: mount for mount in pod["emptyDirMounts"]}
    for path, size in ((str(SCRATCH), pods.disk_request), (SHARED_MEMORY, pods.shared_memory)):
        if path in mounts:
            mounts[path]["sizeLimit"] = size
    if pods.storage_class and name not in _WITHOUT_WEIGHTS:
        scratch = mounts.pop(str(SCRATCH))
        size = scratch.pop("sizeLimit")
        claim = {"size": size, "accessModes": ["ReadWriteOnce"], "storageClassName": pods.storage_class}
        pod["genericEphemeralVolume"] = [scratch | claim]
    pod["emptyDirMounts"] = [mount for mount in mounts.values() if mount["sizeLimit"]]


def _fit_identity(pod: dict[str, Any], pods: Pods) -> None:
    pod["podMetadata"]["labels"] = pods.labels | LABELS
    if pods.annotations:
        pod["podMetadata"]["annotations"] = dict(pods.annotations)
    if pods.image_pull_secrets:
        pod["imagePullSecret"] = [{"secretName": name} for name in pods.image_pull_secrets]
    if not pods.secret:
        del pod["secretAsVolume"]
