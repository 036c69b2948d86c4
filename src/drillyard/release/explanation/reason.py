"""A reason why a model was not promoted, and the words that reasons share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from drillyard.train.remedies import Remedy


@dataclass(frozen=True)
class Reason:
    #: It completes "Not promoted: ...".
    clause: str
    remedy: Remedy
    #: A sentence that bears it out.
    detail: str = ""


def read_first(sentence: str, options: str = "--failed") -> Remedy:
    """The advice to read some episodes, where no setting is known to help."""
    return Remedy(sentence, None, options)


def amount(value: float | None) -> str:
    """The size of a gain or a loss, to the digits that matter."""
    size = abs(value or 0.0)
    if size >= 100:
        return f"{size:,.0f}"
    return f"{size:.2f}" if size >= 0.095 or size == 0 else f"{size:.2g}"


def rival_name(rival: str) -> str:
    """A rival of the gate as a verdict names it."""
    version = re.search(r"\((version \d+)\)", rival)
    return version[1] if version else rival


def listed(names: Sequence[str], last: str = "or") -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} others"]
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def as_sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def as_clause(text: str) -> str:
    """The first sentence of a text, to stand within another."""
    first = re.split(r"(?<=\.) (?=[A-Z])|\n", text.strip(), maxsplit=1)[0].rstrip(".")
    return first[:1].lower() + first[1:] if re.match(r"[A-Z][a-z]*\b", first) else first
