"""Writing functions and classes from memory into a module that stands alone.

cloudpickle keeps the values that they use. Their code is kept as source, so that an auditor reads what runs, a
traceback names a line, another Python can load it, and the same code in a new process gives the same file.
"""

import base64
import keyword
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from drillyard.api.sources import LAZY_ANNOTATIONS, holder_of
from drillyard.credentials import holds_issued_key, without_secrets
from drillyard.envs.tracing import file_of, is_library
from drillyard.errors import InputError

_MODULE = '''"""Code from memory, stored by Drillyard in format 1. Each `_code` function holds one function's source."""
{imports}

{holders}

def _restore(state, python):
    import base64, io, pickle, sys, zlib

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, kept):
            if isinstance(kept, str):
                return [one for one in globals()[kept].__code__.co_consts if hasattr(one, "co_code")][-1]
            return kept[0](kept[1])

    if python and python != sys.version_info[:2]:
        raise RuntimeError("Some of this code had no source, and so runs only on Python %d.%d" % python)
    return Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(state)))).load()


# The values that the code uses: its globals, defaults and closures.
_STATE = {state!r}
[{names}] = _restore(_STATE, {python})
'''


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file, protocol=5)
        #: By the identity of its code, each function's holder and that holder's name.
        self.holders: dict[int, tuple[str, str | None]] = {}
        self.modules: set[str] = set()
        self.texts: list[str] = []
        self.lazy_annotations = False

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str):
            self.texts.append(value)
        elif isinstance(value, ModuleType | FunctionType | type):
            self.modules.add(value.__name__ if isinstance(value, ModuleType) else str(value.__module__))
        elif type(value) in (set, frozenset) and all(isinstance(item, str) for item in value):
            return type(value), sorted(value)  # Each process has another order.
        elif isinstance(value, CodeType):
            if id(value) not in self.holders:
                name = f"_code_{len(self.holders) + 1}"
                self.holders[id(value)] = name, holder_of(value, name)
                self.lazy_annotations |= bool(value.co_flags & LAZY_ANNOTATIONS)
            name, holder = self.holders[id(value)]
            return name if holder else None
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and "skeleton" in reduced[0].__name__:
            # The last argument but one is a random id, by which loading would find the user's own class and change it.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced


def as_module(objects: Sequence[Callable[..., Any]]) -> tuple[str, list[str]]:
    """The module's text, and the name of each object in it."""
    names, pickler = _names(objects), _Pickler(buffer := BytesIO())
    with _own_modules_by_value():
        try:
            pickler.dump(list(objects))
        except Exception as error:
            raise InputError(
                f"{', '.join(names)} cannot be stored with the run: {error}. "
                "Make what cannot be pickled, such as a client or a lock, inside the function."
            ) from error
    holders = [holder for _, holder in pickler.holders.values()]
    if holds_issued_key(text := "\n".join([*pickler.texts, *filter(None, holders)])) or without_secrets(text) != text:
        raise InputError(
            f"{', '.join(names)} holds a secret, and would be stored with the run. "
            "Read it from os.environ inside the function."
        )
    # As with a file of the user's, the imports tell which packages the results depend on.
    tops = {name.partition(".")[0] for name in pickler.modules} - {"cloudpickle", "drillyard", "__main__"}
    imports = [f"import {name}" for name in sorted(tops - sys.stdlib_module_names) if _is_installed(name)]
    return _MODULE.format(
        imports="\n".join(["from __future__ import annotations"] * pickler.lazy_annotations + imports),
        holders="".join(f"{holder}\n\n" for holder in holders if holder),
        state=base64.b64encode(zlib.compress(buffer.getvalue())),
        names=", ".join(names),
        python=None if all(holders) else sys.version_info[:2],
    ), names


def _names(objects: Sequence[Any]) -> list[str]:
    names: list[str] = []
    for one in objects:
        name = getattr(getattr(one, "func", one), "__name__", type(one).__name__)
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "reward"
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


def _is_installed(name: str) -> bool:
    return is_library(Path(file_of(sys.modules.get(name))))


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """A helper.py beside the notebook exists neither in a pod nor for an auditor, so its code goes along."""
    known = {*cloudpickle.list_registry_pickle_by_value(), "__main__"}
    own = {
        module
        for name, module in list(sys.modules.items())
        if file_of(module).endswith(".py") and not _is_installed(name) and name == module.__name__ and name not in known
    }
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
