"""Step 6: move `champion` only on evidence. Plays are reused; the decision never is."""

from collections.abc import Set
from typing import TYPE_CHECKING, Any, Protocol

from drillyard.registry.promotions import Move, PromotionLog
from drillyard.rollout.records import read_lines
from drillyard.stats.gate import Comparison
from drillyard.steps.contest import Contest
from drillyard.steps.context import Context
from drillyard.steps.evidence import all_passed, judge
from drillyard.steps.publish import MODEL, merged_model
from drillyard.steps.scoreboard import read_scoreboard
from drillyard.steps.stall import diagnose
from drillyard.steps.train import SUMMARY, TrainingSummary
from drillyard.store import Manifest
from drillyard.store.manifest import Record
from drillyard.store.store import key_for
from drillyard.training.journal import METRICS_FILE

if TYPE_CHECKING:
    from drillyard.registry.versions import Version

DECISION = "decision.json"


class Decision(Record):
    model_uri: str
    #: This run made the version champion.
    promoted: bool
    #: The champion after the decision.
    champion_uri: str | None
    reasons: list[str]
    comparisons: list[Comparison] = []
    #: It passed the gate, and the recipe leaves the move to a person.
    awaits_approval: bool = False
    #: The episodes that the comparisons follow from.
    evidence: Manifest | None = None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"format", "evidence"})


class Notary(Protocol):
    """What the gate needs from lineage."""

    def faults(self, version: "Version") -> list[str]:
        """What an audit of the version, and of this run's evidence for it, finds wrong."""

    def trained_on(self, version: "Version") -> Set[str]:
        """The episodes that it or an ancestor was trained on."""

    def attest(self, move: Move, version: "Version", evidence: Manifest) -> Move:
        """Store a statement about the move, and return the move with its key."""


def promote(
    context: Context,
    scenarios: Manifest,
    check: Manifest,
    publish: Manifest,
    *,
    notary: Notary,
    asked: bool,
    train: Manifest | None = None,
) -> Manifest:
    """`asked` means that a person wants this version judged. With `train`, a refusal says where learning stalled."""
    merge = merged_model(context.store, publish)
    context.store.on_use(merge.kind, merge.key)
    decision = _decide(context, scenarios, check, merge, notary, asked)
    if (
        train
        and decision.comparisons
        and not all_passed(decision.comparisons)
        and (stall := _stall(context, train, publish))
    ):
        decision = decision.model_copy(update={"reasons": [*decision.reasons, stall]})
    inputs = {"run": context.plan.run_id, "decision": decision.model_dump(mode="json")}
    with context.store.scratch() as folder:
        (folder / DECISION).write_bytes(decision.encode())
        return context.store.save("promote", key_for(inputs), {"run": context.plan.run_id}, folder)


def _decide(
    context: Context, scenarios: Manifest, check: Manifest, merge: Manifest, notary: Notary, asked: bool
) -> Decision:
    registry, recipe, run_id = context.workspace.registry, context.recipe, context.plan.run_id
    candidate = registry.require_digest(recipe.name, merge.digest_under(MODEL))
    log = PromotionLog(context.store, registry, recipe.name)
    faults = None

    def decided(champion: "Version | None", reasons: list[str], promoted: bool = False, **more: Any) -> Decision:
        champion_uri = champion.uri if champion else None
        return Decision(model_uri=candidate.uri, promoted=promoted, champion_uri=champion_uri, reasons=reasons, **more)

    # Losing the race for the log's next entry means that there is a new champion to be measured against.
    while True:
        last, champion = log.settle()
        if champion and champion.number == candidate.number:
            if last and last.run_id == run_id and last.version == candidate.number:
                # A retry finds the move that its first attempt made.
                return decided(champion, last.reasons, True, comparisons=last.comparisons)
            return decided(champion, [f"{candidate.uri} is the champion already."])
        if not asked and (rollback := _rollback_of(log, candidate)):
            advice = f"Only `drillyard promote {candidate.uri}` puts it before the gate again."
            return decided(champion, [f"{rollback.by} rolled this version back at {rollback.at}. {advice}"])
        if faults := notary.faults(candidate) if faults is None else faults:
            return decided(champion, [f"It fails its audit: {fault}" for fault in faults])
        seen = {*notary.trained_on(candidate), *(notary.trained_on(champion) if champion else ())}
        anchors = last.anchors if last else {}
        result = Contest(context, scenarios, check, merge, candidate, champion, anchors, seen).play()
        comparisons = judge(result.evidence)
        reasons = [comparison.reason for comparison in comparisons]
        grounds: dict[str, Any] = {"comparisons": comparisons, "evidence": result.manifest}
        if not all_passed(comparisons):
            return decided(champion, reasons, **grounds)
        if not (asked or recipe.promote.automatic):
            advice = f"It passed, and promote.automatic is off: `drillyard promote {candidate.uri}` moves the alias."
            return decided(champion, [*reasons, advice], awaits_approval=True, **grounds)
        facts = {"run_id": run_id, "reasons": reasons, "comparisons": comparisons, "anchors": result.anchors}
        move = Move.after(last, "promote", candidate, champion, **facts)
        if log.append(notary.attest(move, candidate, result.manifest)):
            return decided(log.settle()[1], reasons, True, **grounds)


def _stall(context: Context, train: Manifest, publish: Manifest) -> str | None:
    store = context.store
    steps, losses = (
        read_lines(store.open(train, METRICS_FILE)),
        store.load(TrainingSummary, train, SUMMARY).warm_start_losses,
    )
    return diagnose(read_scoreboard(store, publish), steps, losses, context.recipe.train)


def _rollback_of(log: PromotionLog, version: "Version") -> Move | None:
    return next((move for move in log.moves() if move.kind == "rollback" and move.previous == version.number), None)
