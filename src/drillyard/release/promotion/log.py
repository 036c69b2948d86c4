"""The log that says who is champion.

MLflow's aliases have no compare-and-swap, so they only follow a numbered log in the store.
"""

import getpass
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from drillyard.core.errors import DamagedError
from drillyard.core.progress import say
from drillyard.storage.records.promotion import MAX_MOVES, SETTLED_TAG, Move, MoveKind, log_folder
from drillyard.storage.store import Store

if TYPE_CHECKING:
    from drillyard.storage.registry.overview import Overview
    from drillyard.storage.registry.versions import Registry, Version

#: How far this machine's clock may lag behind the registry's.
_CLOCK_SECONDS = 300


def next_move(
    last: Move | None, kind: MoveKind, new: "Version", old: "Version | None", **more: Any
) -> Move:
    """The move after `last`. Unless it is told otherwise, a rollback of it restores `old`."""
    previous = old.number if old else None
    more.setdefault("fallback", previous)
    return Move(
        number=last.number + 1 if last else 1,
        kind=kind,
        version=new.number,
        digest=new.digest,
        previous=previous,
        at=datetime.now(UTC).isoformat(timespec="seconds"),
        by=_actor(),
        follows=last.statement if last else None,
        **more,
    )


def standing(moves: Sequence[Move]) -> list[Move]:
    """The promotions that no rollback has undone, oldest first."""
    promotions: list[Move] = []
    for move in moves:
        if move.kind != "rollback":
            promotions.append(move)
        elif promotions:
            promotions.pop()
    return promotions


def moves_until(moves: Sequence[Move], moment: datetime) -> list[Move]:
    return [move for move in moves if datetime.fromisoformat(move.at) <= moment]


class MoveReader:
    """The numbered moves of one model's champion alias."""

    def __init__(self, store: Store, models: "Registry | Overview", name: str) -> None:
        self._store = store
        self._models = models
        self._name = name
        self._created = models.created_at(name)
        self.folder = log_folder(name, self._created)

    def moves(self) -> list[Move]:
        return list(filter(None, map(self._entry, self._numbers())))

    def last(self) -> Move | None:
        for number in reversed(self._numbers()):
            move = self._entry(number)
            if move:
                return move
        return None

    def _key(self, number: int) -> str:
        return f"{self.folder}/{number:08}.json"

    def _numbers(self) -> range:
        """The numbers of all entries. The registry remembers how many there were, lost or not."""
        keys = self._store.backend.keys(self.folder)
        names = [key.rpartition("/")[2].removesuffix(".json") for key in keys]
        names.append(self._models.model_tag(self._name, SETTLED_TAG) or "")
        numbers = [int(name) for name in names if name.isdecimal() and int(name) < MAX_MOVES]
        return range(1, 1 + max(numbers, default=0))

    def _entry(self, number: int) -> Move | None:
        """One entry of the log. A damaged or lost one is restored from its statement."""
        key = self._key(number)
        try:
            move = self._store.read(Move, key)
        except DamagedError:
            move = self._restore(number, "damaged")
            if move is None:
                raise DamagedError(
                    f"{self._store.backend.locate(key)} is damaged, and no statement tells what "
                    "it held. Restore it from a backup."
                ) from None
        return move or self._restore(number, "missing")

    def _restore(self, number: int, condition: str) -> Move | None:
        move = self._attested_winner(number)
        if move:
            key = self._key(number)
            self._store.backend.write(key, move.encode())
            place = self._store.backend.locate(key)
            say(f"  {place} was {condition}, and has been restored from its statement.")
        return move

    @cached_property
    def _attested_moves(self) -> list[Move]:
        """Every move of this model that has an intact statement."""
        # Signatures' libraries are slow to import, and only a damaged log needs them.
        from drillyard.release.lineage.lookup import intact_statement, statement_keys

        moves = []
        for key in statement_keys(self._store.backend, "move"):
            statement = intact_statement(self._store.backend, key)
            if statement and statement.move and statement.model == self._name:
                moves.append(statement.move.model_copy(update={"statement": key}))
        return moves

    def _attested_winner(self, number: int) -> Move | None:
        """The move that took this number. Those that lost the race for it have statements too."""
        moves = self._attested_moves
        rivals = [move for move in moves if move.number == number and self._is_registered(move)]
        if len(rivals) == 1:
            return rivals[0]
        followed = {move.follows for move in moves}
        winners = [move for move in rivals if move.statement in followed]
        if not winners:
            champion = self._models.aliases(self._name).get("champion")
            winners = [move for move in rivals if move.version == champion]
        return max(winners, key=lambda move: move.at, default=None)

    def _is_registered(self, move: Move) -> bool:
        """Whether a move is about this model, and not an earlier one of the same name."""
        moved_at = datetime.fromisoformat(move.at).timestamp()
        if moved_at + _CLOCK_SECONDS <= self._created / 1000:
            return False
        version = self._models.version(self._name, move.version)
        return version is None or version.digest == move.digest


class PromotionLog(MoveReader):
    """The same log, which moves are added to and the aliases follow."""

    def __init__(self, store: Store, registry: "Registry", name: str) -> None:
        super().__init__(store, registry, name)
        self._registry = registry

    def append(self, move: Move) -> bool:
        """Adds a move to the log. It returns False if another move took that number first."""
        return self._store.backend.create(self._key(move.number), move.encode())

    def settle(self) -> tuple[Move | None, "Version | None"]:
        """Brings the aliases in line with the log. Returns its last move, and the champion."""
        while True:
            last = self.last()
            champion = self._set_aliases(last)
            # A slow writer may just have set the alias back to an older move's version.
            if self.last() == last:
                return last, champion

    def _set_aliases(self, last: Move | None) -> "Version | None":
        """Points the aliases where the last move says, and returns the champion."""
        registry = self._registry
        name = self._name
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
                say(
                    "  The champion alias disagreed with the promotion log; "
                    f"it is back on version {last.version}."
                )
        if not settled:
            registry.tag_model(name, SETTLED_TAG, str(last.number))
        return champion


def _actor() -> str:
    """Who is making a move."""
    named = os.environ.get("DRILLYARD_ACTOR")
    if named:
        return named
    kubeflow_run = os.environ.get("DRILLYARD_KUBEFLOW_RUN_ID")
    if kubeflow_run:
        return f"Kubeflow run {kubeflow_run}"
    with suppress(KeyError, OSError):  # A container's user id may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return f"unknown@{socket.gethostname()}"
