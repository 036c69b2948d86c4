"""Fixing, once, all that could drift during a run."""

import os
import shutil
import uuid
from functools import cache
from importlib.metadata import version
from pathlib import Path

import drillyard
from drillyard.errors import InputError
from drillyard.models.base import pin_base
from drillyard.recipe import Recipe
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
    plan = Plan(run_id=uuid.uuid4().hex, recipe=recipe, base=None, user_code=store_user_code(recipe, workspace.store))
    context = Context(plan, workspace, code_identity())
    _ = context.env  # A mistake in it is reported before the Hub is asked for anything.
    if needs_model:
        from drillyard.runs.parent import find_parent

        parent, base = find_parent(recipe, workspace) or (None, pin_base(recipe.model, workspace.store))
        context.plan = plan.model_copy(update={"base": base, "parent": parent})
    return context


def store_user_code(recipe: Recipe, store: Store) -> Manifest | None:
    """Steps import the stored copy, so an edit in mid-run changes nothing and an unlisted file cannot go stale."""
    files = user_files(recipe)
    if not files:
        return None

    def build(folder: Path) -> None:
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)

    return store.produce("user-code", {name: FileEntry.of(path).sha256 for name, path in files.items()}, build)


def user_files(recipe: Recipe) -> dict[str, Path]:
    """The environment's file and `env.files`, by their path from the environment's folder."""
    if ".py:" not in recipe.env.id:
        if recipe.env.files:
            raise InputError("env.files goes with an env.id of the form file.py:Class. Remove it.")
        return {}
    main = Path(recipe.env.id.rpartition(":")[0])
    files = {}
    for entry in (main, *map(Path, recipe.env.files)):
        key = "env.id" if entry is main else "env.files"
        if not entry.exists():
            raise InputError(f"{key} names {entry}, which does not exist. Paths are relative to the recipe's file.")
        if not entry.is_relative_to(main.parent):
            raise InputError(f"{key} names {entry}, outside the folder of {main.name}. Move it there.")
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            # Hidden files in a listed folder are caches, or credentials that must not reach the store.
            hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(entry).parts)
            if path.is_file() and not hidden:
                files[path.relative_to(main.parent).as_posix()] = path
    if sum(path.stat().st_size for path in files.values()) > MAX_USER_CODE_BYTES:
        raise InputError(f"env.files exceed the limit of {MAX_USER_CODE_BYTES // 1024**2} MiB. List fewer files.")
    return files
