"""Step 6: move `champion` only on evidence. Plays are reused; the decision never is."""

from typing import TYPE_CHECKING

from drillyard.pipeline.step import Earlier, StepResult
from drillyard.release.context.run import Context
from drillyard.release.explanation.records import RunRecords
from drillyard.release.explanation.verdict import verdict_of
from drillyard.release.promotion.decide import decide
from drillyard.serving.hub_champion import push_champion
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest
from drillyard.storage.records.plan import StepRecord
from drillyard.storage.records.promotion import DECISION, DECISION_TAG, Decision
from drillyard.storage.records.provenance import VERSION
from drillyard.storage.records.steps import Step
from drillyard.storage.registry.descriptions import describe_verdict
from drillyard.storage.results import merged_model
from drillyard.storage.store import Store, key_for

if TYPE_CHECKING:
    from drillyard.storage.registry.tracking import Tracker


def step(context: Context, earlier: Earlier) -> StepResult:
    store = context.store
    registry = context.workspace.registry
    merge = merged_model(store, earlier[Step.PUBLISH].manifest)
    store.leases.mark(merge.kind, merge.key)
    decision = decide(context, earlier, merge)
    records = RunRecords(store, context.plan.run_id, decision)
    decision = decision.model_copy(update={"explanation": verdict_of(records, context.invocation)})
    manifest = _save(store, context.plan.run_id, decision)
    version = registry.resolve(decision.model_uri)
    is_champion = decision.champion_uri == version.uri

    def tag_version(statement: str) -> None:
        if decision.evidence:
            registry.tag_version(version, DECISION_TAG, statement)
        # Finding that a version is the champion already is no new verdict on it.
        if decision.promoted or not is_champion:
            describe_verdict(registry.connection, version, decision)

    def push_to_hub(tracker: "Tracker", record: StepRecord) -> None:
        # `drillyard promote` pushes by itself, once it has announced the move.
        if not is_champion or context.on_request:
            return
        url = push_champion(context.workspace, version, context.recipe.publish)
        if url:
            tracker.set_tags({"drillyard.hub_commit": url})

    return StepResult(
        manifest,
        {"promote/promoted": decision.promoted},
        further_results=[decision.evidence] if decision.evidence else [],
        links={VERSION: version.statement},
        acted=decision.promoted,
        on_attested=tag_version,
        on_recorded=push_to_hub,
    )


def _save(store: Store, run_id: str, decision: Decision) -> Manifest:
    inputs = {"run": run_id}
    key = key_for(inputs | {"decision": decision.model_dump(mode="json")})
    with store.scratch() as folder:
        (folder / DECISION).write_bytes(decision.encode())
        return store.save(Kind.PROMOTE, key, inputs, folder)
