"""Finding a training that was interrupted before an upgrade changed its key."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from drillyard.context.run import Context
from drillyard.errors import DrillyardError
from drillyard.recipe.task_files import relocated
from drillyard.records.kinds import Kind
from drillyard.records.manifest import Manifest
from drillyard.records.plan import Plan
from drillyard.records.scenarios import HELDOUT, TRAIN, VALIDATION
from drillyard.records.steps import Step
from drillyard.records.training import WEIGHTS
from drillyard.store.leases import LEASES
from drillyard.store.results import finished_step, read_plan


def interrupted_trainings(context: Context, scenarios: Manifest) -> Iterator[str]:
    """The keys of trainings with checkpoints that differ from this run's in nothing but the code."""
    store, ours = context.store, _without_code(context.plan, scenarios)
    for key in sorted({name.split("/")[1] for name in store.backend.keys(Kind.CHECKPOINTS)}):
        # A lease on a training is named after the run that took it.
        for lease in store.backend.keys(f"{LEASES}/{Kind.TRAIN}/{key}")[:1]:
            with suppress(DrillyardError):
                plan = read_plan(store, lease.rpartition("/")[2])
                if _without_code(plan, finished_step(store, plan.run_id, Step.SCENARIOS).manifest) == ours:
                    yield key


def _without_code(plan: Plan, scenarios: Manifest) -> list[Any]:
    recipe = plan.recipe
    return [
        [scenarios.inputs["env"].get(key) for key in ("version", "installed", "user_code", "run")],
        scenarios.digest_under(TRAIN),
        scenarios.digest_under(VALIDATION) if recipe.train.validate_every else None,
        recipe.train.warm_start_file and scenarios.digest_under(HELDOUT),
        relocated(recipe.env, Path()),
        plan.base and plan.base.start_identity,
        plan.parent and plan.parent.train.digest_under(WEIGHTS),
        recipe.model.chat_template and Path(recipe.model.chat_template).name,
        recipe.model.load_in_4bit,
        recipe.seed,
        recipe.decoding,
        recipe.compute.arithmetic(),
        # Earlier releases spelt out a default of 0.
        recipe.train.shaping() | {"validate_every": recipe.train.validate_every or 0},
    ]
