"""Whether what a statement's files claim follows from the files themselves. No stored code runs."""

from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any

from pydantic_core import to_jsonable_python

from drillyard.lineage.inspector import Inspector
from drillyard.lineage.statements import PARENT, VERSION, Account
from drillyard.recipe.promote import PromoteSettings
from drillyard.stats.gate import Comparison
from drillyard.steps.contest import CONFIRMATION, REGRESSION
from drillyard.steps.evidence import EVIDENCE, Evidence, all_passed, judge
from drillyard.steps.promote import DECISION, Decision
from drillyard.steps.publish import MODEL
from drillyard.steps.scenarios import EPISODES, HELDOUT, TRAIN, VALIDATION
from drillyard.steps.scoreboard import PLAYED, SCORES, AllPlays, Scoreboard, differences_of, score_of
from drillyard.steps.train import WEIGHTS
from drillyard.store import Manifest


class Rechecks:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._trained: dict[str, frozenset[str]] = {}

    def check(self, key: str, account: Account) -> None:
        match account.step:
            case "scenarios":
                self._separate(account, account.results[0], (HELDOUT, EPISODES))
            case "train":
                self._continues(key, account)
            case "evaluate" | "publish":
                self._scores(account)
            case "register":
                self._made_from_its_inputs(key, account)
            case "promote":
                decision = self._inspector.load(Decision, account.results[0], DECISION)
                if decision.evidence:
                    place = self._locate(account.results[0], DECISION)
                    won = decision.promoted or decision.awaits_approval
                    self._verdict(account, account.results[1], decision.comparisons, won, place)
            case "move" if account.move and account.move.kind == "promote":
                self._verdict(account, account.results[0], account.move.comparisons, True, self._inspector.locate(key))

    def trained_on(self, account: Account) -> Iterator[tuple[Account, frozenset[str]]]:
        """The scenarios step of its run and of each ancestor's, with the episodes that were trained or validated on."""
        while True:
            scenarios = account if account.step == "scenarios" else self._inspector.linked(account, "scenarios")
            sets = scenarios.results[0]
            if sets.folder not in self._trained:
                drawn = (self._inspector.episodes(sets, name).values() for name in (TRAIN, VALIDATION))
                self._trained[sets.folder] = frozenset().union(*drawn)
            yield scenarios, self._trained[sets.folder]
            if PARENT not in account.follows:
                return
            account = self._inspector.linked(account, PARENT)

    def _separate(self, account: Account, manifest: Manifest, names: tuple[str, ...]) -> None:
        tested = {name: set(self._inspector.episodes(manifest, name).values()) for name in names}
        for scenarios, trained in self.trained_on(account):
            # Another environment may give the same names to other episodes.
            for name in names if scenarios.env_name == account.env_name else ():
                if shared := tested[name] & trained:
                    self._inspector.fault(
                        "separation",
                        f"{self._locate(manifest, name)} holds {len(shared)} episodes, such as {min(shared)}, "
                        f"that run {scenarios.run_id} trained or validated on.",
                    )

    def _continues(self, key: str, train: Account) -> None:
        if train.parent is None:
            return
        parent = self._inspector.linked(train, PARENT)
        merge = self._inspector.linked(parent, "publish").results[1]
        weights = self._inspector.linked(parent, "train").results[0].digest_under(WEIGHTS)
        if (merge.digest_under(MODEL), weights) != (train.parent.digest, train.parent.train.digest_under(WEIGHTS)):
            message = (
                f"{self._inspector.locate(key)} continues from other weights than version {train.parent.version}'s."
            )
            self._inspector.fault("chain", message)

    def _made_from_its_inputs(self, key: str, register: Account) -> None:
        train, merge = self._inspector.linked(register, "train"), self._inspector.linked(register, "publish").results[1]
        registered = {name: entry for name, entry in register.files.items() if name.startswith(f"{MODEL}/")}
        made_from = {
            "weights": train.results[0].digest_under(WEIGHTS),
            "base": train.base and train.base.revision,
            "adapter": train.base and train.base.adapter and train.base.adapter.revision,
        }
        if registered != merge.under(MODEL) or any(merge.inputs.get(name) != made_from[name] for name in made_from):
            self._inspector.fault(
                "chain", f"{self._inspector.locate(key)} registers a model that its run did not make."
            )

    def _scores(self, account: Account) -> None:
        inspector, result = self._inspector, account.results[0]
        board, plays = inspector.load(Scoreboard, result, SCORES), inspector.load(AllPlays, result, PLAYED)
        sets = inspector.linked(account, "scenarios").results[0]
        for name, played, scores, leads in (
            (HELDOUT, plays.heldout, board.heldout, board.differences),
            (EPISODES, plays.episodes, board.episodes, board.episode_differences),
        ):
            drawn = inspector.episodes(sets, name).keys()
            if any(one.returns.keys() != drawn for one in played.values()):
                inspector.fault("scores", f"{self._locate(result, PLAYED)} is not a play of every scenario in {name}.")
                continue
            episodes = [episode for one in played.values() for episode in one.episodes]
            if not all(_alike(e.total, sum(e.parts.values()) if e.parts else None) for e in episodes):
                inspector.fault("scores", f"A return in {self._locate(result, PLAYED)} is not the sum of its parts.")
            again = {player: score_of(one.episodes) for player, one in played.items()}
            if not _alike(*to_jsonable_python([[scores, leads], [again, differences_of(board.subject, played)]])):
                inspector.fault("scores", f"{self._locate(result, SCORES)} does not follow from the stored episodes.")

    def _verdict(self, account: Account, gate: Manifest, recorded: list[Comparison], won: bool, place: str) -> None:
        inspector = self._inspector
        evidence = inspector.load(Evidence, gate, EVIDENCE)
        sets = inspector.linked(account, "scenarios").results[0]
        heldout, fresh = inspector.episodes(sets, HELDOUT), inspector.episodes(gate, CONFIRMATION)
        merge = inspector.linked(inspector.linked(account, VERSION), "publish").results[1]
        drawn = (heldout, inspector.episodes(sets, EPISODES), inspector.episodes(gate, REGRESSION), fresh)
        played = (evidence.heldout, evidence.episodes, evidence.regression, evidence.confirmation)
        if (
            evidence.settings != PromoteSettings.model_validate((account.recipe or {})["promote"])
            or gate.inputs["candidate"] != merge.digest_under(MODEL)
            or set(heldout.values()) & set(fresh.values())
            or any(e.scenario not in ids for ids, p in zip(drawn, played, strict=True) for es in p.values() for e in es)
        ):
            message = "is not about this model, its recipe's settings and its stored, separate scenario sets"
            inspector.fault("decision", f"{self._locate(gate, EVIDENCE)} {message}.")
        comparisons = judge(evidence)
        # The wording is left out, since a later release may change it.
        figures = [[c.model_dump(exclude={"reason"}) for c in side] for side in (recorded, comparisons)]
        if not _alike(*figures) or won != all_passed(comparisons):
            inspector.fault("decision", f"The decision in {place} does not follow from the stored episodes.")
        self._separate(account, gate, (REGRESSION, CONFIRMATION))

    def _locate(self, manifest: Manifest, name: str) -> str:
        return self._inspector.locate(f"{manifest.folder}/{name}")


def _alike(left: Any, right: Any) -> bool:
    """Equal, up to the rounding of another machine."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_alike(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_alike, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return isclose(left, right, rel_tol=1e-7, abs_tol=1e-9)
    return left == right
