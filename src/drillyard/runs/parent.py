"""The champion that a recipe continues from."""

from drillyard.errors import InputError
from drillyard.models.base import PinnedBase
from drillyard.progress import say
from drillyard.recipe import Recipe
from drillyard.steps.context import Parent, Workspace


def find_parent(recipe: Recipe, workspace: Workspace) -> tuple[Parent, PinnedBase] | None:
    """The champion and the base it was trained on, even if the recipe's revision has moved since."""
    if recipe.train.continue_from is None:
        return None

    from drillyard.registry.promotions import PromotionLog
    from drillyard.runs.order import Step
    from drillyard.runs.run import Run

    registry, name = workspace.registry, recipe.name
    champion = PromotionLog(workspace.store, registry, name).settle()[1] if name in registry.names() else None
    if champion is None:
        say(f"{name} has no champion yet, so this run starts from the base model.")
        return None
    run = Run.open(workspace, champion.run_id)
    theirs, base = run.context.recipe, run.context.plan.base
    assert base is not None
    for key, was, now in (
        ("model.base", theirs.model.base, recipe.model.base),
        ("model.revision", theirs.model.revision, recipe.model.revision),
        ("model.adapter", theirs.model.adapter, recipe.model.adapter),
        ("train.lora", theirs.train.lora, recipe.train.lora),
    ):
        if was != now and now != base.revision:
            raise InputError(
                f"{key} is {now}, but the champion {champion.uri} was trained with {was}. "
                "Use the same, or remove train.continue_from."
            )
    train = run.manifest(Step.TRAIN)
    return Parent(name=name, version=champion.number, digest=champion.digest, run_id=run.id, train=train), base
