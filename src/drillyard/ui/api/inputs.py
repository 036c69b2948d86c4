"""From the API's arguments to a run's context. What came from memory first becomes files."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.credentials import Secret, ambient_secrets
from drillyard.core.errors import InputError, blaming
from drillyard.core.recipe import Recipe, load_recipe
from drillyard.core.recipe.env import EnvSettings
from drillyard.core.recipe.loading import build_recipe, read_settings, set_key
from drillyard.core.recipe.secrets import named_secrets, require_no_secret
from drillyard.core.recipe.task_files import AGENT_OPTIONS, task_folder
from drillyard.core.recipe.yaml_text import MAX_BYTES, MAX_DEPTH, dump_yaml
from drillyard.core.startup import importing
from drillyard.ui.api.rows import rows_as_lines

if TYPE_CHECKING:
    from drillyard.release.context.run import Context

#: The folder of the home that holds what came from memory.
INPUTS = "inputs"
_CODE_KEYS = ("env", "id", "reward", "function", "agent")


def open_recipe(
    source: Any,
    overrides: Any = (),
    data: Any = None,
    rewards: Any = None,
    agent: Any = None,
    *,
    needs_model: bool,
    for_run: bool = False,
) -> tuple["Context", Path | None]:
    """The context, and the recipe's file if one had to be written."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(
            f"recipe is a {type(source).__name__}. "
            "Give a file, a built-in recipe's name or a mapping."
        )
    label = "recipe" if isinstance(source, Mapping) else str(source)
    values, assignments = _split_overrides(overrides)
    values |= _task_values(data, rewards, agent)

    if isinstance(source, Mapping):
        recipe, file = _from_memory(dict(source), values, assignments, label)
    elif values:
        recipe, file = _from_memory(read_settings(label), values, assignments, label)
    else:
        recipe = load_recipe(label, assignments)
        file = None

    # Once a user's code is loaded, every file that is opened is traced, which slows imports.
    with importing():
        from drillyard.pipeline.resolve import resolve
        from drillyard.storage.workspace import workspace_from_environment

        workspace = workspace_from_environment()
        if for_run:
            workspace.import_mlflow()
            import_module("drillyard.pipeline.local")

    with blaming(label):
        context = resolve(recipe, workspace, needs_model=needs_model)
    context.invocation = [str(file)] if file else [label, *assignments]
    return context, file


def _task_values(data: Any = None, rewards: Any = None, agent: Any = None) -> dict[str, Any]:
    """The settings that these arguments stand for, by their keys."""
    if rewards is not None and not isinstance(rewards, list | tuple):
        rewards = [rewards]
    options = {"path": data, "agent": agent, "reward": rewards}
    return {f"env.options.{name}": value for name, value in options.items() if value is not None}


def _split_overrides(overrides: Any) -> tuple[dict[str, Any], Sequence[str]]:
    """The overrides that are values by key, and those that are written as `KEY=VALUE`."""
    if isinstance(overrides, Mapping):
        return dict(overrides), []
    if isinstance(overrides, str):
        return {}, [overrides]
    return {}, overrides or []


def _from_memory(
    settings: dict[str, Any], values: Mapping[str, Any], assignments: Sequence[str], label: str
) -> tuple[Recipe, Path]:
    """The recipe, and its file, beside which its rows and code have been written."""
    settings = _with_own_sections(settings)
    for key, value in values.items():
        set_key(settings, str(key), value, f"The override {key}")
    tasks = settings.get("tasks")
    if isinstance(tasks, dict):
        for name, task in tasks.items():
            if isinstance(task, dict) and "recipe" not in task:
                _complete_task(task, f"{label}: tasks.{name}")
    if "env" in settings or not tasks:
        _infer_id(settings.setdefault("env", {}), label)

    files = _InputFiles()
    recipe = build_recipe(files.take_from(settings), assignments, label)
    envs = [recipe.for_task(key).env for key in recipe.task_keys]
    for env in envs:
        _require_no_further_files(env, label)
    # The validated recipe holds no credentials, as the settings may.
    text = dump_yaml(recipe.model_dump(mode="json", exclude_unset=True)).encode()
    if len(text) > MAX_BYTES:
        raise InputError(
            f"{label} is larger than the limit of {MAX_BYTES // 1024} KiB. Pass its data as `data`."
        )
    recipe_file = files.add("recipe.yaml", text)
    named = [secret for env in envs for secret in named_secrets(env.options)]
    files.write([*named, *ambient_secrets()])
    return recipe, recipe_file


