"""Keeping the garbage collector away from libraries, whose imports make a million objects."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: At the default rate, collecting garbage takes a fifth of the time of the libraries' imports.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_may_freeze = False


def own_process() -> None:
    """Says that this process is Drillyard's, and not a user's program that calls it."""
    global _may_freeze
    _may_freeze = True
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def importing() -> Iterator[None]:
    """Collects no garbage during these imports. In Drillyard's own process, it freezes the heap.

    No collection visits a frozen object, so nothing is frozen once a model may be among them.
    """
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if _may_freeze and len(sys.modules) > modules and "torch" not in sys.modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
