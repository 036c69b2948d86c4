"""Who is champion. MLflow's aliases have no compare-and-swap, so the truth is a numbered log in the store."""

import getpass
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from drillyard.progress import say
from drillyard.stats.gate import Comparison
from drillyard.store import Store
from drillyard.store.manifest import Record

if TYPE_CHECKING:
    from drillyard.registry.versions import Registry, Version


class Move(Record):
    number: int
    version: int
    digest: str
    previous: int | None
    at: str
    by: str
    run_id: str
    reasons: list[str]
    comparisons: list[Comparison]

    @classmethod
    def after(
        cls, last: "Move | None", new: "Version", old: "Version | None", run_id: str, comparisons: list[Comparison]
    ) -> Self:
        return cls(
            number=last.number + 1 if last else 1,
            version=new.number,
            digest=new.digest,
            previous=old.number if old else None,
            at=datetime.now(UTC).isoformat(timespec="seconds"),
            by=_user(),
            run_id=run_id,
            reasons=[comparison.reason for comparison in comparisons],
            comparisons=comparisons,
        )


class PromotionLog:
    def __init__(self, store: Store, registry: "Registry", name: str) -> None:
        self._store = store
        self._registry = registry
        self._name = name
        # Version numbers mean nothing in another registry, or after the model is deleted and made again.
        self._folder = f"promotions/{name}/{registry.created_at(name)}"

    def last(self) -> Move | None:
        keys = self._store.backend.keys(self._folder)
        return self._store.read(Move, keys[-1]) if keys else None

    def append(self, move: Move) -> bool:
        """False if another move took that number first."""
        return self._store.backend.create(f"{self._folder}/{move.number:08}.json", move.encode())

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
        aliases = registry.aliases(name)
        champion = registry.version(name, last.version) if last else None
        if last is None or champion is None:
            # With no usable log, a champion that a person named still has to be beaten.
            return registry.version(name, aliases["champion"]) if "champion" in aliases else None
        if aliases.get("champion") not in (last.version, last.previous):
            say(f"  The champion alias disagreed with the promotion log; it is back on version {last.version}.")
        if last.previous and aliases.get("previous") != last.previous and registry.version(name, last.previous):
            registry.set_alias(name, "previous", last.previous)
        if aliases.get("champion") != last.version:
            registry.set_alias(name, "champion", last.version)
        return champion


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user id may have no name.
        return getpass.getuser()
    return "unknown"
