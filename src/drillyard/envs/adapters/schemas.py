"""JSON schemas that come from users, servers and the signatures of methods."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from jsonschema import Draft202012Validator, SchemaError
from pydantic import AfterValidator, Field, create_model
from referencing import Registry
from referencing.exceptions import Unresolvable

from drillyard.envs.actions import InvalidActionError, parse_json
from drillyard.envs.protocol import Schema, Tool
from drillyard.errors import InputError


def _well_formed(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"it is no JSON schema: {error.message}.") from None
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_well_formed)]


def parse_valid(text: str, schema: Schema) -> Any:
    value = parse_json(text)
    try:
        # An empty registry, since the default one fetches references from the network.
        error = next(Draft202012Validator(schema, registry=Registry()).iter_errors(value), None)
    except Unresolvable as unresolvable:
        raise InputError(f"The schema of answers refers to {unresolvable.ref}, which it does not hold.") from None
    if error:
        raise InvalidActionError(error.message[:200])
    return value


def self_contained(schema: Schema) -> dict[str, Any]:
    """References are filled in, so that it can stand inside another schema. Titles go: they only cost tokens."""

    def filled(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [filled(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(name := node.get("$ref"), str):
            # A type that holds itself is left open from its second level.
            target = {} if name in within else schema.get("$defs", {}).get(name.rpartition("/")[2], {})
            return filled(target | {key: item for key, item in node.items() if key != "$ref"}, (*within, name))
        kept = {
            key: item for key, item in node.items() if key != "$defs" and not (key == "title" and type(item) is str)
        }
        return {
            key: item if key in ("const", "enum", "default") else filled(item, within) for key, item in kept.items()
        }

    return filled(dict(schema), ())


def method_tool(name: str, method: Callable[..., Any]) -> Tool:
    """From its type hints and its docstring in Google's style, as TRL reads them."""
    doc = inspect.getdoc(method) or ""
    summary = re.split(r"^(?:Args|Returns|Raises):", doc, flags=re.MULTILINE)[0].strip()
    listed = re.search(r"^Args:\n(.*?)(?=^\S|\Z)", doc, re.MULTILINE | re.DOTALL)
    entries = re.findall(
        r"^(\w+)(?: \(.*?\))?:(.*?)(?=^\S|\Z)",
        inspect.cleandoc(f"\n{listed[1]}") if listed else "",
        re.MULTILINE | re.DOTALL,
    )
    notes = {key: " ".join(text.split()) for key, text in entries}
    fields: dict[str, Any] = {}
    try:
        hints = get_type_hints(method, include_extras=True)
        for index, one in enumerate(inspect.signature(method).parameters.values()):
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                # By alias, since pydantic keeps names such as `json` and `schema` for itself.
                field = Field(
                    ... if one.default is one.empty else one.default, alias=one.name, description=notes.get(one.name)
                )
                fields[f"field_{index}"] = (hints[one.name], field)
        schema: Schema = dict(create_model(name, **fields).model_json_schema())
    except (KeyError, NameError, RuntimeError, TypeError) as error:
        raise InputError(
            f"env.id: the public method {name} is a tool, so each of its arguments needs a type hint that JSON can "
            f"carry ({type(error).__name__}: {str(error)[:80]}). Add one, or rename the method to _{name}."
        ) from error
    return Tool(name, summary, self_contained(schema) | {"additionalProperties": False})
