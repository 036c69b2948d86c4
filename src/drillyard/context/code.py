"""The identity of the code that computes a result."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

import drillyard
from drillyard.records.manifest import FileEntry, digest_files, digest_of

_LIBRARIES = ("torch", "transformers", "trl", "peft", "llguidance")


@cache
def code_identity() -> str:
    """Drillyard's source and the libraries that shape results. Nothing computed by other code is reused."""
    package = Path(drillyard.__file__).parent
    source = {path.relative_to(package).as_posix(): FileEntry.of(path) for path in package.rglob("*.py")}
    return digest_of([digest_files(source), {name: version(name) for name in _LIBRARIES}])
