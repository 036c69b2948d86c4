"""What MLflow's pages say about a model and its versions. A person's words are never replaced."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from drillyard.core.credentials import redact
from drillyard.core.intervals import CONFIDENCE
from drillyard.core.progress import printable
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.records.promotion import Decision, Move
from drillyard.storage.records.provenance import now
from drillyard.storage.records.scores import Scoreboard, is_headline
from drillyard.storage.registry.extras import extra
from drillyard.storage.registry.markdown import inline

if TYPE_CHECKING:
    from drillyard.storage.registry.connection import Connection
    from drillyard.storage.registry.versions import Version

#: Digests of the descriptions that Drillyard wrote last. Any other text is a person's.
_WRITTEN_TAG = "drillyard.description"
_ABOUT, _VERDICT, _MOVE = "### What it is", "### The gate's latest verdict", "### Moved by hand"
#: Together they fit the 5,000 characters that MLflow's databases hold.
_SECTION_CHARACTERS = {_ABOUT: 1800, _VERDICT: 2400, _MOVE: 700}
_TEXT_CHARACTERS = 300


def describe_new_version(
    connection: "Connection", version: "Version", base: str, boards: Mapping[str, Scoreboard]
) -> None:
    """Says what the version is and how it scored, and describes its model if nobody has."""
    scores = []
    for task, board in boards.items():
        place = f"On {_quoted(task)}, " if len(boards) > 1 else ""
        for name, score in board.heldout.items():
            if is_headline(name):
                player = "**This version**" if name == board.subject else _quoted(name)
                scores.append(f"- {place}{player}: {score}")
    tasks = f"the {'tasks' if len(boards) > 1 else 'task'} {_quoted(', '.join(boards))}"
    about = (
        f"{_quoted(base)}, trained on {tasks} and merged. Its return on held-out "
        f"scenarios, with {CONFIDENCE:.0%} intervals:"
    )
    _write(connection, version, _ABOUT, about, scores)
    with extra("the model's description"):
        if not connection.client.get_registered_model(version.name).description:
            connection.client.update_registered_model(
                version.name,
                f"A language-model agent that Drillyard trains on {tasks}. "
                "`candidate` is the newest version, `champion` is the one to serve, and `previous` "
                "is the one that a rollback restores. Move `champion` with `drillyard promote` or "
                "`drillyard rollback`, since other moves are undone.",
            )


def describe_verdict(connection: "Connection", version: "Version", decision: Decision) -> None:
    if decision.promoted:
        outcome = "Promoted"
    elif decision.awaits_approval:
        outcome = "Awaiting approval"
    else:
        outcome = "Not promoted"
    verdict = decision.explanation
    lines = decision.reasons
    if verdict:
        lines = [verdict.headline, *verdict.details]
        lines += [f"Failed: {test}" for test in verdict.failed]
        lines += [f"Passed: {test}" for test in verdict.passed]
    bullets = [f"- {_quoted(line)}" for line in lines]
    _write(connection, version, _VERDICT, f"**{outcome}** on {now()[:10]}.", bullets)


def describe_move(
    connection: "Connection", move: Move, champion: "Version", replaced: "Version | None"
) -> None:
    """Notes a forced promotion or a rollback on the versions that it concerns."""
    reasons = [f"- {_quoted(reason)}" for reason in move.reasons]
    when = f"on {move.at[:10]} by {_quoted(move.by)}."
    what = "Restored as champion" if move.kind == "rollback" else "Made champion without the gate"
    _write(connection, champion, _MOVE, f"**{what}** {when}", reasons)
    if move.kind == "rollback" and replaced:
        _write(connection, replaced, _MOVE, f"**Rolled back** {when}", reasons)


def _write(
    connection: "Connection", version: "Version", heading: str, lead: str, bullets: Sequence[str]
) -> None:
    """Replaces one section of a version's description, and keeps the others."""
    client = connection.client
    number = str(version.number)
    with extra(f"the description of {version.uri}"):
        found = client.get_model_version(version.name, number)
        old = found.description or ""
        if old and _mark(old) not in found.tags.get(_WRITTEN_TAG, "").split():
            return
        sections = {part.partition("\n")[0]: part for part in re.split("\n\n(?=### )", old)}
        sections[heading] = _section(heading, lead, bullets)
        new = "\n\n".join(sections[name] for name in _SECTION_CHARACTERS if name in sections)
        if new != old:
            # The tag goes first and owns both texts, so an interruption here disowns neither.
            marks = f"{_mark(new)} {_mark(old)}"
            client.set_model_version_tag(version.name, number, _WRITTEN_TAG, marks)
            client.update_model_version(version.name, number, new)


def _section(heading: str, lead: str, bullets: Sequence[str]) -> str:
    """A section's text, without the last lines where it would be too long."""
    lines = [heading, "", lead, "", *bullets]
    while len("\n".join(lines).strip()) > _SECTION_CHARACTERS[heading]:
        lines.pop()
    return "\n".join(lines).strip()


def _quoted(text: str) -> str:
    text = printable(redact(text))
    return inline(text if len(text) <= _TEXT_CHARACTERS else f"{text[:_TEXT_CHARACTERS]}...")


def _mark(text: str) -> str:
    return digest_of(text)[:8]
