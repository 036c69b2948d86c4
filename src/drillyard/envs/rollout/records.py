"""Played episodes as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from drillyard.core.credentials import without_secrets
from drillyard.envs.protocol import Message, Tool, Turn
from drillyard.envs.task import Trajectory, Transition


def news(turn: Turn) -> str:
    """What the player has been told since its last answer, the system message aside."""
    return "\n".join(message["content"] for message in _latest(turn))


def _latest(turn: Turn) -> list[Message]:
    latest: list[Message] = []
    for message in reversed(turn.messages):
        if message["role"] in ("assistant", "system"):
            break
        latest.insert(0, message)
    return latest


def transcript(trajectory: Trajectory) -> dict[str, Any]:
    turns = [
        {
            "seat": transition.turn.seat,
            "prompt": without_secrets(news(transition.turn)),
            "reasoning": transition.answer.reasoning,
            "answer": transition.answer.text,
            "valid": transition.verdict.valid,
        }
        for transition in trajectory.transitions
    ]
    return {
        "scenario": trajectory.scenario.id,
        "return": trajectory.total,
        "parts": trajectory.parts,
        "metrics": dict(trajectory.outcome.metrics),
        "ran_out_of": trajectory.ran_out_of,
        "turns": turns,
    }


def explained_transcript(
    trajectory: Trajectory, credit: Sequence[float | None] = ()
) -> dict[str, Any]:
    """A transcript with all else that a reader needs. `credit` is training's, for each turn."""
    row = transcript(trajectory)
    transitions = trajectory.transitions
    for index, (stored, transition) in enumerate(zip(row["turns"], transitions, strict=True)):
        before = transitions[index - 1].turn if index else None
        after = transitions[index + 1].turn if index + 1 < len(transitions) else None
        stored |= _setting(transition.turn, before) | _consequences(transition, after)
        # A single turn's reward is the return.
        if len(transitions) > 1 and transition.verdict.rewards is not None:
            stored["reward"] = float(sum(transition.rewards.values()))
        if index < len(credit) and credit[index] is not None:
            stored["credit"] = credit[index]
    return row


def _setting(turn: Turn, before: Turn | None) -> dict[str, Any]:
    """What the player was shown besides the news, unless the turn before showed it too."""
    setting: dict[str, Any] = {}
    system = _system_text(turn)
    if system and (before is None or system != _system_text(before)):
        setting["system"] = without_secrets(system)
    if turn.tools and (before is None or turn.tools != before.tools):
        setting["tools"] = {tool.name: without_secrets(_signature(tool)) for tool in turn.tools}
    history = _history(turn) if before is None else ""
    if history:
        setting["history"] = without_secrets(history)
    return setting


def _consequences(transition: Transition, after: Turn | None) -> dict[str, Any]:
    verdict, row = transition.verdict, transition.answer.row
    consequences: dict[str, Any] = {}
    if not verdict.valid:
        consequences["note"] = without_secrets(str(verdict.note))
    if row and not row.finished:
        consequences["cut_off"] = True
    results = verdict.results
    if not results and after and transition.turn.tools and after.seat == transition.turn.seat:
        results = [message["content"] for message in _latest(after) if message["role"] == "tool"]
    if results:
        consequences["results"] = [without_secrets(str(result)) for result in results]
    return consequences


def _system_text(turn: Turn) -> str:
    opening = takewhile(lambda message: message["role"] == "system", turn.messages)
    return "\n\n".join(str(message["content"]) for message in opening)


def _history(turn: Turn) -> str:
    earlier = turn.messages[: len(turn.messages) - len(_latest(turn))]
    lines = []
    for message in dropwhile(lambda message: message["role"] == "system", earlier):
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        said = [message.get("content"), *(json.dumps(call, default=str) for call in calls)]
        lines.append(f"{message['role']}: {' '.join(map(str, filter(None, said)))}")
    return "\n".join(lines)


def _signature(tool: Tool) -> str:
    """A tool's arguments in brackets, and then its description."""
    arguments = []
    for name, schema in (tool.parameters.get("properties") or {}).items():
        facts = schema if isinstance(schema, Mapping) else {}
        values = " | ".join(json.dumps(value, default=str) for value in facts.get("enum", ()))
        arguments.append(f"{name}: {values or facts.get('type', 'any')}")
    return f"({', '.join(arguments)}) {tool.description or ''}".rstrip()


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
