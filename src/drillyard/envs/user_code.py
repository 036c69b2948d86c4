"""Importing a user's files, and saying where their code failed."""

import asyncio
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from threading import Thread
from traceback import walk_tb
from types import CodeType, ModuleType
from typing import Any

from drillyard.errors import DrillyardError, InputError, ServiceError, suggest
from drillyard.seeds import derive_seed

#: The folders that a user's files have been imported from, and whether imports still look there.
_folders: dict[Path, bool] = {}


def find_object(reference: str, key: str) -> Any:
    """What `file.py:name` or `package.module:name` names. `key` is its place in the recipe."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"{key} is {reference!r}. Write it as file.py:name or package.module:name.")
    shown = Path(source).name
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key} names {source}, which does not exist. Paths are relative to the recipe's file.")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise InputError(f"{key}: {_place(error) or shown}: {error}. Install it, or list it in env.files.") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {shown} failed with {_told(error)}") from error
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {shown} has no class or function {name}. {suggest(name, own)}")
    return found


@contextmanager
def naming_user_code() -> Iterator[None]:
    """Turns an exception that came through a user's file into an error that names its file and line."""
    try:
        yield
    except DrillyardError:
        raise
    except Exception as error:
        if not _place(error):
            raise
        if isinstance(error, ConnectionError | TimeoutError):
            raise ServiceError(f"A service that the task calls failed with {_told(error)}") from error
        hint = " If the task reads a file, list it in env.files." if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"The task failed with {_told(error)}{hint} DRILLYARD_DEBUG=1 shows the traceback.") from error


def awaited(*results: Any) -> list[Any]:
    """The results, with the awaitable ones run together on the one loop that async clients may stay bound to."""
    if not any(map(inspect.isawaitable, results)):
        return list(results)

    async def value(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def values() -> list[Any]:
        return await asyncio.gather(*map(value, results))

    return asyncio.run_coroutine_threadsafe(values(), _event_loop()).result()


def installed_digest(module_name: str) -> str:
    """A digest of an installed module and the package around it, since an editable install keeps its version number."""
    file = Path(getattr(sys.modules[module_name], "__file__", None) or sys.executable)
    return sha256(b"".join(sha256(path.read_bytes()).digest() for path in source_files(file))).hexdigest()


def source_files(module: Path) -> list[Path]:
    """The files of the package around a module, or else the module alone."""
    return sorted(module.parent.rglob("*.py")) if (module.parent / "__init__.py").is_file() else [module]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


class _UncachedLoader(SourceFileLoader):
    """Imports a user's file without caching bytecode.

    Bytecode would litter the store, and it goes by size and second, so it can miss a quick edit.
    """

    def get_code(self, fullname: str) -> CodeType:
        return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)


def _import_file(path: Path) -> ModuleType:
    _make_importable(path.parent)
    name = f"drillyard_user_{derive_seed(str(path), sha256(path.read_bytes()).hexdigest()):x}"
    if name not in sys.modules:
        loader = _UncachedLoader(name, str(path))
        spec = spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    if folder in _folders and str(folder) in sys.path:
        return
    if not _folders:
        sys.path_hooks.insert(0, _finder)
    # An earlier task's helper.py must not stand in for this one's.
    names = [path.name for path in folder.glob("*.py")]
    for earlier, live in _folders.items():
        if (live or str(earlier) in sys.path) and any((earlier / name).exists() for name in names):
            _forget(earlier)
    _folders[folder] = True
    # Last, so that a user's datasets.py hides no library; but the stored copy goes before the working directory's.
    working = (index for index, entry in enumerate(sys.path) if entry in ("", str(Path.cwd())))
    sys.path.insert(next(working, len(sys.path)), str(folder))


def _forget(folder: Path) -> None:
    _folders[folder] = False
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    for name, module in list(sys.modules.items()):
        file, top = str(getattr(module, "__dict__", {}).get("__file__")), str(folder / name.partition(".")[0])
        if file.startswith((f"{top}.", f"{top}{os.sep}")):
            del sys.modules[name]


def _finder(folder: str) -> FileFinder:
    if not _is_users(folder):
        raise ImportError(folder)
    return FileFinder(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_UncachedLoader, [".py"]))


def _is_users(path: str) -> bool:
    return "site-packages" not in path and any(map(Path(path).is_relative_to, _folders))


def _place(error: BaseException) -> str | None:
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno or 0))
    return next((f"{Path(file).name}, line {line}" for file, line in reversed(places) if _is_users(file)), None)


def _told(error: BaseException) -> str:
    place = _place(error)
    return f"{type(error).__name__}: {error}{f' ({place})' if place else ''}."
