"""Step 5: merge, confirm that the saved model plays like the adapter, and register it."""

from pathlib import Path
from typing import TYPE_CHECKING

from drillyard.models.served import DECODING, ServedDecoding
from drillyard.progress import say
from drillyard.steps.context import Context
from drillyard.steps.evaluate import standard_players
from drillyard.steps.fidelity import Fidelity, measure_fidelity
from drillyard.steps.players import ModelPlayer, base_player, trained_player
from drillyard.steps.scenarios import HELDOUT, read_scenarios
from drillyard.steps.scoreboard import scoreboard_inputs, write_scoreboard
from drillyard.steps.train import WEIGHTS
from drillyard.store import Manifest, Store
from drillyard.store.manifest import Record

if TYPE_CHECKING:
    from drillyard.registry.versions import Attest, Version

MODEL, FIDELITY, MERGE = "model", "fidelity.json", "merge.json"
_ROUNDING = "rounding.json"


class Rounding(Record):
    share: float | None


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
            rounding_share=store.load(Rounding, merge, _ROUNDING).share,
        )
        (folder / FIDELITY).write_bytes(fidelity.encode())
        (folder / MERGE).write_bytes(merge.timeless().encode())

    inputs = scoreboard_inputs(context, scenarios, players) | {"tolerance": context.recipe.publish.tolerance}
    return store.produce("publish", inputs | {"merge": merge.key}, build)


def register(context: Context, publish: Manifest, attest: "Attest") -> "Version":
    """The side effect of publishing, safe to repeat."""
    fidelity = context.store.load(Fidelity, publish, FIDELITY)
    if fidelity.rounding_share is not None:
        say(f"  Rounding to 16 bits added an error of {fidelity.rounding_share:.0%} of the update.")
    fidelity.require_faithful()
    merge = merged_model(context.store, publish)
    return context.workspace.registry.register(
        context.recipe.name,
        merge.digest_under(MODEL),
        context.plan.run_id,
        lambda: context.store.open(merge, MODEL),
        attest,
    )


def merged_model(store: Store, publish: Manifest) -> Manifest:
    return store.load(Manifest, publish, MERGE)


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
        (folder / _ROUNDING).write_bytes(Rounding(share=share).encode())

    inputs = {
        "code": context.code,
        "base": pinned.revision,
        "adapter": pinned.adapter and pinned.adapter.revision,
        "start": context.start_identity,
        "weights": train.digest_under(WEIGHTS),
        "dtype": recipe.publish.dtype,
        "decoding": decoding.model_dump_json(),
    }
    return context.store.produce("merge", inputs, build)
