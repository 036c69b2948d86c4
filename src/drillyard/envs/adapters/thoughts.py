"""Showing a model's thought to the reward functions that look for one."""

import inspect
import re
from copy import deepcopy
from functools import partial
from types import CodeType
from typing import Any

from drillyard.rendering.template import CLOSE, OPEN

_MAX_DEPTH = 8


def with_thought(completion: Any, thought: str) -> Any:
    """A completion, as text or messages, with the thought written before it."""
    block = f"{OPEN}\n{thought}\n{CLOSE}\n"
    if isinstance(completion, str):
        return block + completion
    first, *rest = deepcopy(completion)
    return [first | {"content": block + first["content"]}, *rest]


def mentions_thought(function: Any) -> bool:
    """Whether the thought's tags occur in a function, or in the constants and helpers of its package that it uses."""
    bound = list(function.keywords.values()) if isinstance(function, partial) else []
    function = function.func if isinstance(function, partial) else function
    package, seen = _package(function), set[int]()

    def search(value: Any, depth: int) -> bool:
        if isinstance(value, str | re.Pattern):
            return "think>" in str(getattr(value, "pattern", value))
        if id(value) in seen or depth > _MAX_DEPTH:
            return False
        seen.add(id(value))
        return any(search(part, depth + 1) for part in _parts(value, package))

    return search([function, *bound], 0)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _parts(value: Any, package: str) -> list[Any]:
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)[:100]
    if _package(value) != package:
        return []
    if not inspect.isfunction(function := getattr(value, "__func__", value)):
        return [
            part
            for name, part in (*getattr(value, "__dict__", {}).items(), *vars(type(value)).items())
            if name != "__doc__"
        ]
    code = function.__code__
    names = [name for part in (code, *code.co_consts) if isinstance(part, CodeType) for name in part.co_names]
    return [
        *(constant for constant in code.co_consts if constant != function.__doc__),
        *(function.__globals__.get(name) for name in names),
        *inspect.getclosurevars(function).nonlocals.values(),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
