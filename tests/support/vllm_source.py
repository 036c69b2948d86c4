"""Definitions read from the pinned vLLM's wheel, which cannot be installed without a GPU stack."""

import ast
import zipfile

import pytest

from tests.support.servers import PREFIX


def definition(file, *path):
    wheels = list((PREFIX / "vllm").glob("vllm-*.whl"))
    if not wheels:
        pytest.fail("The vLLM wheel is missing. Run `make servers`.")
    with zipfile.ZipFile(wheels[0]) as wheel:
        node = ast.parse(wheel.read(f"vllm/{file}"))
    for name in path:
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]
    return node


def fields(file, name):
    return {child.target.id for child in definition(file, name).body if isinstance(child, ast.AnnAssign)}


def parameters(file, *path):
    arguments = definition(file, *path).args
    return {argument.arg for argument in arguments.args + arguments.kwonlyargs}


def function(file, name, **names):
    """One of vLLM's own functions, with `names` as its globals."""
    exec(f"from __future__ import annotations\n{ast.unparse(definition(file, name))}", names)
    return names[name]
