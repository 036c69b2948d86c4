"""What a step did, as an in-toto statement with SLSA provenance, stored under its own digest."""

import hashlib
import json
import re
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import Field

from drillyard.lineage.signing import configured_signer, seal
from drillyard.lineage.toolchain import Toolchain
from drillyard.models.base import PinnedBase
from drillyard.recipe.settings import env_name
from drillyard.registry.promotions import Move
from drillyard.steps.context import Parent
from drillyard.store import Manifest, Store, digest_of
from drillyard.store.manifest import FileEntry, Record, require_known_format

FOLDER = "statements"
KEY = re.compile(rf"{FOLDER}/(?P<step>[a-z]+)-(?P<sha256>[0-9a-f]{{64}})\.json")
#: In `follows`, beside the names of earlier steps: the version that was continued from, and the one that was judged.
PARENT, VERSION = "parent", "version"

_STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
_ASKED_FOR = {"step", "model", "recipe"}

StepName = Literal["scenarios", "check", "train", "evaluate", "publish", "register", "promote", "move"]


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def run_folder(run_id: str) -> str:
    return f"runs/{run_id}"


def run_key(run_id: str, name: str) -> str:
    return f"{run_folder(run_id)}/{name}.json"


class Account(Record):
    """The facts of a statement. Its standard fields are derived from them."""

    step: StepName
    model: str
    #: None for a move that a person ordered, which belongs to no run.
    recipe: dict[str, Any] | None = None
    run_id: str | None = Field(None, pattern=r"^\w+$")
    kubeflow_run_id: str | None = None
    plan: FileEntry | None = None
    #: The keys of the statements that this one builds on.
    follows: dict[str, str] = {}
    #: Stored inputs, such as the user's code.
    inputs: list[Manifest] = []
    results: list[Manifest] = []
    reused: bool = False
    waivers: dict[str, str] = {}
    toolchain: Toolchain
    started: str = Field(default_factory=now)
    finished: str = Field(default_factory=now)

    #: Of scenarios: the digests of an installed environment's source, and whether the environment lies elsewhere.
    source: dict[str, str] = {}
    remote: bool = False
    #: Of train.
    base: PinnedBase | None = None
    base_files: dict[str, FileEntry] = {}
    parent: Parent | None = None
    #: Of register: every file of the version.
    files: dict[str, FileEntry] = {}
    move: Move | None = None

    @property
    def env_name(self) -> str:
        return env_name((self.recipe or {}).get("env", {}).get("id", ""))

    @property
    def subjects(self) -> list[dict[str, Any]]:
        files = self.files | {key: entry for result in self.results for key, entry in result.stored_files.items()}
        moved = [_resource(f"models:/{self.model}/{self.move.version}", self.move.digest)] if self.move else []
        return [*moved, *(_resource(name, entry.sha256) for name, entry in files.items())]

    def as_statement(self) -> dict[str, Any]:
        facts, tools = self.model_dump(mode="json"), self.toolchain
        versions = {"drillyard": tools.drillyard, "commit": tools.commit, "code": tools.code}
        image = [{"name": "image", "uri": f"oci://{tools.machine.image}"}] if tools.machine.image else []
        return {
            "_type": _STATEMENT_TYPE,
            "subject": self.subjects,
            "predicateType": _PREDICATE_TYPE,
            "predicate": {
                "buildDefinition": {
                    "buildType": "urn:drillyard:step:v1",
                    "externalParameters": {key: facts[key] for key in facts if key in _ASKED_FOR},
                    "internalParameters": {key: facts[key] for key in facts if key not in _ASKED_FOR},
                    "resolvedDependencies": self._dependencies(),
                },
                "runDetails": {
                    "builder": {
                        "id": "urn:drillyard:builder",
                        "version": {name: value for name, value in versions.items() if value},
                        "builderDependencies": image,
                    },
                    "metadata": {
                        "invocationId": self.run_id or digest_of(facts)[:32],
                        "startedOn": self.started,
                        "finishedOn": self.finished,
                    },
                },
            },
        }

    @classmethod
    def from_statement(cls, payload: bytes, place: str) -> Self:
        """Raises ValueError for anything but one of Drillyard's statements."""
        try:
            statement = json.loads(payload)
            definition = statement["predicate"]["buildDefinition"]
            facts = definition["externalParameters"] | definition["internalParameters"]
            require_known_format(facts["format"], place)
            account = cls.model_validate(facts)
            if (statement["predicateType"], statement["subject"]) == (_PREDICATE_TYPE, account.subjects):
                return account
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError("it is no statement of Drillyard's") from error
        raise ValueError("its subjects are not the files that it describes")

    def _dependencies(self) -> list[dict[str, Any]]:
        digests = {key: match["sha256"] for key in self.follows.values() if (match := KEY.fullmatch(key))}
        if self.plan and self.run_id:
            digests[run_key(self.run_id, "plan")] = self.plan.sha256
        digests |= {key: entry.sha256 for manifest in self.inputs for key, entry in manifest.stored_files.items()}
        digests |= self.source
        if self.base:
            digests |= {f"{self.base.source}@{self.base.revision}/{n}": e.sha256 for n, e in self.base_files.items()}
        return [_resource(name, digest) for name, digest in digests.items()]


def store_statement(store: Store, account: Account) -> str:
    """Signed if a key is configured. Whoever holds the returned key holds the digest of all that went before."""
    envelope = seal(json.dumps(account.as_statement()).encode(), configured_signer())
    key = f"{FOLDER}/{account.step}-{hashlib.sha256(envelope).hexdigest()}.json"
    store.backend.write(key, envelope)
    return key


def _resource(name: str, sha256: str) -> dict[str, Any]:
    return {"name": name, "digest": {"sha256": sha256}}
