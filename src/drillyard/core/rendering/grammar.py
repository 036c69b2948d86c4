"""Grammars as llguidance reads them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from .calls import CALL_MARKS, CALL_OPENERS
from .template import Template

Schema = Mapping[str, Any]

# One spelling, that of json.dumps: most tokens are then forced, and an answer cannot trail off in
# whitespace.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def vocabulary(tokenizer: Any, stop_ids: Sequence[int], size: int) -> Any:
    from llguidance.hf import from_tokenizer  # It imports transformers, which is slow.

    # The first stop token alone ends a constrained answer, so that ending is no choice to learn.
    return from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)), eos_token=stop_ids[0])


def json_grammar(schema: Schema) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=JSON_STYLE)


class Rules:
    """A Lark grammar being written. Defining a rule or a terminal returns its name."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def rule(self, expression: str) -> str:
        return self._names.setdefault(expression, f"rule_{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(expression, f"TEXT_{len(self._names)}")

    def grammar(self, start: str) -> str:
        lines = [
            f"start: {start}",
            *(f"{name}: {expression}" for expression, name in self._names.items()),
        ]
        return LLMatcher.grammar_from_lark("\n".join(lines))


def json_value(schema: Schema) -> str:
    return f"%json {json.dumps({'x-guidance': JSON_STYLE, **schema})}"


def reply_text(rules: Rules, marker: str | None) -> str:
    """The grammar of a plain reply. `marker` begins the calls in a model's own format."""
    marks = [*CALL_MARKS, marker] if marker else CALL_MARKS
    barred = " | ".join(map(quoted, marks))
    first = rf"[^\s\x00-\x1f{re.escape(CALL_OPENERS)}]"
    return rules.terminal(f"/{first}(?s:.*)/ & ~(/(?s:.*)/ ({barred}) /(?s:.*)/)")


def literal(text: str, template: Template) -> str:
    """The grammar of a template's own text, with its control tokens as tokens."""
    return " ".join(
        exact_tokens([template.controls[piece]]) if piece in template.controls else quoted(piece)
        for piece in template.split(text)
    )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def exact_tokens(tokens: Iterable[int]) -> str:
    return " ".join(f"<[{token}]>" for token in tokens)


def any_token_but(tokens: Iterable[int]) -> str:
    return f"<[^{','.join(map(str, sorted(set(tokens))))}]>"


def loosely(text: str) -> re.Pattern[str]:
    """A pattern for this text with any spacing, for reading what was written without a grammar."""
    return re.compile(r"\s*".join(["", *map(re.escape, re.findall(r"\w+|\S", text)), ""]))