def _with_own_sections(given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a recipe's settings, in which `env` and `tasks` may be changed."""
    settings = _with_own_env(given)
    if isinstance(settings.get("tasks"), Mapping):
        settings["tasks"] = {
            name: _with_own_env(task) if isinstance(task, Mapping) else task
            for name, task in settings["tasks"].items()
        }
    return settings


def _with_own_env(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(given)
    env = settings.pop("env", None)
    if env:
        settings["env"] = dict(env) if isinstance(env, Mapping) else {"id": env}
    return settings


def _complete_task(task: dict[str, Any], label: str) -> None:
    """Lets one of several tasks have `data`, `rewards` and `agent`, as a call has."""
    arguments = {name: task.pop(name, None) for name in ("data", "rewards", "agent")}
    for key, value in _task_values(**arguments).items():
        set_key(task, key, value, label)
    _infer_id(task.setdefault("env", {}), label)


def _infer_id(env: Any, label: str) -> None:
    if not isinstance(env, dict) or "id" in env:
        return
    options = env.get("options") or {}
    if "path" not in options:
        raise InputError(
            f"{label} names no task. Pass data with rewards or an agent, or give it an env."
        )
    env["id"] = "agent" if any(name in options for name in AGENT_OPTIONS) else "dataset"


def _require_no_further_files(env: EnvSettings, label: str) -> None:
    if not env.files:
        return
    folder = task_folder(env)
    if folder and folder.parent.name == INPUTS:
        raise InputError(
            f"{label}: env.files go with code in a file, and this task's code comes from memory. "
            'Read them into variables before the call, and pass overrides={"env.files": []}.'
        )


class _InputFiles:
    """The files that stand for what came from memory. None is written until all are checked."""

    def __init__(self) -> None:
        self._contents: dict[Path, bytes] = {}
        self._code: list[Callable[..., Any]] = []

    def add(self, name: str, content: bytes) -> Path:
        """The file's place in the home. It depends on the content, so a call can be repeated."""
        from drillyard.storage.workspace import workspace_from_environment

        folder = workspace_from_environment().home / INPUTS / sha256(content).hexdigest()[:16]
        self._contents[folder / name] = content
        return folder / name

    def take_from(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings as YAML would give them, with files in the place of rows and callables."""
        settings = self._plain(settings, ())
        if not self._code:
            return settings

        from drillyard.ui.api.capture import as_module

        text, names = as_module(self._code)
        module = self.add("from_memory.py", text.encode())
        named = zip(self._code, names, strict=True)
        return _replaced(settings, {id(code): f"{module}:{name}" for code, name in named})

    def write(self, secrets: Sequence[Secret]) -> None:
        """Writes the files, unless one of them holds a secret."""
        from drillyard.storage.local import LocalBackend

        for path, content in self._contents.items():
            require_no_secret(f"What was passed from memory ({path.name})", content, secrets)
        for path, content in self._contents.items():
            LocalBackend(path.parent).write(path.name, content)

    def _plain(self, value: Any, keys: tuple[str, ...]) -> Any:
        """A copy of the setting at these keys, in plain values. Callables stay, and are noted."""
        if len(keys) > MAX_DEPTH:
            raise InputError(
                f"{keys[0]} is nested deeper than the limit of {MAX_DEPTH} levels. Simplify it."
            )
        if isinstance(value, os.PathLike):
            return str(Path(value).absolute())
        if keys[-3:] == ("env", "options", "path") and not isinstance(value, str | None):
            return str(self.add("rows.jsonl", rows_as_lines(value)))
        if callable(value) and keys[-1] in _CODE_KEYS:
            self._code.append(value)
            return value
        if isinstance(value, Mapping):
            return {key: self._plain(inner, (*keys, str(key))) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain_element(element, keys) for element in value]
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
            value = value.tolist()
        if not isinstance(value, str | int | float | list | date | None):
            raise InputError(
                f"{'.'.join(keys)} is a {type(value).__name__}, which a recipe cannot hold. "
                "Use plain values."
            )
        return value

    def _plain_element(self, element: Any, keys: tuple[str, ...]) -> Any:
        if isinstance(element, list | tuple):
            keys = (*keys, "[]")  # A list in a list counts as a level, for it may hold itself.
        return self._plain(element, keys)


def _replaced(value: Any, references: Mapping[int, str]) -> Any:
    """A copy with a reference in the place of each object whose identity has one."""
    if isinstance(value, dict):
        return {key: _replaced(inner, references) for key, inner in value.items()}
    if isinstance(value, list):
        return [_replaced(element, references) for element in value]
    return references.get(id(value), value)
