"""The keys of stored results, which are derived from a computation's inputs and code.

A computation is a function of one frozen dataclass and a folder to write into:

    @dataclass(frozen=True)
    class MergeInputs:
        weights: Identified[Path]
        dtype: str
        store: Unkeyed["Store"]

    def merge(inputs: MergeInputs, folder: Path) -> None: ...

    store.compute(Kind.MERGE, merge, MergeInputs(...))

Its key digests the inputs, the syntax of every module of Drillyard that the function's module
imports, directly or not, and the versions of the libraries that those modules import. Nothing is
imported to find that out.
"""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import date
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel

from drillyard.core.recipe.section import UNKEYED
from drillyard.storage.records.manifest import FileEntry, digest_files, digest_of
from drillyard.storage.syntax import SYNTAX

Value_co = TypeVar("Value_co", covariant=True)
Inputs = TypeVar("Inputs")
#: A function, or `module:function` for one whose module is too slow to import for a reused result.
Computation = Callable[[Inputs, Path], object] | str

PACKAGE = Path(__file__).parents[1]

#: The distributions behind an import, where they are not just the one of the same name.
_DISTRIBUTIONS = {
    "bs4": ("beautifulsoup4",),
    "yaml": ("pyyaml",),
    "ruamel": ("ruamel.yaml",),
    "transformers": ("transformers", "tokenizers", "sentencepiece", "jinja2", "bitsandbytes"),
    "drillyard.engine.vllm.server": ("vllm",),  # It runs as another process.
}
_MAIN_LIBRARIES = (
    *_DISTRIBUTIONS["transformers"],
    *("accelerate", "llguidance", "numpy", "peft", "safetensors", "scipy", "torch", "trl", "vllm"),
)


@dataclass(frozen=True)
class Identified(Generic[Value_co]):
    """An input that counts by its identity, such as a task, or weights by their digest.

    It is fetched when it is first used, which a computation that is reused never does.
    """

    identity: Any
    fetch: Callable[[], Value_co]

    @cached_property
    def value(self) -> Value_co:
        return self.fetch()


def keyed_inputs(function: Computation[Inputs], inputs: Inputs) -> dict[str, Any]:
    """All that a computation depends on. Its manifest holds this, and its key is the digest."""
    module = function.partition(":")[0] if isinstance(function, str) else function.__module__
    if _source_file(module) is None:
        raise ValueError(f"{module} is no module of Drillyard's, so its code has no key.")
    return keyed(inputs) | {"code": code_digest(module, type(inputs).__module__)}


def load_computation(function: Computation[Inputs]) -> Callable[[Inputs, Path], object]:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function


def keyed(value: object) -> Any:
    """An input as JSON, without the fields that are marked `Unkeyed`."""
    if isinstance(value, Identified):
        return keyed(value.identity)
    if isinstance(value, BaseModel) or is_dataclass(value):
        return {name: keyed(getattr(value, name)) for name in _keyed_fields(type(value))}
    if isinstance(value, Mapping):
        return {name: keyed(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [keyed(member) for member in value]
    if isinstance(value, date):
        return value.isoformat()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A {type(value).__name__} has no key. Make it Identified or Unkeyed.")


def _keyed_fields(model: Any) -> list[str]:
    if issubclass(model, BaseModel):
        return [name for name, field in model.model_fields.items() if UNKEYED not in field.metadata]
    return [field.name for field in fields(model) if UNKEYED not in get_args(field.type)]


@cache
def code_digest(*modules: str) -> str:
    """A digest of what these modules of Drillyard do, with all that they import.

    A name that is no module of Drillyard's is ignored.
    """
    own = imported_modules(*modules)
    syntax = {name: _parse(name).digest for name in own}
    return digest_of([syntax, _library_versions(own)])


def imported_modules(*modules: str) -> set[str]:
    """These modules, and all of Drillyard's that they import, be it indirectly or late."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in found and _source_file(name):
            found.add(name)
            waiting += _parse(name).imports
    SYNTAX.save()
    return found


@cache
def code_identity() -> str:
    """A digest of all of Drillyard's source and of its main libraries. It is in no result's key."""
    source = {
        path.relative_to(PACKAGE).as_posix(): FileEntry.of(path) for path in PACKAGE.rglob("*.py")
    }
    versions = {name: _installed_version(name) for name in _MAIN_LIBRARIES}
    return digest_of([digest_files(source), versions])


@dataclass(frozen=True)
class _Module:
    #: Of what it does. Comments, docstrings, layout and imports for type checkers are left out.
    digest: str
    imports: frozenset[str]


@cache
def _parse(name: str) -> _Module:
    path = _source_file(name)
    assert path is not None
    syntax = SYNTAX.of(name, path)
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    imports = set()
    for origin, member in syntax.imports:
        module = importlib.util.resolve_name(origin, package)
        submodule = f"{module}.{member}"
        imports.add(submodule if member and _source_file(submodule) else module)
    return _Module(syntax.digest, frozenset(imports))


@cache
def _source_file(module: str) -> Path | None:
    package, *parts = module.split(".")
    if package != "drillyard":
        return None
    path = PACKAGE.joinpath(*parts)
    candidates = (path.with_suffix(".py"), path / "__init__.py")
    return next((file for file in candidates if file.is_file()), None)


def _library_versions(modules: Iterable[str]) -> dict[str, str | None]:
    distributions: set[str] = set()
    for module in modules:
        distributions.update(_DISTRIBUTIONS.get(module, ()))
        packages = {name.partition(".")[0] for name in _parse(module).imports}
        for package in packages - sys.stdlib_module_names - {"drillyard"}:
            distributions.update(_DISTRIBUTIONS.get(package, (package,)))
    return {name: _installed_version(name) for name in distributions}


@cache
def _installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
