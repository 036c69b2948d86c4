"""A version's recorded facts, read through their digests, for commands that describe it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from drillyard.errors import InputError, RefusalError
from drillyard.lineage.audit import audit
from drillyard.lineage.inspector import Inspector, Stored, UnreadableError
from drillyard.lineage.signing import Trust
from drillyard.lineage.sources import LiveSource
from drillyard.lineage.statements import PARENT, Account
from drillyard.steps.context import Workspace

if TYPE_CHECKING:
    from drillyard.registry.versions import Version


@dataclass(frozen=True)
class Dossier:
    version: "Version"
    steps: dict[str, Account]
    _inspector: Inspector

    @classmethod
    def of(cls, workspace: Workspace, version: "Version") -> Self:
        if version.statement is None:
            raise InputError(f"Drillyard did not register {version.uri}, so it has no record of it.")
        inspector = Inspector(LiveSource(workspace, version), Trust())
        with _intact(inspector):
            if (head := inspector.account(version.statement)) is None:
                raise UnreadableError
            steps = {name: inspector.linked(head, name) for name in head.follows if name != PARENT}
        return cls(version, steps | {"register": head}, inspector)

    def load(self, record: type[Stored], step: str, name: str) -> Stored:
        with _intact(self._inspector):
            return self._inspector.load(record, self.steps[step].results[0], name)

    def scenarios(self, name: str) -> dict[str, str]:
        """The episode of each scenario in one of its sets."""
        with _intact(self._inspector):
            return self._inspector.episodes(self.steps["scenarios"].results[0], name)


def audited_dossier(workspace: Workspace, model_uri: str, trust: Trust) -> Dossier:
    version = workspace.registry.resolve(model_uri)
    audit(LiveSource(workspace, version), trust).require_passed()
    return Dossier.of(workspace, version)


@contextmanager
def _intact(inspector: Inspector) -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise RefusalError(f"{inspector.source.entry.uri} fails its audit: {' '.join(inspector.errors)}") from None
