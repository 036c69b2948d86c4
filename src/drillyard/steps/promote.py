"""Step 6: move `champion` only on evidence. The decision is never reused."""

from typing import TYPE_CHECKING

from drillyard.registry.promotions import Move, PromotionLog
from drillyard.stats.gate import Comparison, compare_with_rivals
from drillyard.steps.context import Context
from drillyard.steps.players import ModelPlayer
from drillyard.steps.publish import MODEL, merged_model
from drillyard.steps.scenarios import HELDOUT, read_scenarios
from drillyard.steps.scoreboard import read_plays
from drillyard.store import Manifest
from drillyard.store.manifest import Record
from drillyard.store.store import key_for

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


def promote(context: Context, scenarios: Manifest, publish: Manifest) -> Manifest:
    decision = _decide(context, scenarios, publish)
    inputs = {"run": context.plan.run_id, "decision": decision.model_dump(mode="json")}
    with context.store.scratch() as folder:
        (folder / DECISION).write_bytes(decision.encode())
        return context.store.save("promote", key_for(inputs), {"run": context.plan.run_id}, folder)


def version_player(context: Context, name: str, version: "Version") -> ModelPlayer:
    registry = context.workspace.registry
    return ModelPlayer(context, name, version.digest, lambda: (registry.model_folder(version), None))


def _decide(context: Context, scenarios: Manifest, publish: Manifest) -> Decision:
    registry, name = context.workspace.registry, context.recipe.name
    candidate = registry.require_digest(name, merged_model(context.store, publish).digest_under(MODEL))
    log = PromotionLog(context.store, registry, name)
    # Losing the race for the log's next entry means that there is a new champion to be measured against.
    while True:
        last, champion = log.settle()
        if champion and champion.number == candidate.number:
            # A retry finds the move that its first attempt made.
            ours = last is not None and last.run_id == context.plan.run_id and last.version == candidate.number
            return Decision(
                model_uri=candidate.uri,
                promoted=ours,
                champion_uri=candidate.uri,
                reasons=last.reasons if ours and last else [f"{candidate.uri} is the champion already."],
                comparisons=last.comparisons if ours and last else [],
            )
        comparisons = _compare(context, scenarios, publish, champion)
        reasons = [comparison.reason for comparison in comparisons]
        if not all(comparison.passed for comparison in comparisons):
            return Decision(
                model_uri=candidate.uri,
                promoted=False,
                champion_uri=champion.uri if champion else None,
                reasons=reasons,
                comparisons=comparisons,
            )
        context.store.computed += log.append(Move.after(last, candidate, champion, context.plan.run_id, comparisons))


def _compare(context: Context, scenarios: Manifest, publish: Manifest, champion: "Version | None") -> list[Comparison]:
    plays = read_plays(context.store, publish).heldout
    if champion:
        player = version_player(context, "champion", champion)
        heldout = read_scenarios(context.store, scenarios, HELDOUT)
        rivals = {f"the champion (version {champion.number})": player.plays(heldout).returns}
        player.release()
    else:
        rivals = {"the base model": plays["base"].returns}
    if "blind" in plays:
        rivals["the best blind policy"] = plays["blind"].returns
    return compare_with_rivals(plays["merged"].returns, rivals, **context.recipe.promote.model_dump())
