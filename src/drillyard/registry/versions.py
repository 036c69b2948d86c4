"""Registered model versions and their aliases."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drillyard.errors import InputError, suggest
from drillyard.registry.connection import Connection
from drillyard.registry.packaging import MODEL_FOLDER, write_wrapper

# isort: split
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

DIGEST_TAG = "drillyard.digest"
_URI = re.compile(r"models:/(?P<name>[^/@]+)(/(?P<number>\d{1,9})|@(?P<alias>[\w-]+))")


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    #: Of the model folder's files.
    digest: str
    run_id: str
    source: str

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


class Registry:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._client = connection.client
        self._downloads: list[TemporaryDirectory[str]] = []

    def register(self, name: str, digest: str, run_id: str, folder: Callable[[], Path]) -> Version:
        """Find or create by digest. The version exists only once every file has arrived."""
        with self.connection.errors():
            if (version := self._with_digest(name, digest)) is None:
                source = self._upload(run_id, folder(), digest)
                self._create_model(name)
                version = _version(self._client.create_model_version(name, source, run_id, {DIGEST_TAG: digest}))
                first = self._with_digest(name, digest)
                if first and first.number != version.number:  # Another run registered the same files meanwhile.
                    self._client.delete_model_version(name, str(version.number))
                    version = first
            if version.number >= self.aliases(name).get("candidate", 0):
                self.set_alias(name, "candidate", version.number)
            return version

    def require_digest(self, name: str, digest: str) -> Version:
        with self.connection.errors():
            version = self._with_digest(name, digest)
        if version is None:
            raise InputError(f"{name} has no version with these weights. Run the recipe again to register it.")
        return version

    def resolve(self, uri: str) -> Version:
        if not (match := _URI.fullmatch(uri)):
            raise InputError(f"{uri} is no model URI. Write models:/NAME/VERSION or models:/NAME@ALIAS.")
        name, aliases = match["name"], self.aliases(match["name"])
        if match["alias"] and match["alias"] not in aliases:
            hint = suggest(match["alias"], aliases) if aliases else "Name a version by its number."
            raise InputError(f"{name} has no alias {match['alias']}. {hint}")
        version = self.version(name, int(match["number"] or aliases[match["alias"]]))
        if version is None:
            raise InputError(f"{uri} does not exist. `drillyard list` shows the registered models.")
        return version

    def version(self, name: str, number: int) -> Version | None:
        with self.connection.errors():
            found = _unless_missing(lambda: self._client.get_model_version(name, str(number)))
        return found and _version(found)

    def names(self) -> list[str]:
        with self.connection.errors():
            page = self._client.search_registered_models()
            names = [model.name for model in page]
            while page.token:
                page = self._client.search_registered_models(page_token=page.token)
                names += [model.name for model in page]
        return names

    def aliases(self, name: str) -> dict[str, int]:
        # Searches leave aliases empty on some back ends; only this getter has them.
        return {alias: int(number) for alias, number in self._model(name).aliases.items()}

    def created_at(self, name: str) -> int:
        return self._model(name).creation_timestamp

    def set_alias(self, name: str, alias: str, number: int) -> None:
        with self.connection.errors():
            self._client.set_registered_model_alias(name, alias, str(number))

    def model_folder(self, version: Version) -> Path:
        """The version's Hugging Face folder on this machine; a download lasts as long as the registry object."""
        self._downloads.append(TemporaryDirectory(dir=self.connection.home, prefix="download-"))
        with self.connection.errors():
            artifacts = get_artifact_repository(version.source, tracking_uri=self.connection.uri)
            if not artifacts.list_artifacts(MODEL_FOLDER):
                raise InputError(f"{version.uri} holds no {MODEL_FOLDER}/ folder, so Drillyard cannot play it.")
            return Path(artifacts.download_artifacts(MODEL_FOLDER, self._downloads[-1].name))

    def _model(self, name: str) -> Any:
        with self.connection.errors():
            model = _unless_missing(lambda: self._client.get_registered_model(name))
        if model is None:
            known = self.names()
            hint = suggest(name, known) if known else "Check DRILLYARD_HOME and MLFLOW_TRACKING_URI."
            raise InputError(f"No model named {name} is registered. {hint}")
        return model

    def _with_digest(self, name: str, digest: str) -> Version | None:
        found = self._client.search_model_versions(f"name = '{name}' and tags.`{DIGEST_TAG}` = '{digest}'")
        return min(map(_version, found), key=lambda version: version.number, default=None)

    def _upload(self, run_id: str, folder: Path, digest: str) -> str:
        place = f"models/{digest[:12]}"
        self._client.log_artifacts(run_id, str(folder), f"{place}/{MODEL_FOLDER}")
        with TemporaryDirectory() as wrapper:
            write_wrapper(Path(wrapper), run_id)
            self._client.log_artifacts(run_id, wrapper, place)
        return f"{self._client.get_run(run_id).info.artifact_uri}/{place}"

    def _create_model(self, name: str) -> None:
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise


def _version(found: Any) -> Version:
    digest = found.tags.get(DIGEST_TAG) or f"{found.source}@{found.creation_timestamp}"
    return Version(found.name, int(found.version), digest, found.run_id or "", found.source)


def _unless_missing(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
