"""Step 5: merge, confirm that the saved model plays like the adapter, and register it."""

from pathlib import Path
from typing import TYPE_CHECKING

from drillyard.context import code
from drillyard.context.run import Context
from drillyard.evaluation.fidelity import measure_fidelity
from drillyard.evaluation.players import ModelPlayer, base_player, standard_players, trained_player
from drillyard.evaluation.scoreboard import score_metrics, scoreboard_inputs, write_scoreboard
from drillyard.lineage.attestor import Attestor
from drillyard.pipeline.step import Earlier, StepResult
from drillyard.progress import say
from drillyard.records.decoding import DECODING, ServedDecoding
from drillyard.records.kinds import Kind
from drillyard.records.manifest import Manifest
from drillyard.records.merge import FIDELITY, MERGE, MODEL, ROUNDING, Fidelity, Rounding
from drillyard.records.plan import StepRecord
from drillyard.records.scenarios import HELDOUT
from drillyard.records.steps import Step
from drillyard.records.training import WEIGHTS
from drillyard.serving.hub_push import push_version
from drillyard.serving.packaging import write_wrapper
from drillyard.store.results import merged_model, read_scenarios, read_scoreboard

if TYPE_CHECKING:
    from drillyard.registry.tracking import Tracker


def step(context: Context, earlier: Earlier) -> StepResult:
    store, workspace, settings = context.store, context.workspace, context.recipe.publish
    manifest = publish(context, *(earlier[name].manifest for name in (Step.SCENARIOS, Step.CHECK, Step.TRAIN)))
    merge, fidelity = merged_model(store, manifest), store.load(Fidelity, manifest, FIDELITY)

    def register(statement: str) -> str:
        if fidelity.rounding_share is not None:
            say(f"  Rounding to 16 bits added an error of {fidelity.rounding_share:.0%} of the update.")
        fidelity.require_faithful()
        return workspace.registry.register(
            context.recipe.name,
            merge.digest_under(MODEL),
            context.plan.run_id,
            folder=lambda: store.open(merge, MODEL),
            wrap=write_wrapper,
            attest=lambda files: Attestor(context, earlier).attest("register", {Step.PUBLISH: statement}, files=files),
        ).uri

    def push(tracker: "Tracker", record: StepRecord) -> None:
        if settings.hub_repo and record.model_uri:
            version = workspace.registry.resolve(record.model_uri)
            url = push_version(workspace, version, settings.hub_repo, private=settings.hub_private)
            tracker.set_tags({"drillyard.hub_commit": url})

    measured = fidelity.model_dump(include={"drift", "shift", "rounding_share"})
    metrics = score_metrics(read_scoreboard(store, manifest)) | {f"merge/{k}": v for k, v in measured.items()}
    return StepResult(manifest, metrics, further_results=[merge], on_attested=register, on_recorded=push)


def publish(context: Context, scenarios: Manifest, check: Manifest, train: Manifest) -> Manifest:
    store = context.store
    merge = _merge(context, train)
    merged = ModelPlayer(context, "merged", merge.digest_under(MODEL), lambda: (store.open(merge, MODEL), None))
    players = [merged, *standard_players(context, check, train)]

    def build(folder: Path) -> None:
        write_scoreboard(context, scenarios, players, folder)
        fidelity = measure_fidelity(
            context,
            read_scenarios(store, scenarios, HELDOUT),
            merged=merged,
            trained=trained_player(context, train),
            base=base_player(context),
            rounding_share=store.load(Rounding, merge, ROUNDING).share,
        )
        (folder / FIDELITY).write_bytes(fidelity.encode())
        (folder / MERGE).write_bytes(merge.timeless().encode())

    inputs = scoreboard_inputs(context, scenarios, players) | {"tolerance": context.recipe.publish.tolerance}
    return store.produce(Kind.PUBLISH, inputs | {"merge": merge.key, "fidelity": code.FIDELITY.digest}, build)


def _merge(context: Context, train: Manifest) -> Manifest:
    recipe, pinned = context.recipe, context.plan.base
    assert pinned is not None
    decoding = ServedDecoding.of(recipe, context.env)

    def build(folder: Path) -> None:
        from drillyard.models.chat import Chat
        from drillyard.models.merge import merge

        base, weights = context.start_folder, context.store.open(train, WEIGHTS)
        share = merge(base, weights, folder / MODEL, recipe.publish.dtype, Chat(base, recipe.decoding).stop_ids)
        (folder / MODEL / DECODING).write_bytes(decoding.encode())
        (folder / ROUNDING).write_bytes(Rounding(share=share).encode())

    inputs = {
        "code": code.MERGE.digest,
        "base": pinned.revision,
        "adapter": pinned.adapter and pinned.adapter.revision,
        "start": context.start_identity,
        "weights": train.digest_under(WEIGHTS),
        "dtype": recipe.publish.dtype,
        "decoding": decoding.model_dump_json(),
    }
    return context.store.produce(Kind.MERGE, inputs, build)
