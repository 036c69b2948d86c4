import json

import pytest
import yaml

from tests.support.kubeflow import NAMESPACE, TOKEN, KubeflowServer
from tests.support.project import Project
from tests.support.stand_in import serving


@pytest.fixture
def kubeflow(monkeypatch, tmp_path):
    server = KubeflowServer()
    with serving(server) as url:
        server.url = f"{url}/pipeline"
        monkeypatch.setenv("KF_PIPELINES_ENDPOINT", server.url)
        monkeypatch.setenv("DRILLYARD_KUBEFLOW_NAMESPACE", NAMESPACE)
        monkeypatch.setenv("DRILLYARD_KUBEFLOW_TOKEN", TOKEN)
        monkeypatch.delenv("KF_PIPELINES_SA_TOKEN_PATH", raising=False)
        # KFP's client would add the developer's own cookie and namespace.
        monkeypatch.setattr("kfp.Client._LOCAL_KFP_CONTEXT", str(tmp_path / "context.json"))
        yield server


@pytest.fixture
def cluster_file(tmp_path, monkeypatch):
    """Writes the cluster file that commands find. Nothing connects to its default services."""

    def write(**settings):
        path = tmp_path / "cluster.yaml"
        services = {
            "store": "s3://bucket/store",
            "tracking_uri": "http://127.0.0.1:9",
            "s3_endpoint": "http://127.0.0.1:9",
        }
        path.write_text(yaml.safe_dump({"image": "drillyard:test", "accelerator_count": 0} | services | settings))
        monkeypatch.setenv("DRILLYARD_CLUSTER", str(path))
        return path

    return write


@pytest.fixture
def sender(tmp_path, kubeflow, cluster_file):
    """A user with a recipe, a cluster file and a Kubeflow, but no access to the store."""
    cluster_file()
    return Project(tmp_path, "someone/model")


@pytest.fixture
def webhook():
    events = []

    def hear(request, body):
        events.append(json.loads(body))
        return 200, {}, b""

    with serving(hear) as url:
        yield f"{url}/a-secret-path", events
