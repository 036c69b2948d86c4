"""Trying each thing that a run depends on, the way a run would use it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from pydantic import BaseModel

from drillyard.cluster.dry_run import dry_run
from drillyard.cluster.job_runner import JobRunner
from drillyard.cluster.kube import Kube
from drillyard.cluster.kubeflow import Kubeflow
from drillyard.cluster.kubeflow_client import HOST_VARIABLE, Address
from drillyard.cluster.runner import Runner
from drillyard.cluster.schedules import missed_times
from drillyard.cluster.settings import ClusterFile, load_cluster_file
from drillyard.cluster.spec import shortcomings
from drillyard.core.credentials import redact
from drillyard.core.errors import DrillyardError, ServiceError
from drillyard.core.outages import Patience
from drillyard.core.recipe import Recipe
from drillyard.engine.models.base import pin_base
from drillyard.engine.models.files import ADAPTER_CONFIG
from drillyard.storage.scratch import Scratch
from drillyard.storage.store import open_store
from drillyard.storage.workspace import Workspace, workspace_from_environment

Severity = Literal["ok", "warning", "error", "skipped"]
Diagnosis = tuple[Severity, str]

OLDEST_MLFLOW = (2, 20)
_EXPERIMENT = "drillyard-doctor"


class DoctorFinding(BaseModel):
    """What one check found."""

    check: str
    severity: Severity
    message: str


def examine(
    recipe: Recipe,
    cluster: Path | None,
    host: str | None,
    namespace: str | None,
    token_file: Path | None,
) -> Iterator[DoctorFinding]:
    """Makes each check in turn. One failure does not hide the next."""
    # A run outlasts an outage; somebody at the keyboard wants to hear of it.
    workspace = replace(workspace_from_environment(), patient=False)
    workspace.home.mkdir(parents=True, exist_ok=True)
    checks: dict[str, Callable[[], Diagnosis]] = {
        "store": lambda: _check_store(workspace),
        "mlflow": lambda: _check_mlflow(workspace),
        "device": lambda: _check_device(recipe),
        "hub": _check_hub_token,
        "base": lambda: _check_base(recipe, workspace),
        "kubeflow": lambda: _check_kubeflow(cluster, host, namespace, token_file),
    }
    with suppress(DrillyardError):  # The check of Kubeflow names a mistake in the file.
        settings = load_cluster_file(cluster)
        if settings.runner == "kubernetes" or settings.namespace:
            checks["kubernetes"] = lambda: _check_kubernetes(settings, namespace)
    for name, check in checks.items():
        try:
            severity, message = check()
        except (DrillyardError, OSError) as error:
            severity, message = "error", str(error)
        yield DoctorFinding(check=name, severity=severity, message=redact(message))


def _check_store(workspace: Workspace) -> Diagnosis:
    backend = workspace.store.backend
    place = backend.locate("")
    key = f"doctor/{uuid.uuid4().hex}"
    backend.create(key, b"first")
    try:
        if backend.create(key, b"second") or backend.read(key) != b"first":
            raise ServiceError(
                f"{place} does not keep the first of two conditional writes. "
                "Use a server that does."
            )
        if key not in backend.keys("doctor"):
            raise ServiceError(
                f"{place} does not list a file that was just written. Use a consistent server."
            )
    finally:
        backend.delete(key)
    free = shutil.disk_usage(workspace.home).free / 1024**3
    works = f"{place} writes, reads, lists and deletes."
    return "ok", f"{works} {free:.0f} GiB are free in {workspace.home}."


def _check_mlflow(workspace: Workspace) -> Diagnosis:
    run_id = _try_mlflow_run(workspace)
    connection = workspace.registry.connection
    release = connection.server_version()
    server = f"{connection.uri} (MLflow {release})" if release else connection.uri
    works = f"{server} takes runs and artifacts."
    if connection.registry_uri:
        try:
            workspace.registry.has_model(_EXPERIMENT)
        except ServiceError as error:
            raise ServiceError(f"{error} Runs are taken, so check MLFLOW_REGISTRY_URI.") from error
        works += f" The registry at {connection.registry_uri} answers."
        obstacle = workspace.registry.obstacle(run_id)
        if obstacle:
            return "warning", f"{works} {obstacle}"
    if (connection.server_release() or OLDEST_MLFLOW) < OLDEST_MLFLOW:
        oldest = ".".join(map(str, OLDEST_MLFLOW))
        return "warning", f"{works} Upgrade it: the oldest supported server is {oldest}."
    return "ok", works


def _try_mlflow_run(workspace: Workspace) -> str:
    """Makes a run and returns its id.

    It uploads a file too, since artifacts take another way than metrics, with other credentials.
    """
    from drillyard.storage.registry.tracking import Tracker

    try:
        connection = workspace.registry.connection
        tracker = Tracker.begin(connection, _EXPERIMENT, _EXPERIMENT, reopen_finished=True)
    except ServiceError as error:
        raise ServiceError(
            f"{error} Check MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, and that the server's --allowed-hosts lists this host with "
            "its port."
        ) from error
    with Scratch(workspace.home) as folder:
        (folder / "doctor.txt").write_text("Written by drillyard doctor.\n")
        try:
            tracker.log_file(folder / "doctor.txt", "doctor")
        except ServiceError as error:
            raise ServiceError(
                f"{error} It answers, but takes no artifacts. If they go straight to S3, this "
                "machine needs AWS_ENDPOINT_URL and keys for that bucket."
            ) from error
        finally:
            tracker.end("FINISHED")
    return tracker.run_id


def _check_device(recipe: Recipe) -> Diagnosis:
    import torch

    from drillyard.engine.models.hardware import choose_hardware, why_no_gpu

    hardware = choose_hardware(recipe.compute)
    if hardware.device == "cpu":
        if shutil.which("nvidia-smi") and recipe.compute.device == "auto":
            problem = f"An NVIDIA driver is installed, but {why_no_gpu()}."
            return "warning", f"{problem} Install a build that fits the driver, or a newer driver."
        return "ok", f"The CPU, with {torch.get_num_threads()} threads, in {hardware.precision}."
    try:
        ones = torch.ones(8, 8, device=hardware.device, dtype=hardware.dtype)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        advice = "Install a build of PyTorch that fits the card and its driver."
        return "error", f"The GPU cannot compute: {error}. {advice}"
    card = torch.cuda.get_device_properties(0)
    size = f"{card.total_memory / 1024**3:.0f} GiB"
    return "ok", f"{torch.cuda.device_count()} x {card.name} with {size}, in {hardware.precision}."


def _check_hub_token() -> Diagnosis:
    if not hub.get_token():
        who_needs_it = "Only gated and private models, and publish.hub_repo, need it."
        return "skipped", f"HF_TOKEN is not set. {who_needs_it}"
    try:
        return "ok", f"The Hub knows the token as {hub.HfApi().whoami()['name']}'s."
    except Exception as error:  # The Hub's client lets its HTTP library's exceptions through.
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) == 401:
            return "error", "The Hub rejects the token. Make a new one, and set HF_TOKEN to it."
        return "warning", f"The Hub could not be asked about the token ({type(error).__name__})."


def _check_base(recipe: Recipe, workspace: Workspace) -> Diagnosis:
    """Tries to find the base model. No weights are fetched."""
    if not recipe.model.reads_s3:
        return "ok", f"{recipe.model.base} is at revision {pin_base(recipe.model).revision[:12]}."
    named = recipe.model.model_dump(include={"base", "adapter", "original"})
    folders = {key: name for key, name in named.items() if str(name).startswith("s3://")}
    for key, name in folders.items():
        backend = open_store(name, workspace.home, Patience(0)).backend
        if backend.read("config.json") is None and backend.read(ADAPTER_CONFIG) is None:
            advice = "Name a Hugging Face model folder."
            return "error", f"model.{key} {name} has no config.json. {advice}"
    return "ok", " ".join(f"{name} holds a model." for name in folders.values())


def _check_kubeflow(
    cluster: Path | None, host: str | None, namespace: str | None, token_file: Path | None
) -> Diagnosis:
    settings = load_cluster_file(cluster)
    if settings.runner == "kubernetes":
        return "skipped", "The cluster file's runner needs no Kubeflow."
    # A file that names a namespace may be there for `deploy` alone.
    is_for_kubeflow = cluster is not None and not settings.namespace
    if not (host or is_for_kubeflow or os.environ.get(HOST_VARIABLE)):
        return "skipped", f"{HOST_VARIABLE} is not set. Only submit and schedule need it."
    address = Address.find(host, namespace, token_file)
    kubeflow = Kubeflow(address, settings.pipelines_version, settings.namespace)
    answers = f"{kubeflow.host} lists {len(kubeflow.recurring_runs())} recurring runs."
    if cluster:
        settings.variables()  # It refuses services that a pod cannot reach.
    return _with_warnings(answers, kubeflow, shortcomings(kubeflow.version))


def _check_kubernetes(settings: ClusterFile, namespace: str | None) -> Diagnosis:
    kube = Kube(namespace or settings.namespace, patient=False)
    objects = f"all {dry_run(kube, settings)} objects that runs make in {kube.namespace}"
    admits = f"{kube.server} would admit {objects}."
    if settings.runner == "kubernetes":
        return _with_warnings(admits, JobRunner(kube))
    return "ok", admits


def _with_warnings(works: str, runner: Runner, warning: str | None = None) -> Diagnosis:
    """What works, with any warning and any schedule that did not fire."""
    warnings = [missed.detail for missed in missed_times(runner)]
    if warning:
        warnings.append(warning)
    return "warning" if warnings else "ok", " ".join([works, *warnings])
