"""Fixing, once, all that could drift during a run."""

import os
import shutil
import uuid
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import drillyard
from drillyard.envs.adapters.row_task import RowChoice
from drillyard.errors import InputError
from drillyard.models.base import pin_base
from drillyard.recipe import Recipe
from drillyard.recipe.task_files import HUB_ROWS, hub_dataset, named_files, stored_name, task_folder
from drillyard.recipe.validation import validate
from drillyard.steps.context import Context, Plan, Workspace
from drillyard.store import Manifest, Store, digest_of
from drillyard.store.manifest import FileEntry, digest_files

_LIBRARIES = ("torch", "transformers", "trl", "peft", "llguidance")
MAX_USER_CODE_BYTES = 256 * 1024**2


def workspace_from_environment() -> Workspace:
    return Workspace(
        home=Path(os.environ.get("DRILLYARD_HOME") or ".drillyard").expanduser().resolve(),
        store_location=os.environ.get("DRILLYARD_STORE") or None,
        tracking_uri=os.environ.get("MLFLOW_TRACKING_URI") or None,
    )


@cache
def code_identity() -> str:
    """Drillyard's source and the libraries that shape results. Nothing computed by other code is reused."""
    package = Path(drillyard.__file__).parent
    source = {path.relative_to(package).as_posix(): FileEntry.of(path) for path in package.rglob("*.py")}
    return digest_of([digest_files(source), {name: version(name) for name in _LIBRARIES}])


def resolve(recipe: Recipe, workspace: Workspace, *, needs_model: bool = True) -> Context:
    """A context whose run id stands in until MLflow gives one."""
    recipe = pin_dataset(recipe)
    plan = Plan(run_id=uuid.uuid4().hex, recipe=recipe, base=None, user_code=store_user_code(recipe, workspace.store))
    context = Context(plan, workspace, code_identity())
    _ = context.env  # A mistake in it is reported before the Hub is asked for anything.
    if needs_model:
        from drillyard.runs.parent import find_parent

        parent, base = find_parent(recipe, workspace) or (None, pin_base(recipe.model, workspace.store))
        context.plan = plan.model_copy(update={"base": base, "parent": parent})
    return context


def pin_dataset(recipe: Recipe) -> Recipe:
    """With the revision of a dataset on the Hub replaced by its commit."""
    if not (repo := hub_dataset(recipe.env)):
        return recipe
    from drillyard.envs.adapters.hub import dataset_commit

    options = recipe.env.options | {"revision": dataset_commit(repo, _hub_choice(recipe).revision)}
    return recipe.model_copy(update={"env": recipe.env.model_copy(update={"options": options})})


def store_user_code(recipe: Recipe, store: Store) -> Manifest | None:
    """Steps read the stored copy, so an edit in mid-run changes nothing and an unlisted file cannot go stale."""
    files, repo = user_files(recipe), hub_dataset(recipe.env)
    if not files and not repo:
        return None
    inputs: dict[str, Any] = {name: FileEntry.of(path).sha256 for name, path in files.items()}
    if repo:
        choice = _hub_choice(pin_dataset(recipe))
        inputs[HUB_ROWS] = {"repo": repo, **choice.model_dump()}

    def build(folder: Path) -> None:
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        if repo:
            from drillyard.envs.adapters.hub import download_rows

            download_rows(repo, choice, folder / HUB_ROWS)

    return store.produce("user-code", inputs, build)


def _hub_choice(recipe: Recipe) -> RowChoice:
    options = {key: value for key, value in recipe.env.options.items() if key in RowChoice.model_fields}
    return validate(RowChoice, options, ("env", "options"))


def user_files(recipe: Recipe) -> dict[str, Path]:
    """The environment's file, reward functions, dataset and `env.files`, by the names that they are stored under."""
    folder = task_folder(recipe.env)
    if folder is None:
        if recipe.env.files:
            raise InputError("env.files goes with a file of your own, such as an env.id of file.py:Class. Remove it.")
        return {}
    files = {}
    for key, entry in named_files(recipe.env):
        if not entry.exists():
            raise InputError(f"{key} names {entry}, which does not exist. Paths are relative to the recipe's file.")
        if key != "env.files" and entry.is_dir():
            raise InputError(f"{key} names the folder {entry}. Name one file.")
        if key == "env.files" and not entry.is_relative_to(folder):
            raise InputError(f"{key} names {entry}, outside the folder of the task's code, {folder}. Move it there.")
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            # Hidden files in a listed folder are caches, or credentials that must not reach the store.
            hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(entry).parts)
            if path.is_file() and not hidden:
                files[stored_name(path, folder)] = path
    if sum(path.stat().st_size for path in files.values()) > MAX_USER_CODE_BYTES:
        raise InputError(
            f"The dataset and env.files exceed the limit of {MAX_USER_CODE_BYTES // 1024**2} MiB. "
            "List fewer files, or save fewer rows."
        )
    return files
