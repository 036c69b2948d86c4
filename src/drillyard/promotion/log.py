"""Who is champion. MLflow's aliases have no compare-and-swap, so the truth is a numbered log in the store."""

import getpass
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from drillyard.progress import say
from drillyard.records.promotion import SETTLED_TAG, Move, MoveKind, log_folder
from drillyard.store import Store

if TYPE_CHECKING:
    from drillyard.registry.versions import Registry, Version


def next_move(last: Move | None, kind: MoveKind, new: "Version", old: "Version | None", **more: Any) -> Move:
    previous = old.number if old else None
    return Move(
        number=last.number + 1 if last else 1,
        kind=kind,
        version=new.number,
        digest=new.digest,
        previous=previous,
        at=datetime.now(UTC).isoformat(timespec="seconds"),
        by=_actor(),
        follows=last.statement if last else None,
        **{"fallback": previous} | more,
    )


def standing(moves: Sequence[Move]) -> list[Move]:
    """The promotions that no rollback has undone, oldest first."""
    line: list[Move] = []
    for move in moves:
        line = line[:-1] if move.kind == "rollback" else [*line, move]
    return line


def moves_until(moves: Sequence[Move], moment: datetime) -> list[Move]:
    return [move for move in moves if datetime.fromisoformat(move.at) <= moment]


class PromotionLog:
    def __init__(self, store: Store, registry: "Registry", name: str) -> None:
        self._store = store
        self._registry = registry
        self._name = name
        self.folder = log_folder(name, registry.created_at(name))

    def moves(self) -> list[Move]:
        return [move for key in self._store.backend.keys(self.folder) if (move := self._store.read(Move, key))]

    def last(self) -> Move | None:
        keys = self._store.backend.keys(self.folder)
        return self._store.read(Move, keys[-1]) if keys else None

    def append(self, move: Move) -> bool:
        """False if another move took that number first."""
        return self._store.backend.create(f"{self.folder}/{move.number:08}.json", move.encode())

    def settle(self) -> tuple[Move | None, "Version | None"]:
        """Bring the aliases in line with the log. Returns its last move, and the champion."""
        while True:
            last = self.last()
            champion = self._follow(last)
            # A slow writer may just have set the alias back to an older move's version.
            if self.last() == last:
                return last, champion

    def _follow(self, last: Move | None) -> "Version | None":
        registry, name = self._registry, self._name
        settled = last is not None and registry.model_tag(name, SETTLED_TAG) == str(last.number)
        aliases = registry.aliases(name)
        champion = registry.version(name, last.version) if last else None
        if last is None or champion is None:
            # With no usable log, a champion that a person named still has to be beaten.
            return registry.version(name, aliases["champion"]) if "champion" in aliases else None
        if last.fallback and registry.version(name, last.fallback):
            if aliases.get("previous") != last.fallback:
                registry.set_alias(name, "previous", last.fallback)
        elif "previous" in aliases:
            registry.remove_alias(name, "previous")
        if aliases.get("champion") != last.version:
            registry.set_alias(name, "champion", last.version)
            if settled:
                say(f"  The champion alias disagreed with the promotion log; it is back on version {last.version}.")
        if not settled:
            registry.tag_model(name, SETTLED_TAG, str(last.number))
        return champion


def _actor() -> str:
    if named := os.environ.get("DRILLYARD_ACTOR"):
        return named
    if kubeflow_run := os.environ.get("DRILLYARD_KUBEFLOW_RUN_ID"):
        return f"Kubeflow run {kubeflow_run}"
    with suppress(KeyError, OSError):  # A container's user id may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return f"unknown@{socket.gethostname()}"
