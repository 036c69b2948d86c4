"""Keeping the garbage collector away from libraries, whose imports make a million objects."""

import gc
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
    """Collects no garbage during these imports, which must precede any code of a user's.

    In Drillyard's own process, no later collection visits what the first such block has left.
    """
    global _may_freeze
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _may_freeze:
            _may_freeze = False
            gc.freeze()
        if was_enabled:
            gc.enable()
