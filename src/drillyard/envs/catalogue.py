"""Finding an environment's class."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path

from drillyard.envs.protocol import Environment
from drillyard.errors import InputError, suggest
from drillyard.seeds import derive_seed


def builtin_environments() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/environment.py"))


def find_environment(env_id: str) -> type[Environment]:
    if ".py:" in env_id:
        file, _, name = env_id.rpartition(":")
        return _from_file(Path(file), name)
    if env_id not in builtin_environments():
        raise InputError(f"env.id is {env_id!r}, which is no environment. {suggest(env_id, builtin_environments())}")
    return importlib.import_module(f"drillyard.envs.{env_id}.environment").ENVIRONMENT


def _from_file(path: Path, name: str) -> type[Environment]:
    spec = importlib.util.spec_from_file_location(f"drillyard_user_{derive_seed(str(path)):x}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"env.id names {path}, which does not exist. Paths are relative to the recipe's file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Compiled afresh: cached bytecode goes by size and second, and can miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise InputError(f"env.id: {path.name}: {error}. Install it, or list it in env.files.") from error
    except Exception as error:
        raise InputError(f"env.id: importing {path.name} failed with {type(error).__name__}: {error}") from error
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Environment) and value is not Environment
    }
    if name not in classes:
        hint = suggest(name, classes) if classes else "Subclass drillyard.envs.Environment."
        raise InputError(f"env.id: {path.name} has no environment class {name}. {hint}")
    if inspect.isabstract(classes[name]):
        missing = ", ".join(sorted(classes[name].__abstractmethods__))
        raise InputError(f"env.id: {name} in {path.name} is incomplete. Define {missing}.")
    return classes[name]
