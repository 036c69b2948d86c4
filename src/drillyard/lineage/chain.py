"""Walking from a statement back to the base model, hashing every file on the way."""

from collections.abc import Iterable

from drillyard.lineage.inspector import Inspector, UnreadableError
from drillyard.lineage.rechecks import Rechecks
from drillyard.lineage.signing import TRUSTED_KEYS
from drillyard.lineage.statements import PARENT, VERSION, Account, run_key
from drillyard.registry.promotions import Move
from drillyard.store import Manifest
from drillyard.store.manifest import digest_files

#: The results that clean-up may take weights from.
WEIGHT_KINDS = ("train", "merge")


def holds_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def copied_to_mlflow(manifest: Manifest) -> list[str]:
    """Weights are in subfolders, and scenario sets can be large; both stay in the store."""
    return [name for name in manifest.files if "/" not in name and not name.endswith(".parquet")]


class Chain:
    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.rechecks = Rechecks(inspector)
        #: For each statement that was reached, whether all about it is in order.
        self.sound: dict[str, bool] = {}
        self._intact: set[bytes] = set()

    def walk(self, heads: Iterable[str]) -> None:
        """A generation at a time, since a nightly line can be longer than Python's stack is deep."""
        generation, inherited = list(heads), False
        while generation:
            parents: list[str] = []
            while generation:
                if (key := generation.pop()) not in self.sound:
                    for name, link in self._visit(key, inherited).items():
                        (parents if name == PARENT else generation).append(link)
            generation, inherited = parents, True

    def check_version(self) -> None:
        """That the registry holds exactly what the chain's head says."""
        inspector, entry = self.inspector, self.inspector.source.entry
        if entry.statement is None:
            inspector.fault("statement", f"{entry.uri} names no statement: Drillyard did not register it.")
            return
        self.walk([entry.statement])
        if (head := inspector.account(entry.statement)) is None:
            return
        faults = inspector.faults_met
        model = {name.removeprefix("model"): file for name, file in head.files.items() if name.startswith("model/")}
        claimed = (head.step, head.model, head.run_id, digest_files(model))
        if claimed != ("register", entry.name, entry.run_id, entry.digest):
            inspector.fault("statement", f"{inspector.locate(entry.statement)} is not about {entry.uri}.")
        expected = {f"version/{name}": file for name, file in head.files.items()}
        present = inspector.source.places("version")
        for place, file in expected.items():
            if place in present or not (entry.weights_removed and holds_weights(place)):
                inspector.verify(place, file)
        for place in present:
            if place not in expected:
                inspector.fault("file", f"{inspector.source.locate(place)} was added to the model.")
        for step, key in head.follows.items():
            if step != PARENT and (account := inspector.account(key)):
                for result in account.results[:1]:
                    for name in copied_to_mlflow(result):
                        inspector.verify(f"run/{step}/{name}", result.files[name])
        self.sound[entry.statement] &= inspector.faults_met == faults

    def check_decisions(self, moves: Iterable[Move]) -> list[str]:
        """The gate's latest decision on the version, and the moves that made it champion. Returns their keys."""
        inspector, entry = self.inspector, self.inspector.source.entry
        keys = [key for key in (entry.decision, *(m.statement for m in moves if m.version == entry.number)) if key]
        self.walk(keys)
        for key in keys:
            if (account := inspector.account(key)) and account.follows.get(VERSION) != entry.statement:
                inspector.fault("decision", f"{inspector.locate(key)} is about another chain than that of {entry.uri}.")
        return keys

    def check_signature(self, key: str, *, strict: bool) -> None:
        inspector, envelope = self.inspector, self.inspector.envelopes[key]
        if not inspector.trust.keys:
            unchecked = (
                f"Signatures were not checked: name the public keys that you trust with --key or {TRUSTED_KEYS}."
            )
            unsigned = "Unsigned statements show that files agree, but whoever may write could have rewritten them all."
            inspector.warn("signature", unchecked if envelope.signed else unsigned)
        elif envelope.signer is None:
            fault = "has no valid signature by a trusted key" if envelope.signed else "is not signed"
            (inspector.fault if strict else inspector.warn)("signature", f"{inspector.locate(key)} {fault}.")

    def _visit(self, key: str, inherited: bool) -> dict[str, str]:
        inspector = self.inspector
        faults, self.sound[key] = inspector.faults_met, False
        if (account := inspector.account(key)) is None:
            return {}
        # A line may be older than the signing key. Only an auditor's own list of keys binds its ancestors.
        self.check_signature(key, strict=inspector.trust.listed or not inherited)
        self._check_files(account, pruned=not inherited and bool(inspector.source.entry.weights_removed))
        self._note_limits(account)
        try:
            self.rechecks.check(key, account)
        except UnreadableError:
            pass
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"{inspector.locate(key)} and its files do not fit together ({type(error).__name__})."
            inspector.fault("statement", message)
        self.sound[key] = inspector.faults_met == faults
        return account.follows

    def _check_files(self, account: Account, *, pruned: bool) -> None:
        inspector = self.inspector
        if account.plan and account.run_id:
            inspector.verify(f"store/{run_key(account.run_id, 'plan')}", account.plan)
        for manifest in (*account.inputs, *account.results):
            # Runs share results, and a long line would ask the store about the same ones again and again.
            if (identity := manifest.timeless().encode()) not in self._intact:
                faults = inspector.faults_met
                self._check_result(manifest, gone=pruned and manifest.kind in WEIGHT_KINDS)
                if inspector.faults_met == faults and not pruned:
                    self._intact.add(identity)
        if (base := account.base) and not base.archive:
            if inspector.source.reach(base):
                for name, file in account.base_files.items():
                    inspector.verify(f"base/{base.revision}/{name}", file)
            else:
                inspector.warn(
                    "unverified", f"The base model {base.source} is out of reach, so it was not hashed again."
                )

    def _check_result(self, manifest: Manifest, *, gone: bool) -> None:
        """`gone` means that clean-up has taken its weights, and its manifest with them."""
        inspector = self.inspector
        expected = {f"store/{key}": file for key, file in manifest.stored_files.items()}
        for place, file in expected.items():
            if not (gone and holds_weights(place)):
                inspector.verify(place, file)
        for place in inspector.source.places(f"store/{manifest.folder}"):
            if place not in expected:
                inspector.fault("file", f"{inspector.source.locate(place)} was added to a finished result.")
        stored = None if gone else inspector.unpinned(Manifest, manifest.own_key)
        if stored and stored.timeless() != manifest.timeless():
            inspector.fault("file", f"{inspector.locate(manifest.own_key)} has changed.")

    def _note_limits(self, account: Account) -> None:
        if account.remote:
            message = f"The environment {account.env_name} is remote or cannot be replayed, and nothing here pins it."
            self.inspector.warn("unverified", message)
        for finding, reason in account.waivers.items():
            self.inspector.warn("waiver", f"The recipe waived the reward check's {finding}: {reason}")
