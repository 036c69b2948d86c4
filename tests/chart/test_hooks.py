"""Helm's hooks from end to end. The test is the kubelet: it runs each Job's command and reports how that ended."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.chart.rendering import CHART, Objects, Pod, profile_options
from tests.support.kubeflow import NAMESPACE, TOKEN, KubeflowServer
from tests.support.stand_in import serving

pytestmark = pytest.mark.xdist_group("kube_api")

NOW = "2030-01-01T00:00:00Z"


class Release:
    def __init__(self, api, folder, values):
        self.api, self.folder, self.values = api, folder, values
        #: The finished process of the last hook.
        self.hook = None

    def helm(self, *arguments):
        with ThreadPoolExecutor(1) as pool:
            command = ["helm", *arguments, "--namespace", NAMESPACE, "--timeout=10m"]
            helm = pool.submit(self.api.run, *command, stdin=json.dumps(self.values), check=False)
            while not helm.done():
                for job in self.jobs():
                    if not job["status"]:
                        self._run(job)
                time.sleep(0.5)
        return helm.result()

    def apply(self, *options):
        return self.helm("upgrade", "--install", "yard", CHART, *profile_options("production"), "--values=-", *options)

    def jobs(self):
        """Without kubectl, which takes too long to start for polling."""
        url = f"{self.api.url}/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
        headers = {"Authorization": f"Bearer {self.api.token}"}
        return requests.get(url, headers=headers, verify=str(self.api.certificate)).json()["items"]

    def _run(self, job):
        folder = self.folder / uuid.uuid4().hex
        pod = Pod(job, Objects(self.api.get(NAMESPACE, "configmaps,secrets")["items"]), folder)
        (folder / "token" / "token").write_text(TOKEN)
        self.hook = pod.run("sync")
        kinds = ("FailureTarget", "Failed") if self.hook.returncode else ("SuccessCriteriaMet", "Complete")
        status = {"startTime": NOW, "conditions": [{"type": kind, "status": "True"} for kind in kinds]}
        status |= {"failed": 1} if self.hook.returncode else {"succeeded": 1, "completionTime": NOW}
        patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
        self.api.run("kubectl", "patch", "job", job["metadata"]["name"], "--namespace", NAMESPACE, *patch)


def test_kubeflows_schedules_follow_the_release(kube_api, minio, tmp_path):
    kubeflow, bucket = KubeflowServer(), minio.bucket()
    keys = [f"--from-literal={key}={minio.environment[key]}" for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    kube_api.namespace(NAMESPACE)
    kube_api.run("kubectl", "create", "secret", "generic", "drillyard-credentials", "--namespace", NAMESPACE, *keys)

    def crons():
        return {run["display_name"]: run["trigger"]["cron_schedule"]["cron"] for run in kubeflow.schedules}

    with serving(kubeflow) as url:
        values = {
            "kubeflow": {"endpoint": f"{url}/pipeline"},
            "store": {"uri": f"s3://{bucket}", "endpoint": minio.url, "region": "us-east-1"},
            # Too large for a parameter, and in need of a package that the hook's image lacks.
            "files": {"task.py": f"import absent\n# {random.Random(0).randbytes(50_000).hex()}"},
            "recipes": {"mine": {"name": "mine", "env": "task.py:Task"}},
            "schedules": {"mine": {"recipe": "mine", "cron": "30 4 * * *"}},
        }
        release = Release(kube_api, tmp_path, values)
        installed = {"router-nightly": "0 0 2 * * *", "router-weekly": "0 0 12 * * 6", "mine": "0 30 4 * * *"}
        assert release.apply().returncode == 0, release.hook.stderr
        assert crons() == installed
        assert {run["service_account"] for run in kubeflow.schedules} == {"yard-steps"}
        assert minio.client.list_objects_v2(Bucket=bucket)["KeyCount"]

        changed = {"router-nightly": "0 0 3 * * *", "mine": "0 30 4 * * *"}
        options = ["--set=schedules.router-nightly.cron=0 3 * * *", "--set=schedules.router-weekly=null"]
        assert release.apply(*options).returncode == 0, release.hook.stderr
        assert crons() == changed

        assert release.apply("--set=recipes.router.train.stepz=1").returncode
        [rule] = kube_api.get(NAMESPACE, "job", "yard-sync")["spec"]["podFailurePolicy"]["rules"]
        assert [release.hook.returncode] == rule["onExitCodes"]["values"]
        assert "stepz" in release.hook.stderr
        assert crons() == changed

        assert release.helm("rollback", "yard", "1").returncode == 0, release.hook.stderr
        assert crons() == installed
        assert release.helm("uninstall", "yard").returncode == 0, release.hook.stderr
        assert crons() == {}
        assert not release.jobs()
