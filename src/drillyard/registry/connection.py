"""The MLflow client, embedded in the home unless a tracking URI is set."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock

from drillyard.errors import DrillyardError, ServiceError, redact

_DEFAULTS = {
    # Drillyard has no need of this outside service.
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Its links quote the tracking URI, password and all.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own boto3 client follows AWS_ENDPOINT_URL as the store's does. Like the store's, it must also do without
    # the checksum headers that many S3-compatible servers reject, and outlast a short outage.
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
    "AWS_RETRY_MODE": "standard",
    "AWS_MAX_ATTEMPTS": "12",
}
# MLflow reads some on import and others on each use, so every connection sets them again.
os.environ.update(_DEFAULTS | os.environ)

from mlflow import MlflowClient  # noqa: E402


class Connection:
    def __init__(self, tracking_uri: str | None, home: Path) -> None:
        os.environ.update(_DEFAULTS | os.environ)
        self.home = home
        self.uri = tracking_uri or f"sqlite:///{home / 'mlflow.db'}"
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        # Two first runs in one home would both try to create the tables. An auditor may be unable to write there.
        may_create = not self.is_server and (not home.exists() or os.access(home, os.W_OK))
        if may_create:
            home.mkdir(parents=True, exist_ok=True)
        with self.errors(), FileLock(home / "mlflow.lock") if may_create else nullcontext():
            self.client = MlflowClient(self.uri, self.uri)

    @property
    def is_server(self) -> bool:
        return not self.uri.startswith("sqlite:")

    @property
    def how_to_open(self) -> str:
        if self.uri.startswith(("http:", "https:")):
            return redact(self.uri)
        return f"mlflow ui --backend-store-uri {shlex.quote(redact(self.uri))}"

    @contextmanager
    def errors(self) -> Iterator[None]:
        """MLflow lets the exceptions of its database, HTTP and storage libraries through."""
        try:
            yield
        except DrillyardError:
            raise
        except Exception as error:
            raise ServiceError(redact(f"MLflow at {self.uri} failed: {error}")) from error
